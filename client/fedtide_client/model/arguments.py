"""Passes a batch to the model's `forward`, and finds the loss and the scores in what it returns."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from fedtide_client.data.datasets import TARGET_COLUMNS, Columns, is_graph
from fedtide_proto.errors import InputError, listing

_TOTALS = ("loss", "total_loss", "loss_total", "total")


class NoLossError(InputError):
    """The task has no loss, and none is among the model's outputs."""


class Arguments:
    """What a model's `forward` takes."""

    def __init__(self, module: nn.Module, *, own_loss: bool) -> None:
        """A model that returns its `own_loss` also needs the target."""
        self._own_loss = own_loss
        self._names: list[str] = []
        self._takes_any = True
        with suppress(TypeError, ValueError):  # Compiled code may have no signature.
            parameters = inspect.signature(module.forward).parameters.values()
            self._names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._target = next((name for name in TARGET_COLUMNS if name in self._names[1:]), None)

    def bind(self, inputs: Any, targets: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Return the positional and the keyword arguments for a batch."""
        if isinstance(inputs, Columns):
            return self._bind_columns(inputs)
        if is_graph(inputs) and self._names and hasattr(inputs, self._names[0]):
            # As in forward(x, edge_index, batch). A forward(batch) or forward(x) takes the whole graph.
            names = [name for name in self._names if name != self._target and hasattr(inputs, name)]
            if len(names) > 1:
                inputs = {name: getattr(inputs, name) for name in names}
        if not self._own_loss:
            return ((), inputs) if isinstance(inputs, Mapping) else ((inputs,), {})
        if isinstance(inputs, Mapping):
            name = self._target or ("labels" if self._takes_any else None)
            return (), {name: targets, **inputs} if name else inputs
        if self._target:
            return (inputs,), {self._target: targets}
        return (inputs, targets) if len(self._names) > 1 else (inputs,), {}

    def _bind_columns(self, columns: Columns) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Columns that `forward` does not take are left out, as Hugging Face's Trainer leaves them out."""
        others = {name: value for name, value in columns.items() if name != columns.target}
        tensors = {name: value for name, value in others.items() if isinstance(value, Tensor)}
        named = {name: value for name, value in others.items() if name in self._names}
        target = self._target or ("labels" if self._takes_any else None)
        labels = {target: columns[columns.target]} if target and columns.target else {}
        if named or self._takes_any:
            return (), (tensors if self._takes_any else {}) | named | labels
        # A forward that names no column takes the only input, or else the whole dict.
        single = len(tensors) == 1 and self._names[:1] != ["batch"]
        return (*tensors.values(),) if single else (dict(columns),), labels


def own_loss(outputs: Any) -> Tensor:
    """Find the loss in the outputs of a model that returns it."""
    if isinstance(outputs, Mapping):
        loss = next((outputs[name] for name in _TOTALS if name in outputs), None)
        # A detector returns its loss in parts.
        if loss is None and all(isinstance(part, Tensor) and not part.ndim for part in outputs.values()):
            loss = sum(outputs.values())
    elif type(outputs) in (tuple, list):
        loss = next((item for item in outputs if isinstance(item, Tensor) and item.numel() == 1), None)
    else:
        loss = getattr(outputs, "loss", outputs)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f" among {listing(list(map(str, outputs)))}" if isinstance(outputs, Mapping) else ""
        raise NoLossError(
            f"The task has no `loss`, and the model returned none of its own{found}. If the model computes "
            'its loss, return that under the key "loss", and give the examples the `labels` that it needs. '
            "Otherwise give the task a `loss`."
        )
    return loss


def scores(outputs: Any) -> Any:
    """What torch's own losses and torchmetrics take: the `logits` of an output that has them."""
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs)
    return getattr(outputs, "logits", outputs)


def is_torch_loss(loss: object) -> bool:
    return getattr(loss, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss")
