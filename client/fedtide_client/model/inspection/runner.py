"""Runs a model on batches of a data set, and measures what decides how that set may be split."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from fedtide_client.data.batches import BatchSampler
from fedtide_client.data.datasets import Rows
from fedtide_client.data.nested import tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.arguments import NoLossError
from fedtide_client.model.built import BuiltModel, Watching
from fedtide_client.model.inspection.joining import close, differing
from fedtide_client.model.inspection.memory import Allocations, bytes_of
from fedtide_client.model.inspection.pooling import BatchValue, measure
from fedtide_client.model.inspection.watchers import Reductions
from fedtide_client.seeding import seeded
from fedtide_proto.randomness import derive_seed


class Output(NamedTuple):
    """What the model gave for one batch."""

    outputs: Any
    targets: Any
    loss: BatchValue


class Batching(NamedTuple):
    """How to split a data set, and how the outputs for its batches relate to those for one batch."""

    size: int
    example_bytes: float = 0
    """What each example adds to the largest tensor that the model or the loss makes."""
    joinable: bool = True
    """The outputs can be joined into the right shapes."""
    equal: bool = True
    """They also have the same values, apart from single numbers such as a loss."""
    random: bool = False
    """The model or the data set draws random numbers."""
    averaged: bool = False
    """No single call can take the set, as with examples of many shapes or with a detector."""


class BatchRunner:
    """Runs a model on batches of one data set. The caller loads the model's state and sets its mode."""

    def __init__(self, model: BuiltModel, sampler: BatchSampler) -> None:
        self.model, self.sampler, self.count = model, sampler, sampler.examples.count
        self.has_separate_loss = False
        """Whether the model has turned out to need a second pass for its loss."""

    def run(
        self,
        groups: Sequence[Rows],
        purpose: str = "evaluation",
        forward: Callable[[Any, Any], Any] | None = None,
        watcher: Watching = None,
    ) -> Iterator[Output]:
        """`watcher` is a context around the computation of each loss."""
        model, sampler, watcher = self.model, self.sampler, watcher or nullcontext()
        batches = sampler.read_all(groups, purpose)

        def run_one(rows: int) -> Output:
            inputs, targets = model.to_device(next(batches))
            if model.has_own_loss:
                with watcher, Reductions() as reductions:
                    outputs = model.forward(inputs, targets)
                try:
                    loss = model.loss(outputs, targets)
                except NoLossError:
                    if model.module.training:
                        raise
                    with model.computing_losses(), Reductions() as reductions:
                        loss = model.objective(inputs, targets)
                    self.has_separate_loss = True
                return Output(outputs, targets, BatchValue.of(loss, reductions, rows))
            outputs = (forward or model.forward)(inputs, targets)
            with watcher:
                return Output(outputs, targets, measure(model.loss, outputs, targets, rows))

        for number, rows in enumerate(groups):
            # Seeded for each batch, so that training in another thread can run between the batches.
            with seeded(derive_seed(sampler.seed, purpose, number, sampler.client), model.device):
                done = [run_one(len(rows))]
            yield done.pop()  # No name may keep these outputs alive while the next ones are computed.

    def run_one(self, rows: Rows, purpose: str = "evaluation") -> Output:
        return next(self.run([rows], purpose))

    def spread(self, size: int) -> Rows:
        """Rows from all over the set, which may be sorted by label or by length."""
        return np.linspace(0, self.count - 1, min(size, self.count)).round().astype(np.int64)

    def sample(self, size: int) -> tuple[Rows, list[Rows]]:
        """Rows from all over the set, and the same rows in two unequal parts."""
        rows = self.spread(max(2, size))
        return rows, np.split(rows, [max(1, round(0.4 * len(rows)))])

    def example_bytes(self) -> list[float]:
        """What each example adds to each tensor. Those of the size of the weights do not count."""

        def sizes(rows: Rows) -> Counter[int]:
            with Allocations() as made:
                outputs = self.run_one(rows).outputs
            return Counter([*made.sizes, bytes_of(outputs)])  # TorchScript hides its tensors.

        rows = self.spread(2)
        two = sizes(np.resize(rows, 2))
        with Attempt():  # BatchNorm may refuse one example.
            two = (two - sizes(rows[:1]) - sizes(rows[-1:])) or two
        return [size / 2 for size in two.elements()]

    def try_splitting(self, size: int, example_bytes: float) -> Batching:
        """Compare a few examples as one batch and as two."""
        rows, parts = self.sample(min(5, size))
        sizes, whole = list(map(len, parts)), self.run_one(rows)
        random = not all(map(close, tensors_in(whole[:2]), tensors_in(self.run_one(rows, "again")[:2])))
        with Attempt():
            outputs, targets, _ = zip(*self.run(parts), strict=True)
            if not differing(whole.targets, targets, sizes) or random:
                equal = not any(tensor.ndim for tensor in differing(whole.outputs, outputs, sizes))
                return Batching(size, example_bytes, equal=equal, random=random)
        return Batching(size, example_bytes, joinable=False, equal=False, random=random)
