"""Reads batches from a client's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import shake_128
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from fedtide_client.data import datasets, loader_workers
from fedtide_client.data.datasets import Batch, BulkDataset, Columns, IterableRows, Rows, UnreadableError
from fedtide_client.data.nested import map_leaves
from fedtide_client.errors import Attempt
from fedtide_client.seeding import seeded
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.randomness import derive_seed, generator

StepBatches = Iterable[tuple[float, Batch]]
"""The batches that make up one gradient, each with its share of the examples."""

CHUNK_SIZE = 256
"""The most examples in a batch, when a full batch or an evaluation is split."""
STACKED_ROWS = 1024
"""The most examples that a stack of clients reads at once, unless one step takes more."""


class NoExamplesError(InputError):
    """A data set is empty, or none of its examples has a label."""


class Examples:
    """Loads and checks one client's data, or the test data. It may be empty."""

    __slots__ = ("_collate", "_rows", "bulk", "call", "count", "data", "draws_nothing", "readable", "source")

    def __init__(
        self, task: Task, load: Callable[[], Any], seed: int, client: str, call: str, *, training: bool = True
    ) -> None:
        """`call` is the name of `load` in messages."""
        self.call, self.bulk, self.draws_nothing, self.readable = call, False, False, True
        """`bulk` reading runs none of the user's code. Only a task's own `train` takes unreadable data."""
        # Training and held-out data get the same seed, so that a random split made in both agrees.
        with seeded(derive_seed(seed, "data", client=client)):
            self.data = load()
            with Attempt(any_error=True) as opening:
                self._open(task.collate)
            if error := opening.error:
                if not (training and task.train and (task.collate or isinstance(error, UnreadableError))):
                    raise error
                self.count, self.readable = datasets.count_examples(self.data, call), False

    @classmethod
    def of_client(cls, task: Task, seed: int, client: str) -> "Examples":
        return cls(task, partial(task.client_data, client), seed, client, f"client_data({client!r})")

    @classmethod
    def for_evaluation(cls, task: Task, seed: int, client: str | None) -> "Examples":
        """A client's held-out examples, or without `client` the server's."""
        if client is None and task.test_data:
            return cls(task, task.test_data, seed, "", "test_data()", training=False)
        if client is not None and task.client_test_data:
            load = partial(task.client_test_data, client)
            return cls(task, load, seed, client, f"client_test_data({client!r})", training=False)
        field = "test_data" if client is None else "client_test_data"
        raise InputError(f"The task has no `{field}` to evaluate on. Add it to the Task.")

    def _open(self, collate: datasets.Collate | None) -> None:
        is_loader = isinstance(self.data, DataLoader)
        if is_loader and self.data.collate_fn is not default_collate:
            collate = self.data.collate_fn
        unwrap = collate is None and not is_loader
        self.source, self._rows = datasets.open_dataset(self.data, self.call, unwrap=unwrap)
        self.count = len(self.source if self._rows is None else self._rows)
        self.bulk = collate is None and datasets.is_bulk(self.source)
        self.draws_nothing = self.bulk or (collate is None and type(self.source) is list)
        if self.count and not self.bulk:
            [[example]] = self._examples([self.source_rows(np.zeros(1, np.int64))])
            self._collate = datasets.choose_collate(collate, example, self.call)

    def require_some(self) -> None:
        if not self.count:
            raise NoExamplesError(f"{self.call} returned no examples. At least one is needed.")

    def some_rows(self, most: int) -> Rows:
        """The same rows each time, in a random order."""
        return np.random.default_rng(0).choice(self.count, min(self.count, most), replace=False)

    def source_rows(self, rows: Rows) -> Rows:
        """Find these rows in `source`, the data set of which the examples may be a subset."""
        return rows if self._rows is None else self._rows[rows]

    def read_source(self, groups: Sequence[Rows], seeds: Sequence[int] = ()) -> Iterator[Batch]:
        """Yield a batch for each group of the rows of `source`. `seeds` are for a DataLoader's workers."""
        if self.bulk:
            return map(self.take_bulk, groups)
        if len(seeds) >= loader_workers.FEWEST_BATCHES and loader_workers.can_read(self.data):
            return loader_workers.read(self.data, self._collate, groups, seeds)
        return map(self._collate, self._examples(groups))

    def take_bulk(self, rows: Rows) -> Batch:
        index = torch.from_numpy(rows)
        if isinstance(self.source, BulkDataset):
            return self.source.take(index)
        inputs, targets = (t.detach().index_select(0, index.to(t.device)) for t in self.source.tensors)
        return inputs, targets

    def _examples(self, groups: Sequence[Rows]) -> Iterator[list[Any]]:
        if isinstance(self.source, IterableRows):
            yield from self.source.read(groups)
            return
        for rows in groups:
            yield [self.source[row] for row in rows.tolist()]


