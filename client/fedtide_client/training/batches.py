"""Batches from whatever data set a task returns."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedtide_client.task import Task
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.randomness import derive_seed

Rows = NDArray[np.int64]

PIECE = 256
"""The most examples that go through the model at once in a full batch or an evaluation."""


class BulkDataset(Dataset[tuple[Tensor, Tensor]]):
    """A data set with no randomness of its own that hands out many rows in one call."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """New tensors with the inputs and the targets of these rows."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.take(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]


class NoExamplesError(InputError):
    """A data set is empty."""


class Examples:
    """One client's data, or the test data, checked and ready to be batched."""

    __slots__ = ("_collate", "_rows", "bulk", "count", "source")

    def __init__(self, task: Task, load: Callable[[], Any], seed: int, client: str, call: str) -> None:
        """`call` is the name of `load` in messages."""
        # Training and held-out data get the same seed, so that a random split made in both agrees.
        with seeded(derive_seed(seed, "data", client=client)):
            dataset = load()
            self.count = _count(dataset, call)
            self._collate = task.collate or default_collate
            self._rows: Rows | None = None
            while task.collate is None and _indexes_as(dataset, Subset):
                rows = np.asarray(dataset.indices, dtype=np.int64)
                self._rows = rows if self._rows is None else rows[self._rows]
                dataset = dataset.dataset
            if self._rows is not None and self._rows.min() < 0:
                self._rows = np.where(self._rows < 0, self._rows + len(dataset), self._rows)
            self.source = dataset
            self.bulk = task.collate is None and (
                isinstance(dataset, BulkDataset)
                or (_indexes_as(dataset, TensorDataset) and len(dataset.tensors) == 2)
            )
            """Whether `take` runs none of the user's code."""
            if not self.bulk:
                _check_example(task, dataset[0 if self._rows is None else int(self._rows[0])], call)

    def take(self, rows: Rows) -> tuple[Any, Any]:
        return self.take_located(self.locate(rows))

    def locate(self, rows: Rows) -> Rows:
        """Where these rows are in `source`, the data set of which the examples may be a subset."""
        return rows if self._rows is None else self._rows[rows]

    def take_located(self, rows: Rows) -> tuple[Any, Any]:
        if not self.bulk:
            batch: tuple[Any, Any] = self._collate([self.source[row] for row in rows.tolist()])
            return batch
        index = torch.from_numpy(rows)
        if isinstance(self.source, BulkDataset):
            return self.source.take(index)
        inputs, targets = (t.detach().index_select(0, index.to(t.device)) for t in self.source.tensors)
        return inputs, targets


def pieces(rows: Rows, most: int = PIECE) -> list[Rows]:
    """Near-equal parts that bound memory. A last part of one row would break BatchNorm."""
    return np.array_split(rows, -(-len(rows) // most))


def _count(dataset: Any, call: str) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset | str | Tensor):
        raise InputError(
            f"{call} returned {type(dataset).__name__}. Return a list of (input, target) pairs, or a "
            "Dataset with __len__ and __getitem__; Fedtide makes the batches itself."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise InputError(f"{call} returned columns, not examples. Return TensorDataset(inputs, targets).")
    if not len(dataset):
        raise NoExamplesError(f"{call} returned no examples. At least one is needed.")
    return len(dataset)


def _check_example(task: Task, example: Any, call: str) -> None:
    if task.collate:
        if not _is_pair(task.collate([example])):
            raise InputError("The task's `collate` must return one (input, target) pair.")
        return
    with suppress(TypeError):
        if _is_pair(default_collate([example])):
            return
    raise InputError(
        f"The examples of {call} are not (input, target) pairs of tensors, arrays or numbers. Return "
        "TensorDataset(inputs, targets), or give the task a `collate` that makes a batch of such examples."
    )


def _indexes_as(dataset: Any, kind: type[Dataset[Any]]) -> bool:
    """False for a subclass that changes its examples as they are read."""
    return type(dataset).__getitem__ is kind.__getitem__


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2
