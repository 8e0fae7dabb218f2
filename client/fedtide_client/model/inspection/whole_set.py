"""Computes the loss and the metrics of a whole data set exactly, in as little memory as that allows.

In order of preference, a function is:

1. called once on the joined outputs of all batches, if those are small;
2. pooled from its values on each batch, if that gives the right answer on a sample;
3. called on the joined outputs after all, or on those of one large batch, if the memory allows.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from fedtide_client.data.batches import chunks
from fedtide_client.data.datasets import Rows
from fedtide_client.data.nested import map_tensors
from fedtide_client.errors import Attempt
from fedtide_client.model.arguments import own_loss, scores
from fedtide_client.model.inspection import memory, pooling
from fedtide_client.model.inspection.accuracy import Accuracy
from fedtide_client.model.inspection.joining import differing, join, shapes
from fedtide_client.model.inspection.pooling import BatchValue, Function
from fedtide_client.model.inspection.runner import Batching, BatchRunner, Output
from fedtide_proto.errors import InputError

SMALL_BYTES = 2**25
"""Outputs of up to this size are kept."""
LOSS = ""
"""The loss among the functions, under a name that no metric has."""
_SAMPLE = 1024
"""The rows from which a function's memory is estimated, if the set has several times as many."""

Method = Callable[[list[BatchValue]], float | None]


class TooLargeError(InputError):
    """An exact value would not fit in memory."""


