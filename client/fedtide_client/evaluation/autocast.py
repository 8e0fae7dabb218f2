"""Evaluates in the `precision` of training."""

from typing import Any

import torch
from torch import Tensor

from fedtide_client.data.batches import Examples
from fedtide_client.data.nested import map_leaves
from fedtide_client.model.local_model import LocalModel, ModelConfig


class AutocastModel(LocalModel):
    """Only `forward` runs under autocast. A sum over a whole data set would overflow in half precision."""

    def __init__(self, config: ModelConfig, examples: Examples | None) -> None:
        self._precision = getattr(torch, config.precision)
        super().__init__(config, examples)
        self.tolerance = max(self.tolerance, 4 * torch.finfo(self._precision).eps)

    def forward(self, inputs: Any, targets: Any = None) -> Any:
        with torch.autocast(self.device.type, self._precision):
            return super().forward(inputs, targets)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return super().loss(outputs if self.has_own_loss else self.for_metrics(outputs), targets)

    def for_metrics(self, outputs: Any) -> Any:
        def widened(leaf: Any) -> Any:
            return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == self._precision else leaf

        return map_leaves(widened, outputs)
