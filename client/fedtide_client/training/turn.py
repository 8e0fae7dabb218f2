"""One client's turn in one round: which examples it sees, and the seeds of its other draws."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.examples import Examples, Rows, pieces
from fedtide_proto.randomness import derive_seed, generator
from fedtide_proto.work import LocalWork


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
        """For dropout and whatever else draws while the client trains."""
        return derive_seed(self.seed, "training", self.round, self.client)

    def minibatches(self, steps: int, size: int) -> Rows:
        """A row of example numbers for each step, drawn with replacement."""
        draws = generator(self.seed, "minibatches", self.round, self.client)
        return draws.integers(self.examples.count, size=(steps, size))

    def steps(self, work: LocalWork) -> list[list[Rows]]:
        """Each step's examples, in the pieces that go through the model together."""
        if work.batch_size == "full":
            return [pieces(np.arange(self.examples.count))] * work.steps
        return [[rows] for rows in self.minibatches(work.steps, work.batch_size)]

    def batch(self, rows: Rows) -> tuple[Any, Any]:
        inputs, targets = self.examples.take(rows)
        if self.task.augment:
            inputs = self.task.augment(inputs, self._augmentation)
        return inputs, targets

    @cached_property
    def _augmentation(self) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, "augment", self.round, self.client))