class WholeSet:
    """One pass over a data set, and whatever more its functions turn out to need."""

    def __init__(
        self,
        runner: BatchRunner,
        batching: Batching,
        metrics: Mapping[str, Function],
        observe: Callable[[Any, Any], None] = lambda outputs, targets: None,
        forward: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        """`observe` is given every output once."""
        self._runner, self._model, self._batching = runner, runner.model, batching
        self._groups = chunks(np.arange(runner.count), batching.size)
        self._is_one_batch = len(self._groups) == 1 and not batching.averaged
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
            if self._is_one_batch or (batching.joinable and self._bytes <= SMALL_BYTES):
                self._kept.append(output if self._is_one_batch else _compact(output))
            else:
                for name in metrics:
                    self.batches[name].append(self._measure(name, output))
                observe(*output[:2])
            del output
        self.accuracy = accuracy.value
        for outputs, targets, *_ in [self._joined] if self._kept and self._joined else self._kept:
            observe(outputs, targets)

    def value(self, name: str) -> Any:
        """The function's value on the whole set."""
        if self._is_one_batch:
            return self._functions[name](*self._kept[0][:2])
        if (value := next((way for way in self._ways(name) if way is not None), None)) is not None:
            return value
        self._functions[name](*self._sample[0][:2])  # If the function is at fault, its own error says how.
        what = "loss" if name == LOSS else f"metric {name!r}"
        raise TooLargeError(
            f"The task's {what} is not a mean that can be taken batch by batch, and on all "
            f"{self._runner.count:,} examples of {self._runner.sampler.examples.call} at once it would need "
            f"over {memory.MOST_BYTES / 1e9:g} GB. Use fewer examples"
            + ("." if name == LOSS else ", or give the metric as a torchmetrics object.")
        )

    def _ways(self, name: str) -> Iterator[Any]:
        """Compute the value in each way, in order of preference. One that does not apply gives None."""
        if self._kept or self._batching.averaged:
            yield self._on_joined(name)
        batches = self.batches[name] or [self._measure(name, output) for output in self._kept]
        if self._batching.averaged:
            yield pooling.mean(batches)
        if name != LOSS and self._model.has_own_loss:
            yield self._from_loss(name)
        sure, unsure = self._pooling_methods(name)
        yield from (method(batches) for method in sure)
        yield self._on_joined(name)
        # Input, output and one more tensor of the largest size may be alive at once.
        needed = 3 * self._batching.example_bytes * self._runner.count
        if needed <= memory.MOST_BYTES and name not in self._too_large:
            yield self._functions[name](*self._runner.run_one(np.arange(self._runner.count))[:2])
        yield from (method(batches) for method in unsure)

    def _measure(self, name: str, output: Output) -> BatchValue:
        if name == LOSS:
            return output.loss
        return pooling.measure(self._functions[name], *output[:2], output.loss.rows)

    def _on_joined(self, name: str) -> Any:
        """None if the outputs cannot be joined, or are not enough for this function."""
        function, count = self._functions[name], self._runner.count
        if (name == LOSS and self._model.has_own_loss) or not (joined := self._joined):
            return None

        def on_sample(size: int) -> None:
            function(*map_tensors(lambda t: t[:: count // size][:size] if t.ndim else t, joined))

        large = count >= 4 * _SAMPLE
        if large and memory.bytes_needed(on_sample, _SAMPLE, count, self._model.device) > memory.MOST_BYTES:
            self._too_large.add(name)
            return None
        with Attempt():
            value = function(*joined)
            if not (self._batching.equal and () in shapes(joined) and math.isnan(value)):
                return value
        return None

    def _from_loss(self, name: str) -> float | None:
        """The value of a metric that depends on nothing but the model's own loss, as perplexity does."""

        def given(loss: float, batch: Output) -> float:
            own = own_loss(batch.outputs)
            outputs = map_tensors(lambda t: own.new_tensor(loss) if t is own else t, batch.outputs)
            return float(self._functions[name](outputs, batch.targets))

        whole, parts = self._sample
        with Attempt(made_up_on=self._model.device):
            if math.isnan(given(math.nan, whole)) and given(1.0, whole) == given(1.0, parts[0]):
                return given(float(self.value(LOSS)), whole)
        return None

    @cached_property
    def _joined(self) -> tuple[Any, Any] | None:
        if self._is_one_batch:
            return self._kept[0][:2]
        if not self._batching.joinable or 2 * self._bytes > memory.MOST_BYTES:
            return None
        return self._join(
            self._kept or map(_compact, self._runner.run(self._groups)), np.arange(self._runner.count)
        )

    def _join(self, batches: Iterable[Output], rows: Rows) -> tuple[Any, Any] | None:
        outputs, targets, losses = zip(*batches, strict=True)
        sizes = [loss.rows for loss in losses]
        with Attempt():
            joined = join(outputs, sizes)
            # A mean of single numbers may be wrong. Where the outputs vary anyway, no better one can be had.
            if self._batching.equal:
                joined = map_tensors(lambda t: t if t.ndim else t * math.nan, joined)
            if not _is_ragged(targets):
                return None if _is_ragged(outputs) else (joined, join(targets, sizes))
            # Only the task's `collate` knows what to pad targets with.
            _, padded = self._model.to_device((None, self._runner.sampler.read(rows, "evaluation")[1]))
            return None if differing(padded, targets, sizes) else (joined, padded)
        return None

    @cached_property
    def _sample(self) -> tuple[Output, list[Output]]:
        """One batch from all over the set, and the same examples as two batches."""
        rows, parts = self._runner.sample(self._batching.size)
        halves = list(self._runner.run(parts))
        # Where running the model again would give other outputs, the two batches' own are joined.
        varies = self._batching.joinable and not self._batching.equal
        if varies and not self._model.has_own_loss and (joined := self._join(halves, rows)):
            return Output(*joined, pooling.measure(self._functions[LOSS], *joined, len(rows))), halves
        return self._runner.run_one(rows), halves

    def _pooling_methods(self, name: str) -> tuple[list[Method], list[Method]]:
        """The pooling methods that are right on the sample, and those for which it cannot tell."""
        sample, halves = self._sample
        by_terms = partial(
            pooling.by_terms, function=self._functions[name], batches=(sample[:2], halves[0][:2])
        )
        methods: list[Method] = [pooling.by_denominators, by_terms, pooling.by_rows]
        if name == LOSS and self._model.has_own_loss:
            methods.remove(by_terms)
            if self._batching.random:
                return methods, []
        whole, *parts = (self._measure(name, output) for output in (sample, *halves))
        if whole.failed:
            return [], []
        # A mean over pairs of examples is a mean too, but its denominators do not add up.
        if not _is_close(whole.denominator or 0, sum(part.denominator or 0 for part in parts), 1e-4):
            methods = [pooling.by_rows]
        right = [method for method in methods if _is_close(method(parts), whole.value, self._model.tolerance)]
        if abs(parts[0].value - parts[1].value) > 4 * self._model.tolerance * abs(whole.value):
            return right, []
        return [method for method in right if method is pooling.by_denominators], right


def _is_close(value: float | None, expected: float, tolerance: float) -> bool:
    return value is not None and bool(np.isclose(value, expected, tolerance, 0, equal_nan=True))


def _is_ragged(batches: Sequence[Any]) -> bool:
    found = {(place, shape[1:]) for batch in batches for place, shape in enumerate(shapes(batch))}
    return len(found) > len({place for place, _ in found})


def _compact(output: Output) -> Output:
    """Copy the outputs, to free caches and any larger tensors of which they are views."""
    return output._replace(outputs=map_tensors(Tensor.clone, output.outputs))
