"""Reads batches in a DataLoader's worker processes, with the same results as without them."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fedtide_client.data.datasets import Batch, Collate, Rows
from fedtide_client.seeding import seed_all

FEWEST_BATCHES = 3
"""Trials read up to two batches at a time, which is not worth starting a process."""
_KEPT_LOADERS = 8
"""A simulation cannot keep the persistent workers of all its clients."""
_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "timeout", "worker_init_fn"),
    "multiprocessing_context",
)


def can_read(data: Any) -> bool:
    """Each worker would give the whole of a stream, or a part whose order depends on their number."""
    return (
        isinstance(data, DataLoader)
        and data.num_workers > 0
        and not isinstance(data.dataset, IterableDataset)
    )


def read(loader: Any, collate: Collate, groups: Sequence[Rows], seeds: Sequence[int]) -> Iterator[Batch]:
    """Yield a batch for each group of rows, read under the global generators with its own seed."""
    own = (_kept(os.getpid()) if loader.persistent_workers else _like)(loader, collate)
    own.batch_sampler[:] = map(_SeededRows, groups, seeds)
    yield from own


def _like(loader: DataLoader[Any], collate: Collate) -> Any:
    options = {name: getattr(loader, name) for name in _OPTIONS}
    return DataLoader(
        loader.dataset, batch_sampler=[], collate_fn=collate, generator=torch.Generator(), **options
    )


@cache
def _kept(process: int) -> Callable[[DataLoader[Any], Collate], Any]:
    """By process, since a fork must neither use nor end its parent's workers."""
    return lru_cache(_KEPT_LOADERS)(_like)


@dataclass
class _SeededRows:
    """A worker unpickles this just before it reads the rows. That seeds it, and gives it a plain list."""

    rows: Rows
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.rows.tolist(), self.seed)


def _arrive(rows: list[int], seed: int) -> list[int]:
    seed_all(seed)
    return rows
