"""Computes the loss and the metrics of a whole data set exactly, in as little memory as that allows.

In order of preference, a function is:

1. called once on the joined outputs of all batches, if those are small;
2. pooled from its values on each batch, if that gives the right answer on a sample;
3. called on the joined outputs after all, or on those of one large batch, if the memory allows.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from fedtide_client.metrics import memory, pooling
from fedtide_client.metrics.accuracy import Accuracy
from fedtide_client.metrics.batching import BatchRunner, Footprint, Output, Splitting
from fedtide_client.metrics.joining import differing, join, map_tensors
from fedtide_client.metrics.pooling import BatchValue, Function
from fedtide_client.model.arguments import own_loss, scores, tensors_in
from fedtide_client.training.batches import chunks
from fedtide_client.training.datasets import Rows, UnequalShapesError
from fedtide_proto.errors import InputError

SMALL_BYTES = 2**25
"""Outputs of up to this size are kept."""
LOSS = ""
"""The loss among the functions, under a name that no metric has."""

Method = Callable[[list[BatchValue]], float | None]


class TooLargeError(InputError):
    """An exact value would not fit in memory."""


class WholeSet:
    """One pass over a data set, and whatever more its functions turn out to need."""

    def __init__(
        self,
        runner: BatchRunner,
        batch_size: int,
        footprint: Footprint,
        splitting: Splitting | None,
        metrics: Mapping[str, Function],
        observe: Callable[[Any, Any], None] = lambda outputs, targets: None,
        forward: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        """`observe` is given every output once. `splitting` is None if one batch holds the set."""
        self._runner, self._footprint, self._splitting = runner, footprint, splitting
        self._batch_size, self._groups = batch_size, chunks(np.arange(runner.count), batch_size)
        self._functions = {**metrics, LOSS: runner.model.loss}
        self.batches: dict[str, list[BatchValue]] = {name: [] for name in self._functions}
        self._kept: list[Output] = []
        self._bytes = 0.0
        """The size of all outputs and targets."""
        self._too_large: set[str] = set()
        accuracy = Accuracy()
        for output in runner.run(self._groups, forward=forward, watcher=accuracy):
            accuracy.end_batch(scores(output.outputs), output.targets, output.loss.rows, output.loss.value)
            self.batches[LOSS].append(output.loss)
            self._bytes = self._bytes or memory.bytes_of(output[:2]) * runner.count / output.loss.rows
            if splitting is None or (splitting.joinable and self._bytes <= SMALL_BYTES):
                self._kept.append(_compact(output) if splitting else output)
            else:
                self._pool(output, metrics)
                observe(*output[:2])
            del output
        self.accuracy = accuracy.value
        if self._kept:
            for outputs, targets in [self._joined] if self._joined else (kept[:2] for kept in self._kept):
                observe(outputs, targets)

    def value(self, name: str) -> Any:
        """The function's value on the whole set."""
        if self._splitting is None:
            return self._functions[name](*self._kept[0][:2])
        if self._kept and (value := self._on_joined(name)) is not None:
            return value
        if name != LOSS and self._runner.model.has_own_loss and (value := self._from_loss(name)) is not None:
            return value
        if not self.batches[name]:
            for output in self._kept:
                self._pool(output, [name])
        sure, unsure = self._pooling_methods(name)
        for method in sure:
            if (value := method(self.batches[name])) is not None:
                return value
        if (value := self._on_joined(name)) is not None:
            return value
        # Input, output and one more tensor of the largest size may be alive at once.
        needed = 3 * self._footprint.largest * self._runner.count
        if needed <= memory.MOST_BYTES and name not in self._too_large:
            return self._functions[name](*self._runner.run_one(np.arange(self._runner.count))[:2])
        for method in unsure:
            if (value := method(self.batches[name])) is not None:
                return value
        self._functions[name](*self._sample[0][:2])  # If the function is at fault, its own error says how.
        what = "loss" if name == LOSS else f"metric {name!r}"
        raise TooLargeError(
            f"The task's {what} is not a mean that can be taken batch by batch, and on all "
            f"{self._runner.count:,} examples of {self._runner.sampler.examples.call} at once it would need "
            f"over {memory.MOST_BYTES / 1e9:g} GB. Use fewer examples"
            + ("." if name == LOSS else ", or give the metric as a torchmetrics object.")
        )

    def _pool(self, output: Output, names: Iterable[str]) -> None:
        for name in names:
            self.batches[name].append(self._measure(name, output))

    def _measure(self, name: str, output: Output) -> BatchValue:
        if name == LOSS:
            return output.loss
        return pooling.measure(self._functions[name], *output[:2], output.loss.rows)

    def _on_joined(self, name: str) -> Any:
        """None if the outputs cannot be joined, or are not enough for this function."""
        function = self._functions[name]
        if (name == LOSS and self._runner.model.has_own_loss) or not self._joined:
            return None
        if memory.bytes_needed(function, *self._joined, self._runner.count) > memory.MOST_BYTES:
            self._too_large.add(name)
            return None
        with suppress(Exception):
            value = function(*self._joined)
            unknown = self._numbers_unknown and any(not t.ndim for t in tensors_in(self._joined).values())
            if not (unknown and math.isnan(value)):
                return value
        return None

    def _from_loss(self, name: str) -> float | None:
        """The value of a metric that depends on nothing but the model's own loss, as perplexity does."""

        def given(loss: float, batch: Output) -> float:
            own = own_loss(batch.outputs)
            outputs = map_tensors(
                lambda tensor: own.new_tensor(loss) if tensor is own else tensor, batch.outputs
            )
            return float(self._functions[name](outputs, batch.targets))

        whole, parts = self._sample
        with suppress(Exception):
            if math.isnan(given(math.nan, whole)) and given(1.0, whole) == given(1.0, parts[0]):
                return given(float(self.value(LOSS)), whole)
        return None

    @property
    def _numbers_unknown(self) -> bool:
        """Whether single numbers among the outputs become NaN, since a mean of them may be wrong.

        Where the outputs vary anyway, no better value can be had.
        """
        return bool(self._splitting and self._splitting.equal)

    @cached_property
    def _joined(self) -> tuple[Any, Any] | None:
        if self._splitting is None:
            return self._kept[0][:2]
        if not self._splitting.joinable or 2 * self._bytes > memory.MOST_BYTES:
            return None
        batches = self._kept or list(map(_compact, self._runner.run(self._groups)))
        return self._join(batches, np.arange(self._runner.count))

    def _join(self, batches: list[Output], rows: Rows) -> tuple[Any, Any] | None:
        outputs, targets, losses = zip(*batches, strict=True)
        sizes = [loss.rows for loss in losses]
        with suppress(ValueError, RuntimeError, KeyError, UnequalShapesError):
            joined = join(outputs, sizes)
            if self._numbers_unknown:
                joined = map_tensors(lambda t: t if t.ndim else t * math.nan, joined)
            if not _is_ragged(targets):
                return None if _is_ragged(outputs) else (joined, join(targets, sizes))
            # Only the task's `collate` knows what to pad targets with.
            padded = self._runner.targets(rows)
            return None if differing(padded, targets, sizes) else (joined, padded)
        return None

    @cached_property
    def _sample(self) -> tuple[Output, list[Output]]:
        """One batch from all over the set, and the same examples as two batches."""
        assert self._splitting
        rows, parts = self._runner.sample(self._batch_size)
        halves = list(self._runner.run(parts))
        # Where running the model again would give other outputs, the two batches' own are joined.
        varies = self._splitting.joinable and not self._splitting.equal
        if varies and not self._runner.model.has_own_loss and (joined := self._join(halves, rows)):
            return Output(*joined, pooling.measure(self._functions[LOSS], *joined, len(rows))), halves
        return self._runner.run_one(rows), halves

    def _pooling_methods(self, name: str) -> tuple[list[Method], list[Method]]:
        """The pooling methods that are right on the sample, and those for which it cannot tell."""
        assert self._splitting
        samples = self._sample[0][:2], self._sample[1][0][:2]
        by_terms = partial(pooling.by_terms, function=self._functions[name], batches=samples)
        methods: list[Method] = [pooling.by_denominators, by_terms, pooling.by_rows]
        if name == LOSS and self._runner.model.has_own_loss:
            methods.remove(by_terms)
            if self._splitting.random:
                return methods, []
        whole, parts = self._measure(name, self._sample[0]), [self._measure(name, o) for o in self._sample[1]]
        # A mean over pairs of examples is a mean too, but its denominators do not add up.
        if not _is_close(whole.denominator or 0, sum(part.denominator or 0 for part in parts), 1e-4):
            methods = [pooling.by_rows]
        tolerance = self._runner.model.tolerance
        right = [method for method in methods if _is_close(method(parts), whole.value, tolerance)]
        if abs(parts[0].value - parts[1].value) > 4 * tolerance * abs(whole.value):
            return right, []
        return [method for method in right if method is pooling.by_denominators], right


class BatchMeans(WholeSet):
    """For a set that no single call can take: examples of many shapes, or a detector's batches.

    A function is still called once if the outputs can be joined. Otherwise its values are averaged.
    """

    def value(self, name: str) -> Any:
        if (value := self._on_joined(name)) is not None:
            return value
        if not self.batches[name]:
            for output in self._kept:
                self._pool(output, [name])
        mean = pooling.by_denominators(self.batches[name])
        return pooling.by_rows(self.batches[name]) if mean is None else mean


def _is_close(value: float | None, expected: float, tolerance: float) -> bool:
    return value is not None and bool(np.isclose(value, expected, tolerance, 0, equal_nan=True))


def _is_ragged(batches: Sequence[Any]) -> bool:
    shapes = {(name, t.shape[1:]) for batch in batches for name, t in tensors_in(batch).items()}
    return len(shapes) > len({name for name, _ in shapes})


def _compact(output: Output) -> Output:
    """Copy the outputs, to free caches and any larger tensors of which they are views."""
    return output._replace(outputs=map_tensors(Tensor.clone, output.outputs))
