"""Evaluation with faster convolutions."""

from typing import Any

from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.fast.accelerated import accelerated_forward


class ReplayedForward:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    def __call__(self, inputs: Any, targets: Any, state: Any) -> Any:
        return accelerated_forward(self._model, inputs, targets)
