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
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedtide_client.task import Task
from fedtide_client.training.batches import CHUNK_SIZE, Examples, chunks
from fedtide_client.training.model import LocalModel, choose_device
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed


class EvaluationResult(NamedTuple):
    metrics: dict[str, float]
    """The loss, a classifier's accuracy, and the task's own metrics."""
    examples: int


class Evaluator:
    """Evaluates model states. It has its own copy of the model, so it may run beside training."""

    def __init__(
        self, task: Task, *, seed: int, device: str = "auto", frozen: Mapping[str, Tensor] | None = None
    ) -> None:
        self._task, self._seed = task, seed
        self._model = model = LocalModel(task, seed, choose_device(device), frozen)
        self._data: dict[str | None, Examples] = {}
        self._lock = threading.Lock()
        # Convolutions have large activations, and only they are faster in a replay.
        convolutional = any(isinstance(module, nn.Conv2d) for module in model.module.modules())
        self._batch_size = CHUNK_SIZE // 4 if convolutional else CHUNK_SIZE
        self._forward: Callable[[Any, ModelState], Any] = lambda inputs, state: model.forward(inputs)
        if convolutional and model.device.type == "cpu":
            with suppress(ImportError):  # Without fast/, evaluation is only slower.
                from fedtide_client.training.fast.replayed import ReplayedForward

                self._forward = ReplayedForward(model)

    @torch.no_grad()
    def evaluate(self, state: ModelState, client: str | None = None) -> EvaluationResult:
        totals: dict[str, float] = defaultdict(float)
        correct: list[Tensor | None] = []
        with self._lock:
            examples, model = self._load(client), self._model
            model.load(state, training=False)
            for number, rows in enumerate(chunks(np.arange(examples.count), self._batch_size)):
                # Seeded for each batch, so that training in another thread can run between the batches.
                with seeded(derive_seed(self._seed, "evaluation", number, client or ""), model.device):
                    inputs, targets = model.to_device(examples.take(rows))
                    outputs = self._forward(inputs, state)
                    with _LossWatcher() as watcher:
                        loss = model.loss(outputs, targets)
                    totals["loss"] += loss.item() * len(rows)
                    correct.append(_correct_predictions(watcher, outputs, targets, len(rows)))
                    for name, metric in self._task.metrics.items():
                        totals[name] += _number(metric(outputs, targets), name) * len(rows)
        metrics = {name: total / examples.count for name, total in totals.items()}
        classified = [batch for batch in correct if batch is not None]
        predictions = sum(map(len, classified))
        if predictions and len(classified) == len(correct):
            accuracy = int(torch.cat(classified).sum()) / predictions
            metrics = {"loss": metrics["loss"], "accuracy": accuracy} | metrics
        return EvaluationResult(metrics, examples.count)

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


_MULTICLASS = (F.cross_entropy, F.nll_loss)
_REGRESSION = (F.mse_loss, F.l1_loss, F.gaussian_nll_loss, F.poisson_nll_loss)
_THRESHOLDS: dict[Any, float] = {F.binary_cross_entropy_with_logits: 0.0, F.binary_cross_entropy: 0.5}


class _LossWatcher(TorchFunctionMode):
    """Records the classification losses that a task's loss calls, however it wraps or reshapes them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Tensor, Tensor, int]] = []
        self.regression = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MULTICLASS or func in _THRESHOLDS:
            self.calls.append((func, args[0], args[1], kwargs.get("ignore_index", -100)))
        self.regression |= func in _REGRESSION
        return func(*args, **kwargs)


def _correct_predictions(loss: _LossWatcher, outputs: Any, targets: Any, count: int) -> Tensor | None:
    """Return whether each prediction of a batch is correct, or None if the model is not a classifier."""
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
