import os

import pytest
import torch
from hypothesis import settings

from fedtide_proto import rate_limited_log

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _summaries_stay_in_their_test():
    yield
    rate_limited_log.flush()


@pytest.fixture
def fedtide(tmp_path):
    """Starts real `fedtide` processes in tmp_path, and ends any that are left."""
    from support.processes import Terminals

    terminals = Terminals(tmp_path)
    yield terminals
    terminals.close()
