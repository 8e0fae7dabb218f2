"""A run's saved models, as the task's own module."""

import json
from pathlib import Path

from safetensors.torch import load_file
from torch import nn

from fedtide.runtime.run_status import read_run
from fedtide_client.task import SurveyedTask, Task
from fedtide_client.training.model import build_model
from fedtide_server.storage.file_names import AGREEMENT


def load_model(run: Path, source: Task | SurveyedTask, name: str) -> nn.Module:
    task = source if isinstance(source, Task) else source.build(json.loads((run / AGREEMENT).read_bytes()))
    model = build_model(task, read_run(run)[1]["seed"])
    model.load_state_dict(load_file(run / name))
    return model.eval()
