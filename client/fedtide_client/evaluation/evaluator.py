"""Measures a model on the task's test data or on a client's held-out data."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedtide_client.data.batches import BatchSampler, Examples, NoExamplesError
from fedtide_client.data.datasets import UnequalShapesError
from fedtide_client.errors import stopping_if_lost
from fedtide_client.evaluation.autocast import AutocastModel
from fedtide_client.model.arguments import scores
from fedtide_client.model.cpu_tensors import on_device
from fedtide_client.model.inspection import batch_sizes
from fedtide_client.model.inspection.classes import Classes, ClassNeeds
from fedtide_client.model.inspection.pooling import by_rows
from fedtide_client.model.inspection.runner import Batching, BatchRunner
from fedtide_client.model.inspection.whole_set import LOSS, WholeSet
from fedtide_client.model.local_model import LocalModel, ModelConfig
from fedtide_client.training.fast.accelerated import accelerated_forward, gains_from_kernels
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState

log = logging.getLogger("fedtide")


class EvaluationResult(NamedTuple):
    metrics: dict[str, float]
    """The loss, a classifier's accuracy, and the task's own metrics."""
    examples: int


class Evaluator:
    """Evaluates model states. It has its own copy of the model, so it may run beside training."""

    def __init__(self, config: ModelConfig, batch_size: int | None = None) -> None:
        self._config, self._batch_size = config, batch_size
        self._model: LocalModel | None = None
        self._forward: Callable[[Any, Any], Any] | None = None
        self._data: dict[str | None, Examples] = {}
        self._batching: dict[str | None, Batching] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        metrics = config.task.metrics
        self._functions = {
            name: partial(self._call, on_device(metric, config.chosen_device))
            for name, metric in metrics.items()
            if not hasattr(metric, "compute")
        }
        self._objects: dict[str, Any] = {
            n: deepcopy(m) for n, m in metrics.items() if n not in self._functions
        }
        self._needs = {name: ClassNeeds(name, partial(self._on_one_batch, name)) for name in metrics}

    def evaluate(self, state: ModelState, client: str | None = None) -> EvaluationResult:
        """Measure on a client's held-out examples, or without `client` on the server's."""
        config = self._config
        activity = "Evaluating on test_data()" if client is None else f"Evaluating client {client}"
        with self._lock, stopping_if_lost(config.chosen_device, activity):
            if client not in self._data:
                self._data[client] = Examples.for_evaluation(config.task, config.seed, client)
            examples = self._data[client]
            examples.require_some()
            if self._model is None:
                # Without the server's layout, only the server's test data may decide it.
                kind = LocalModel if config.precision == "float32" else AutocastModel
                self._model = kind(config, examples if config.layout or client is None else None)
                if kind is LocalModel and gains_from_kernels(self._model):
                    self._forward = partial(accelerated_forward, self._model)
            runner = BatchRunner(self._model, BatchSampler(examples, None, config.seed, 0, client or ""))
            try:
                metrics = self._measure(self._model, runner, state, client)
            except UnequalShapesError:
                self._batching[client] = Batching(1, averaged=True)
                metrics = self._measure(self._model, runner, state, client)
            finally:
                self._model.reset()
        for name, value in metrics.items():
            if math.isfinite(metrics["loss"]) and not math.isfinite(value):
                self._warn(name, f"is {value} on {examples.call}, and is left out")
        return EvaluationResult(metrics, examples.count)

    @torch.no_grad()
    def _measure(
        self, model: LocalModel, runner: BatchRunner, state: ModelState, client: str | None
    ) -> dict[str, float]:
        if client not in self._batching:
            model.load(state, training=False)
            found = batch_sizes.for_evaluation(runner, self._batch_size, self._config.batch_size)
            self._batching[client] = found.accept()
        for metric in self._objects.values():
            _start(metric, model.device)
        classes, call = Classes(), runner.sampler.examples.call

        def update(outputs: Any, targets: Any) -> None:
            if self._needs:
                classes.update(outputs, targets)
            for metric in self._objects.values():
                self._call(on_device(metric.update, model.device), scores(outputs), targets)

        model.load(state, training=False)
        whole = WholeSet(runner, self._batching[client], self._functions, update, self._forward)
        if all(batch.denominator == 0 for batch in whole.batches[LOSS]):
            raise NoExamplesError(f"No example of {call} has a label to evaluate on.")
        loss, mean = float(whole.value(LOSS)), by_rows(whole.batches[LOSS])
        # For a plain mean, the sum over batches is in float64 and so has more digits.
        metrics = {"loss": mean if math.isclose(mean, loss, rel_tol=1e-6) else loss}
        if whole.accuracy is not None:
            metrics["accuracy"] = whole.accuracy
        for name, needs in self._needs.items():
            unmet = needs.unmet(classes).accept()
            if not (unmet and all(unmet.values())):
                value = self._objects[name].compute() if name in self._objects else whole.value(name)
                metrics |= _numbers(name, value)
            for key in filter(unmet.get, unmet):
                metrics[key] = math.nan
                self._warn(key, f"needs a class that {call} lacks, and is left out there")
        return metrics

    def _on_one_batch(self, name: str, outputs: Any, targets: Tensor) -> dict[str, float]:
        if name in self._functions:
            return _numbers(name, self._functions[name](outputs, targets))
        metric = _start(deepcopy(self._config.task.metrics[name]), targets.device)
        self._call(on_device(metric.update, targets.device), scores(outputs), targets)
        return _numbers(name, metric.compute())

    def _call(self, metric: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> Any:
        assert self._model
        return metric(self._model.for_metrics(outputs), targets)

    def _warn(self, name: str, problem: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("The metric %r %s.", name, problem)


def _start(metric: Any, device: torch.device) -> Any:
    metric.reset()
    return metric.to(device) if isinstance(metric, nn.Module) else metric


def _numbers(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        return {n: v for key, item in value.items() for n, v in _numbers(f"{name}_{key}", item).items()}
    try:
        return {name: float(value)}
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The task's metric {name!r} must return one number, or a dict of them.") from None
