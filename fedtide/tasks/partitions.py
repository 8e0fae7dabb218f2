"""Divides a labelled data set among the clients of a roster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.errors import InputError, listing
from fedtide_proto.randomness import generator

Partition = Literal["majority-label", "iid", "dirichlet"]
Integers = NDArray[np.int64]

RANDOM_OWNER_CHANCE = 0.05
"""Under `majority-label`, the chance that an example goes to any client, whatever its label."""


@dataclass(frozen=True)
class Partitioner:
    """Decides which rows of a data set each client holds."""

    labels: Integers
    clients: Sequence[str]
    seed: int
    partition: Partition
    alpha: float
    examples_per_client: int | None = None

    def rows(self, client: str) -> Integers:
        if client not in self._indices:
            raise InputError(f"Client {client!r} is not on the roster, which has {listing(self.clients)}.")
        index = self._indices[client]
        if self.examples_per_client is not None:
            return self._draw_rows(index, self.examples_per_client)
        rows, starts = self._rows_by_owner
        return rows[starts[index] : starts[index + 1]]

    def divided(self, client: str, rows: Integers, share: float) -> tuple[Integers, Integers]:
        """A client's training rows, and the `share` that it holds out. A row drawn twice is on one side."""
        unique = generator(self.seed, "holdout", client=client).permutation(np.unique(rows))
        held = np.isin(rows, unique[: min(round(share * len(unique)), len(unique) - 1)])
        return rows[~held], rows[held]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {client: index for index, client in enumerate(self.clients)}

    @cached_property
    def _classes(self) -> list[Integers]:
        return [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]

    @cached_property
    def _majorities(self) -> tuple[Integers, Integers]:
        """Pair clients with classes: blocks of clients share a class, or blocks of classes a client."""
        clients, classes = len(self.clients), len(self._classes)
        pairs = np.arange(max(clients, classes))
        return pairs * clients // len(pairs), pairs * classes // len(pairs)

    @cached_property
    def _rows_by_owner(self) -> tuple[Integers, Integers]:
        """Return all rows sorted by their owner, and where each owner's rows begin."""
        clients, examples = len(self.clients), len(self.labels)
        if clients > examples:
            raise InputError(
                f"{examples:,} training examples cannot be divided among {clients:,} clients. Use fewer "
                "clients, or set task.examples_per_client so that each draws its own with replacement."
            )
        rng = generator(self.seed, "partition")
        owners = self._owners(rng)
        # A client left with nothing takes an example from one that has several.
        empty = np.setdiff1d(np.arange(clients), owners)
        spare = np.delete(np.arange(examples), np.unique(owners, return_index=True)[1])
        owners[rng.choice(spare, len(empty), replace=False)] = empty
        rows = np.argsort(owners, kind="stable")
        return rows, np.searchsorted(owners[rows], np.arange(clients + 1))

    def _owners(self, rng: np.random.Generator) -> Integers:
        clients, examples = len(self.clients), len(self.labels)
        if self.partition == "iid":
            return rng.permutation(examples) % clients
        owners = rng.integers(clients, size=examples)
        for label, rows in enumerate(self._classes):
            if self.partition == "dirichlet":
                owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet([self.alpha] * clients))
            else:
                holders, held = self._majorities
                assigned = rng.permutation(rows[rng.random(len(rows)) >= RANDOM_OWNER_CHANCE])
                owners[assigned] = np.resize(holders[held == label], len(assigned))
        return owners

    def _draw_rows(self, index: int, count: int) -> Integers:
        """Draw rows with replacement from the mix of labels that the partition gives this client."""
        rng = generator(self.seed, "partition", client=self.clients[index])
        sizes = np.array([len(rows) for rows in self._classes])
        mix = sizes / sizes.sum()
        if self.partition == "dirichlet":
            mix = rng.dirichlet([self.alpha] * len(sizes))
        elif self.partition == "majority-label":
            holders, held = self._majorities
            own = held[slice(*np.searchsorted(holders, [index, index + 1]))]
            mix *= RANDOM_OWNER_CHANCE
            mix[own] += (1 - RANDOM_OWNER_CHANCE) / len(own)
        labels = rng.choice(len(sizes), count, p=mix)
        picks = zip(labels, rng.integers(sizes[labels]), strict=True)
        return np.array([self._classes[label][pick] for label, pick in picks])
