"""One client's turn in one round: the batches it sees, and the seeds of its other draws."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.batches import PIECE, Examples, Rows, pieces
from fedtide_client.training.seeding import seeded
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.randomness import derive_seed

Batch = tuple[Any, Any]
Step = Iterable[tuple[float, Batch]]
"""The batches behind one gradient, each with its share of the examples."""


@dataclass(frozen=True)
class BatchSampler:
    task: Task
    seed: int
    round: int
    client: str
    examples: Examples
    shift: Tensor | None = None

    @property
    def model_seed(self) -> int:
        """For dropout and whatever else the model or the loss draws."""
        return derive_seed(self.seed, "training", self.round, self.client)

    def steps(self, work: LocalWork) -> Iterator[Step]:
        if work.batch_size == "full":
            return (self.whole(np.arange(self.examples.count), step) for step in range(work.steps))
        return ([(1.0, batch)] for batch in self.minibatches(work.steps, work.batch_size))

    def whole(self, rows: Rows, step: int = 0) -> Step:
        """Any number of rows as one step, read a piece at a time."""
        for number, piece in enumerate(pieces(rows)):
            yield len(piece) / len(rows), self.read(piece, f"{step}.{number}")

    def draw(self, steps: int, size: int) -> Rows:
        """The rows of each step, drawn with replacement."""
        # A hash as the stream, since starting a NumPy generator is slow beside a small model's steps.
        stream = shake_128(derive_seed(self.seed, "minibatches", self.round, self.client).to_bytes(8))
        numbers = np.frombuffer(stream.digest(8 * steps * size), "<i8")
        rows: Rows = numbers.reshape(steps, size) % self.examples.count
        return rows

    def minibatches(self, steps: int, size: int) -> Iterator[Batch]:
        rows = self.draw(steps, size)
        if not self.plain:
            yield from (self.read(rows[step], str(step)) for step in range(steps))
            return
        ahead = max(1, PIECE // size)  # Reading several steps' rows costs little more than reading one's.
        for start in range(0, steps, ahead):
            inputs, targets = self.examples.take(rows[start : start + ahead].ravel())
            for x, y in zip(inputs.split(size), targets.split(size), strict=True):
                yield x.detach(), y.detach()  # Autograd forbids a model to write to the views of a split.

    def read(self, rows: Rows, label: str) -> Batch:
        """A training batch. `label` tells apart the draws of the turn's several reads."""
        if self.plain:
            return self.examples.take(rows)
        with seeded(derive_seed(self.seed, f"reading {label}", self.round, self.client)):
            inputs, targets = self.examples.take(rows)
            if self.task.augment:
                seed = derive_seed(self.seed, f"augment {label}", self.round, self.client)
                inputs = self.task.augment(inputs, torch.Generator().manual_seed(seed))
        return inputs, targets

    @property
    def plain(self) -> bool:
        """Whether reading runs none of the user's code."""
        return self.examples.bulk and not self.task.augment


def stacked_minibatches(turns: Sequence[BatchSampler], steps: int, size: int) -> Iterator[Batch]:
    """The turns' minibatches for each step, with a first axis for the client."""
    first = turns[0].examples
    if not all(turn.plain and turn.examples.source is first.source for turn in turns):
        for batches in zip(*(turn.minibatches(steps, size) for turn in turns), strict=True):
            yield (
                torch.stack([inputs for inputs, _ in batches]),
                torch.stack([targets for _, targets in batches]),
            )
        return
    # Subsets of one data set are read in one call.
    for rows in np.hstack([turn.examples.locate(turn.draw(steps, size)) for turn in turns]):
        inputs, targets = (part.view(len(turns), size, *part.shape[1:]) for part in first.take_located(rows))
        yield inputs.detach(), targets.detach()
