"""Reads batches from whatever data set a task returns."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedtide_client.task import Task
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.randomness import derive_seed

Rows = NDArray[np.int64]
Batch = tuple[Any, Any]
Step = Iterable[tuple[float, Batch]]
"""The batches that make up one gradient, each with its share of the examples."""

CHUNK_SIZE = 256
"""The most examples that go through the model at once in a full batch or an evaluation."""


class BulkDataset(Dataset[tuple[Tensor, Tensor]]):
    """A data set that reads many rows in one call, and draws no random numbers."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return new tensors with the inputs and the targets of these rows."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.take(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]


class NoExamplesError(InputError):
    """A data set is empty."""


class Examples:
    """Loads and checks one client's data, or the test data."""

    __slots__ = ("_collate", "_rows", "bulk", "count", "source")

    def __init__(self, task: Task, load: Callable[[], Any], seed: int, client: str, call: str) -> None:
        """`call` is the name of `load` in messages."""
        # Training and held-out data get the same seed, so that a random split made in both agrees.
        with seeded(derive_seed(seed, "data", client=client)):
            dataset = load()
            self.count = _count(dataset, call)
            self._collate = task.collate or default_collate
            self._rows: Rows | None = None
            while task.collate is None and _indexes_like(dataset, Subset):
                rows = np.asarray(dataset.indices, dtype=np.int64)
                self._rows = rows if self._rows is None else rows[self._rows]
                dataset = dataset.dataset
            if self._rows is not None and self._rows.min() < 0:
                self._rows = np.where(self._rows < 0, self._rows + len(dataset), self._rows)
            self.source = dataset
            self.bulk = task.collate is None and (
                isinstance(dataset, BulkDataset)
                or (_indexes_like(dataset, TensorDataset) and len(dataset.tensors) == 2)
            )
            """Whether reading runs none of the user's code."""
            if not self.bulk:
                _check_example(task, dataset[0 if self._rows is None else int(self._rows[0])], call)

    def take(self, rows: Rows) -> Batch:
        return self.take_from_source(self.source_rows(rows))

    def source_rows(self, rows: Rows) -> Rows:
        """Find these rows in `source`, the data set of which the examples may be a subset."""
        return rows if self._rows is None else self._rows[rows]

    def take_from_source(self, rows: Rows) -> Batch:
        if not self.bulk:
            batch: Batch = self._collate([self.source[row] for row in rows.tolist()])
            return batch
        index = torch.from_numpy(rows)
        if isinstance(self.source, BulkDataset):
            return self.source.take(index)
        inputs, targets = (t.detach().index_select(0, index.to(t.device)) for t in self.source.tensors)
        return inputs, targets


@dataclass(frozen=True)
class BatchSampler:
    """Draws one client's training batches for one round."""

    examples: Examples
    augment: Callable[[Any, torch.Generator], Any] | None
    seed: int
    round: int
    client: str

    def seed_for(self, purpose: str) -> int:
        """Derive a seed. The one for "training" drives dropout and whatever else the model draws."""
        return derive_seed(self.seed, purpose, self.round, self.client)

    @property
    def runs_user_code(self) -> bool:
        return bool(self.augment) or not self.examples.bulk

    def steps(self, work: LocalWork) -> Iterator[Step]:
        if work.batch_size == "full":
            return (self.chunked(np.arange(self.examples.count), step) for step in range(work.steps))
        return ([(1.0, batch)] for batch in self.minibatches(work.steps, work.batch_size))

    def chunked(self, rows: Rows, step: int = 0) -> Step:
        """Read any number of rows as one step, a chunk at a time."""
        for number, chunk in enumerate(chunks(rows)):
            yield len(chunk) / len(rows), self.read(chunk, f"{step}.{number}")

    def draw_rows(self, steps: int, size: int) -> Rows:
        """Draw the rows of each step, with replacement."""
        # A hash gives the random numbers, as starting a NumPy generator is slow beside a small model's steps.
        stream = shake_128(self.seed_for("minibatches").to_bytes(8)).digest(8 * steps * size)
        return np.frombuffer(stream, np.dtype("<i8")).reshape(steps, size) % self.examples.count

    def minibatches(self, steps: int, size: int) -> Iterator[Batch]:
        rows = self.draw_rows(steps, size)
        if self.runs_user_code:
            yield from (self.read(rows[step], str(step)) for step in range(steps))
            return
        ahead = max(1, CHUNK_SIZE // size)  # Reading several steps' rows costs little more than one's.
        for start in range(0, steps, ahead):
            inputs, targets = self.examples.take(rows[start : start + ahead].ravel())
            for x, y in zip(inputs.split(size), targets.split(size), strict=True):
                yield x.detach(), y.detach()  # Autograd forbids a model to write to the views of a split.

    def read(self, rows: Rows, label: str) -> Batch:
        """Read and augment a batch. Reads with different labels get different random numbers."""
        if not self.runs_user_code:
            return self.examples.take(rows)
        with seeded(self.seed_for(f"reading {label}")):
            inputs, targets = self.examples.take(rows)
            if self.augment:
                generator = torch.Generator().manual_seed(self.seed_for(f"augment {label}"))
                inputs = self.augment(inputs, generator)
        return inputs, targets


def stacked_minibatches(samplers: Sequence[BatchSampler], steps: int, size: int) -> Iterator[Batch]:
    """Yield several clients' minibatches for each step, with a first axis for the client."""
    first = samplers[0].examples
    if any(sampler.runs_user_code or sampler.examples.source is not first.source for sampler in samplers):
        for batches in zip(*(sampler.minibatches(steps, size) for sampler in samplers), strict=True):
            inputs, targets = map(torch.stack, zip(*batches, strict=True))
            yield inputs, targets
        return
    # Subsets of one data set are read in one call.
    drawn = [sampler.examples.source_rows(sampler.draw_rows(steps, size)) for sampler in samplers]
    for rows in np.hstack(drawn):
        inputs, targets = (part.unflatten(0, (len(samplers), size)) for part in first.take_from_source(rows))
        yield inputs.detach(), targets.detach()


def chunks(rows: Rows, most: int = CHUNK_SIZE) -> list[Rows]:
    """Split rows into near-equal parts, since a last part of one row would break BatchNorm."""
    return np.array_split(rows, -(-len(rows) // most))


def move(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Move the tensors of an input or a target to `device`, and cast the float ones to `dtype`."""
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {key: move(item, device, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(move(item, device, dtype) for item in value)
    # Packed sequences and graph batches know how to move themselves.
    return value.to(device) if hasattr(value, "to") else value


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


def _indexes_like(dataset: Any, kind: type[Dataset[Any]]) -> bool:
    """Like `isinstance`, but false for a subclass that changes its examples as they are read."""
    return type(dataset).__getitem__ is kind.__getitem__


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2
