"""Measures a model on the task's test data or on a client's held-out data."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedtide_client.task import Task
from fedtide_client.training.batches import PIECE, Examples, pieces
from fedtide_client.training.fast.replayed import Replay, pool_first
from fedtide_client.training.fast.tracer import Form, Recording, Unrecordable, form_of, record
from fedtide_client.training.model import LocalModel, choose_device
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    """The loss, a classifier's accuracy, and the task's own metrics."""
    examples: int


class Evaluator:
    """Has a model of its own, so it may run in a thread beside training."""

    def __init__(
        self, task: Task, *, seed: int, device: str = "auto", frozen: Mapping[str, Tensor] | None = None
    ) -> None:
        self._task, self._seed = task, seed
        self._replica = LocalModel(task, seed, choose_device(device), frozen)
        self._data: dict[str | None, Examples] = {}
        self._busy = threading.Lock()
        # Only convolutions gain from a replay, and their activations are large.
        convolutional = any(isinstance(module, nn.Conv2d) for module in self._replica.model.modules())
        self._replaying = convolutional and self._replica.device.type == "cpu"
        self._piece = PIECE // 4 if convolutional else PIECE
        self._recordings: dict[Form, Recording] = {}

    @torch.no_grad()
    def evaluate(self, weights: ModelState, client: str | None = None) -> Evaluation:
        totals: dict[str, float] = defaultdict(float)
        guesses: list[Tensor | None] = []
        with self._busy:
            examples, replica = self._load(client), self._replica
            replica.load(weights, training=False)
            for number, rows in enumerate(pieces(np.arange(examples.count), self._piece)):
                # Seeded a batch at a time, so that training in another thread can take turns with it.
                with seeded(derive_seed(self._seed, "evaluation", number, client or ""), replica.device):
                    inputs, targets = replica.place(examples.take(rows))
                    outputs = self._forward(inputs, weights)
                    with _LossWatcher() as watcher:
                        loss = replica.loss(outputs, targets)
                    totals["loss"] += loss.item() * len(rows)
                    guesses.append(_right_guesses(watcher, outputs, targets, len(rows)))
                    for name, metric in self._task.metrics.items():
                        totals[name] += _number(metric(outputs, targets), name) * len(rows)
        metrics = {name: total / examples.count for name, total in totals.items()}
        judged = [right for right in guesses if right is not None]
        if len(judged) == len(guesses) and len(right := torch.cat(judged)):
            metrics = {"loss": metrics["loss"], "accuracy": int(right.sum()) / len(right)} | metrics
        return Evaluation(metrics, examples.count)

    def _forward(self, inputs: Any, weights: ModelState) -> Any:
        replica = self._replica
        if self._replaying:
            with suppress(Unrecordable):
                if (form := form_of(inputs)) not in self._recordings:
                    try:
                        recording = record(replica, replica.forward, form, training=False)
                    finally:
                        replica.load(weights, training=False)
                    self._recordings[form] = pool_first(recording)
                return Replay(replica, self._recordings, torch.initial_seed())(inputs)
            self._replaying = False
        return replica.forward(inputs)

    def _load(self, client: str | None) -> Examples:
        if client not in self._data:
            task = self._task
            if client is None and task.test_data:
                load, source = task.test_data, "test_data()"
            elif client is not None and task.client_test_data:
                load, source = partial(task.client_test_data, client), f"client_test_data({client!r})"
            else:
                field = "test_data" if client is None else "client_test_data"
                raise InputError(f"The task has no `{field}` to evaluate on. Add it to the Task.")
            self._data[client] = Examples(task, load, self._seed, client or "", source)
        return self._data[client]


class _Call(NamedTuple):
    function: Callable[..., Any]
    scores: Tensor
    targets: Tensor
    ignored: int


_MULTICLASS = (functional.cross_entropy, functional.nll_loss)
_REGRESSION = (
    functional.mse_loss,
    functional.l1_loss,
    functional.gaussian_nll_loss,
    functional.poisson_nll_loss,
)
_THRESHOLDS: dict[Callable[..., Any], float] = {
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.binary_cross_entropy: 0.5,
}


class _LossWatcher(TorchFunctionMode):
    """Notes the classification losses that a task's loss calls, however it wraps or reshapes them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.regression = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MULTICLASS or func in _THRESHOLDS:
            self.calls.append(_Call(func, args[0], args[1], kwargs.get("ignore_index", -100)))
        self.regression |= func in _REGRESSION
        return func(*args, **kwargs)


def _right_guesses(loss: _LossWatcher, outputs: Any, targets: Any, count: int) -> Tensor | None:
    """Whether each prediction of a batch is right, or None if the model is not a classifier."""
    if loss.calls:
        function, scores, labels, ignored = loss.calls[0]
        if function in _THRESHOLDS:
            binary = labels.numel() == count and bool(((labels == 0) | (labels == 1)).all())
            return ((scores > _THRESHOLDS[function]) == labels).flatten() if binary else None
        classes = min(1, scores.ndim - 1)
        if labels.is_floating_point():
            labels = labels.argmax(classes)
        return (scores.argmax(classes) == labels)[labels != ignored]
    if loss.regression:
        return None
    # A loss written by hand: go by the shapes.
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    if outputs.ndim != 2 or outputs.shape[1] < 2 or targets.shape != outputs.shape[:1]:
        return None
    return outputs.argmax(1) == targets if 0 <= targets.min() <= targets.max() < outputs.shape[1] else None


def _number(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The task's metric {name!r} must return one number: its mean over the batch."
        ) from None