@dataclass(frozen=True)
class BatchSampler:
    """Draws one client's batches for one round."""

    examples: Examples
    augment: Callable[[Any, torch.Generator], Any] | None
    seed: int
    round: int
    client: str
    smallest_batch: int = 1
    """At the end of an epoch, a smaller batch joins the one before it."""
    chunk_size: int = CHUNK_SIZE
    """The most examples of a full batch that go through the model at once."""

    def seed_for(self, purpose: str) -> int:
        """Derive a seed. The one for "training" drives dropout and whatever else the model draws."""
        return derive_seed(self.seed, purpose, self.round, self.client)

    @property
    def runs_user_code(self) -> bool:
        return bool(self.augment) or not self.examples.bulk

    def draws_rows(self, work: LocalWork) -> bool:
        """Whether each step is one minibatch of `work.batch_size`, drawn with replacement."""
        plain = work.batch_size != "full" and not (work.epochs or work.shuffle) and work.accumulate == 1
        return plain and not isinstance(self.examples.data, DataLoader)

    def steps(self, work: LocalWork) -> Iterator[StepBatches]:
        if work.batch_size == "full":
            rows = np.arange(self.examples.count)
            yield from (self.chunked(rows, step) for step in range(work.epochs or work.steps))
        elif self.draws_rows(work):
            yield from ([(1.0, batch)] for batch in self.minibatches(work.steps, work.batch_size))
        elif work.epochs and work.steps not in (0, self.epoch_steps(work)):
            yield from self._accumulated(self._continued_passes(work), work.accumulate, "")
        elif work.epochs:
            for epoch in range(work.epochs):
                yield from self._accumulated(
                    self._epoch(work.batch_size, epoch), work.accumulate, f"{epoch}:"
                )
        else:
            groups = self._minibatch_rows(work.steps * work.accumulate, work.batch_size, work.shuffle)
            yield from self._accumulated(groups, work.accumulate, "")

    def epoch_steps(self, work: LocalWork) -> int:
        """The steps that `work.epochs` whole passes take."""
        if work.epochs and work.batch_size != "full" and isinstance(self.examples.data, DataLoader):
            return work.epochs * -(-len(self._epoch(work.batch_size, 0)) // work.accumulate)
        return int(work.epoch_steps(self.examples.count))

    def chunked(self, rows: Rows, step: int = 0) -> StepBatches:
        """Read any number of rows as one step, a chunk at a time."""
        parts = chunks(rows, self.chunk_size)
        batches = self.read_all(parts, f"{step}.")
        return ((len(part) / len(rows), batch) for part, batch in zip(parts, batches, strict=True))

    def draw_rows(self, steps: int, size: int) -> Rows:
        """Draw the rows of each step, with replacement."""
        # A hash gives the random numbers, as starting a NumPy generator is slow beside a small model's steps.
        stream = shake_128(self.seed_for("minibatches").to_bytes(8)).digest(8 * steps * size)
        return np.frombuffer(stream, np.dtype("<i8")).reshape(steps, size) % self.examples.count

    def minibatches(self, steps: int, size: int) -> Iterator[Batch]:
        rows = self.examples.source_rows(self.draw_rows(steps, size))
        if self.runs_user_code:
            yield from self._read_source(list(rows), "")
            return
        ahead = max(1, CHUNK_SIZE // size)  # Reading several steps' rows costs little more than one's.
        for start in range(0, steps, ahead):
            inputs, targets = self.examples.take_bulk(rows[start : start + ahead].ravel())
            for x, y in zip(inputs.split(size), targets.split(size), strict=True):
                yield x.detach(), y.detach()  # Autograd forbids a model to write to the views of a split.

    def read(self, rows: Rows, label: str) -> Batch:
        return next(self.read_all([rows], label))

    def read_all(self, groups: Sequence[Rows], label: str) -> Iterator[Batch]:
        """Read and augment a batch for each group. Different labels give different random numbers."""
        return self._read_source([self.examples.source_rows(rows) for rows in groups], label)

    def _read_source(self, groups: Sequence[Rows], label: str) -> Iterator[Batch]:
        examples = self.examples
        if examples.draws_nothing and not self.augment:
            yield from examples.read_source(groups)
            return
        seeds = [self.seed_for(f"reading {label}{number}") for number in range(len(groups))]
        batches = examples.read_source(groups, seeds)
        for number, seed in enumerate(seeds):
            with seeded(seed):
                inputs, targets = next(batches)
                if self.augment:
                    draws = torch.Generator().manual_seed(self.seed_for(f"augment {label}{number}"))
                    changed = self.augment(inputs, draws)
                    inputs = Columns(changed) if isinstance(inputs, Columns) else changed
            yield inputs, targets

    def _accumulated(self, groups: Sequence[Rows], size: int, label: str) -> Iterator[StepBatches]:
        batches = self._read_source(groups, label)
        for start in range(0, len(groups), size):
            sizes = [len(rows) for rows in groups[start : start + size]]
            yield [(own / sum(sizes), next(batches)) for own in sizes]

    def _epoch(self, size: int, epoch: int) -> list[Rows]:
        return self._pass(size, self.seed_for(f"epoch {epoch}"))

    def _pass(self, size: int, seed: int) -> list[Rows]:
        """The rows of `source` for each batch of one pass. A stream keeps its own order."""
        examples = self.examples
        if isinstance(examples.data, DataLoader):
            with seeded(seed):
                groups = datasets.loader_batches(examples.data, examples.count, seed)
            if not groups:
                raise InputError(f"The DataLoader of {examples.call} gives no batch. Set drop_last=False.")
        else:
            rows = np.arange(examples.count)
            if not isinstance(examples.source, IterableRows):
                rows = generator(seed, "order").permutation(rows)
            groups = np.split(examples.source_rows(rows), range(size, len(rows), size))
        if len(groups) > 1 and len(groups[-1]) < self.smallest_batch:
            groups[-2:] = [np.concatenate(groups[-2:])]
        return groups

    def _continued_passes(self, work: LocalWork) -> list[Rows]:
        """The batches of `work.steps` steps, from where a turn in every round would have got to."""
        assert work.batch_size != "full"
        size, wanted = work.batch_size, work.steps * work.accumulate
        first, skipped = divmod((self.round - 1) * wanted, len(self._epoch(size, 0)))

        def batches() -> Iterator[Rows]:
            for epoch in count(first):
                seed = derive_seed(self.seed, f"pass {epoch}", client=self.client)
                groups = self._pass(size, seed)
                # Otherwise data in a fixed order would give the same batches in each of a cycle's turns.
                start = seed % len(groups)
                yield from groups[start:] + groups[:start]

        return list(islice(batches(), skipped, skipped + wanted))

    def _minibatch_rows(self, batches: int, size: int, shuffle: bool) -> list[Rows]:
        if not isinstance(self.examples.data, DataLoader):
            if shuffle:
                whole = max(1, self.examples.count // size)
                passes = (rows[:size] for epoch in count() for rows in self._epoch(size, epoch)[:whole])
                return list(islice(passes, batches))
            return list(self.examples.source_rows(self.draw_rows(batches, size)))
        # Each round starts where the last one ended, or a loader that does not shuffle would repeat itself.
        start = (self.round - 1) * batches % len(self._epoch(size, 0))
        endless = (rows for epoch in count() for rows in self._epoch(size, epoch))
        return list(islice(endless, start, start + batches))


def stacked_minibatches(samplers: Sequence[BatchSampler], steps: int, size: int) -> Iterator[Batch]:
    """Yield several clients' minibatches for each step, with a first axis for the client."""
    first = samplers[0].examples
    if any(sampler.runs_user_code or sampler.examples.source is not first.source for sampler in samplers):
        for batches in zip(*(sampler.minibatches(steps, size) for sampler in samplers), strict=True):
            inputs, targets = map(torch.stack, zip(*batches, strict=True))
            yield inputs, targets
        return
    # Subsets of one data set are read in one call, for several steps at a time.
    rows = np.hstack([sampler.examples.source_rows(sampler.draw_rows(steps, size)) for sampler in samplers])
    ahead = max(1, STACKED_ROWS // rows.shape[1])
    for start in range(0, steps, ahead):
        parts = first.take_bulk(rows[start : start + ahead].ravel())
        inputs, targets = (part.unflatten(0, (-1, len(samplers), size)) for part in parts)
        for x, y in zip(inputs, targets, strict=True):
            yield x.detach(), y.detach()


def chunks(rows: Rows, most: int = CHUNK_SIZE) -> list[Rows]:
    """Split rows into near-equal parts, since a last part of one row would break BatchNorm."""
    return np.array_split(rows, -(-len(rows) // most))


def move(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Move the tensors of an input or a target to `device`, and cast the float ones to `dtype`."""
    if isinstance(value, Tensor):
        if value.dtype == torch.float64 and device.type == "mps":
            value = value.float()
        # Any other copy to CUDA waits for all that the GPU has yet to do.
        if device.type == "cuda" and value.is_cpu and value.layout == torch.strided:
            value = (value if all(value.stride()) else value.contiguous()).pin_memory()
        waits = device.type in ("cpu", "mps")
        return value.to(device, dtype if value.is_floating_point() else None, non_blocking=not waits)
    if isinstance(value, Mapping):  # The pytree would take longer than a small model's step.
        moved = {key: move(item, device, dtype) for key, item in value.items()}
        return Columns(moved) if isinstance(value, Columns) else moved
    if hasattr(value, "to"):  # A packed sequence, or a batch of graphs.
        return value.to(device)
    return map_leaves(lambda leaf: move(leaf, device, dtype) if _moves(leaf) else leaf, value, is_leaf=_moves)


def _moves(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "to")
