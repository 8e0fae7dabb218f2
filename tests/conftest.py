import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import settings

from fedtide_proto import rate_limited_log

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    # A site's default folder is in here. The processes that tests start keep the value that they first saw.
    "XDG_STATE_HOME": (_state := tempfile.TemporaryDirectory(prefix="fedtide-state-")).name,
}
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _summaries_stay_in_their_test():
    yield
    rate_limited_log.flush()


@pytest.fixture(autouse=True)
def _each_test_has_a_new_site_folder():
    yield
    shutil.rmtree(f"{_state.name}/fedtide", ignore_errors=True)


@pytest.fixture(autouse=True)
def _a_busy_machine_starts_no_workers(monkeypatch):
    monkeypatch.setattr("fedtide.runtime.executors.local.FORK_SECONDS", 1e9)


@pytest.fixture
def fedtide(tmp_path):
    """Starts real `fedtide` processes in tmp_path, and ends any that are left."""
    from support.processes import Terminals

    terminals = Terminals(tmp_path)
    yield terminals
    terminals.close()
