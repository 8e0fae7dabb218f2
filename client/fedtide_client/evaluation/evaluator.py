"""Measures a model on the task's test data or on a client's held-out data."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fedtide_client.metrics.batching import BatchRunner, Footprint, Splitting
from fedtide_client.metrics.classes import Classes, ClassNeeds
from fedtide_client.metrics.pooling import by_rows
from fedtide_client.metrics.whole_set import LOSS, SMALL_BYTES, BatchMeans, WholeSet
from fedtide_client.model.arguments import scores
from fedtide_client.model.devices import choose_device
from fedtide_client.model.local_model import LocalModel
from fedtide_client.task import Task
from fedtide_client.training.batches import CHUNK_SIZE, BatchSampler, Examples, NoExamplesError
from fedtide_client.training.datasets import UnequalShapesError
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState

log = logging.getLogger("fedtide")

BATCH_BYTES = 2**24
"""The size that the largest tensor of a batch should stay within."""


class EvaluationResult(NamedTuple):
    metrics: dict[str, float]
    """The loss, a classifier's accuracy, and the task's own metrics."""
    examples: int


class _Plan(NamedTuple):
    batch_size: int
    footprint: Footprint
    splitting: Splitting | None
    kind: type[WholeSet] = WholeSet


_JOINABLE = Splitting(joinable=True, equal=True, random=False)
_ONE_BY_ONE = _Plan(1, Footprint(0, 0), _JOINABLE, BatchMeans)


class Evaluator:
    """Evaluates model states. It has its own copy of the model, so it may run beside training."""

    def __init__(
        self,
        task: Task,
        *,
        seed: int,
        device: str = "auto",
        frozen: Mapping[str, Tensor] | None = None,
        layout: Layout | None = None,
        batch_size: int | None = None,
        training_batch_size: int = 32,
    ) -> None:
        """Without `layout`, it is the one that `initial_model` finds with the task's test data."""
        self._task, self._seed = task, seed
        self._batch_size, self._training_batch_size = batch_size, training_batch_size
        self._new_model = partial(LocalModel, task, seed, choose_device(device), frozen, layout)
        self._knows_layout = layout is not None
        self._model: LocalModel | None = None
        self._replay: Callable[..., Any] | None = None
        self._data: dict[str | None, Examples] = {}
        self._plans: dict[str | None, _Plan] = {}
        self._needs = {name: ClassNeeds(partial(self._on_one_batch, name)) for name in task.metrics}
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._functions = {name: m for name, m in task.metrics.items() if not hasattr(m, "compute")}
        self._objects: dict[str, Any] = {
            n: deepcopy(m) for n, m in task.metrics.items() if hasattr(m, "compute")
        }

    def evaluate(self, state: ModelState, client: str | None = None) -> EvaluationResult:
        with self._lock:
            if client not in self._data:
                self._data[client] = Examples.for_evaluation(self._task, self._seed, client)
            examples = self._data[client]
            examples.require_some()
            model = self._model = self._model or self._build(examples, client)
            runner = BatchRunner(model, BatchSampler(examples, None, self._seed, 0, client or ""))
            try:
                metrics = self._measure(model, runner, state, client)
            except UnequalShapesError:
                self._plans[client] = _ONE_BY_ONE
                metrics = self._measure(model, runner, state, client)
            finally:
                model.reset()
        for name in metrics.keys() - self._warned - {"loss"}:
            if math.isfinite(metrics["loss"]) and not math.isfinite(metrics[name]):
                self._warned.add(name)
                log.warning("The metric %r is %s on %s, and is left out.", name, metrics[name], examples.call)
        return EvaluationResult(metrics, examples.count)

    def _build(self, examples: Examples, client: str | None) -> LocalModel:
        tried = examples if self._knows_layout or client is None else None
        model = self._new_model(tried, batch_size=self._training_batch_size)
        # Only convolutions are faster in a replay.
        if _is_convolutional(model) and model.device.type == "cpu":
            with suppress(ImportError):  # Without fast/, evaluation is only slower.
                from fedtide_client.training.fast.replayed import ReplayedForward

                self._replay = ReplayedForward(model)
        return model

    @torch.no_grad()
    def _measure(
        self, model: LocalModel, runner: BatchRunner, state: ModelState, client: str | None
    ) -> dict[str, float]:
        if client not in self._plans:
            model.load(state, training=False)
            self._plans[client] = self._plan(model, runner)
        for metric in self._objects.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(model.device)

        classes = Classes()

        def update(outputs: Any, targets: Any) -> None:
            if self._task.metrics:
                classes.update(outputs, targets)
            for metric in self._objects.values():
                metric.update(scores(outputs), targets)

        model.load(state, training=False)
        forward = self._replay and partial(self._replay, state=state)
        size, footprint, splitting, kind = self._plans[client]
        whole = kind(runner, size, footprint, splitting, self._functions, update, forward)
        batches = whole.batches[LOSS]
        if all(batch.denominator == 0 for batch in batches):
            raise NoExamplesError(f"No example of {runner.sampler.examples.call} has a label to evaluate on.")
        loss, mean = float(whole.value(LOSS)), by_rows(batches)
        # For a plain mean, the sum over batches is in float64 and so has more digits.
        metrics = {"loss": mean if math.isclose(mean, loss, rel_tol=1e-6) else loss}
        if whole.accuracy is not None:
            metrics["accuracy"] = whole.accuracy
        for name in self._task.metrics:
            unmet = self._needs[name].unmet(classes)
            if not (unmet and all(unmet.values())):
                value = self._objects[name].compute() if name in self._objects else whole.value(name)
                metrics |= _numbers(name, value)
            for key in filter(unmet.get, unmet):
                metrics[key] = math.nan
                if key not in self._warned:
                    self._warned.add(key)
                    call = runner.sampler.examples.call
                    log.warning(
                        "The metric %r needs a class that %s lacks, and is left out there.", key, call
                    )
        return metrics

    def _on_one_batch(self, name: str, outputs: Any, targets: Tensor) -> dict[str, float]:
        if name in self._functions:
            return _numbers(name, self._functions[name](outputs, targets))
        metric: Any = deepcopy(self._task.metrics[name])
        metric.reset()
        if isinstance(metric, nn.Module):
            metric = cast(Any, metric.to(targets.device))
        metric.update(scores(outputs), targets)
        return _numbers(name, metric.compute())

    def _plan(self, model: LocalModel, runner: BatchRunner) -> _Plan:
        footprint, data = runner.footprint(), runner.sampler.examples.data
        size = CHUNK_SIZE // 4 if _is_convolutional(model) else CHUNK_SIZE
        if size * footprint.largest > BATCH_BYTES:
            fitting = max(2, int(BATCH_BYTES / footprint.largest)) if model.device.type == "cpu" else size
            size = min(fitting, self._training_batch_size)
        size = self._batch_size or (data.batch_size if isinstance(data, DataLoader) else None) or size
        if runner.has_separate_loss:
            return _Plan(
                min(size, self._batch_size or self._training_batch_size), footprint, _JOINABLE, BatchMeans
            )
        if runner.count <= size:
            return _Plan(size, footprint, None)
        splitting = runner.splitting(size)
        mixes_examples = splitting.joinable and not splitting.equal and not splitting.random
        if mixes_examples and runner.count * footprint.largest <= SMALL_BYTES:
            return _Plan(runner.count, footprint, None)
        return _Plan(size, footprint, splitting)


def _is_convolutional(model: LocalModel) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.module.modules())


def _numbers(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        return {n: v for key, item in value.items() for n, v in _numbers(f"{name}_{key}", item).items()}
    try:
        return {name: float(value)}
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The task's metric {name!r} must return one number, or a dict of them.") from None
