"""One client's turn in one round: the batches it sees, and the seeds of its other draws."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.examples import PIECE, Examples, Rows, pieces
from fedtide_client.training.seeding import seeded
from fedtide_proto.randomness import derive_seed, generator
from fedtide_proto.work import LocalWork

Batch = tuple[Any, Any]
Step = Iterable[tuple[float, Batch]]
"""The batches behind one gradient, each with its share of the examples."""


@dataclass(frozen=True)
class Turn:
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

    def minibatches(self, steps: int, size: int) -> Iterator[Batch]:
        """A batch for each step, drawn with replacement."""
        draws = generator(self.seed, "minibatches", self.round, self.client)
        rows = draws.integers(self.examples.count, size=(steps, size))
        if not self._plain:
            yield from (self.read(rows[step], str(step)) for step in range(steps))
            return
        ahead = max(1, PIECE // size)  # Reading several steps' rows costs little more than reading one's.
        for start in range(0, steps, ahead):
            inputs, targets = self.examples.take(rows[start : start + ahead].ravel())
            for x, y in zip(inputs.split(size), targets.split(size), strict=True):
                yield x.detach(), y.detach()  # Autograd forbids a model to write to the views of a split.

    def read(self, rows: Rows, label: str) -> Batch:
        """A training batch. `label` tells apart the draws of the turn's several reads."""
        if self._plain:
            return self.examples.take(rows)
        with seeded(derive_seed(self.seed, f"reading {label}", self.round, self.client)):
            inputs, targets = self.examples.take(rows)
            if self.task.augment:
                seed = derive_seed(self.seed, f"augment {label}", self.round, self.client)
                inputs = self.task.augment(inputs, torch.Generator().manual_seed(seed))
        return inputs, targets

    @property
    def _plain(self) -> bool:
        return self.examples.bulk and not self.task.augment
