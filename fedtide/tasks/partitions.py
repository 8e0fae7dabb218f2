"""Ways to spread a labelled data set over a roster."""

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

STRAY = 0.05
"""Under `majority-label`, the chance that an example goes to any client, whatever its label."""


@dataclass(frozen=True)
class Shares:
    """Which rows of a data set each client holds."""

    labels: Integers
    clients: Sequence[str]
    seed: int
    partition: Partition
    alpha: float
    examples_per_client: int | None = None

    def rows(self, client: str) -> Integers:
        if client not in self._places:
            raise InputError(f"Client {client!r} is not on the roster, which has {listing(self.clients)}.")
        place = self._places[client]
        if self.examples_per_client is not None:
            return self._draw(place, self.examples_per_client)
        order, starts = self._division
        return order[starts[place] : starts[place + 1]]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {client: place for place, client in enumerate(self.clients)}

    @cached_property
    def _classes(self) -> list[Integers]:
        return [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]

    @cached_property
    def _majorities(self) -> tuple[Integers, Integers]:
        """(client, class) pairs: blocks of clients share a class, or blocks of classes a client."""
        clients, classes = len(self.clients), len(self._classes)
        pairs = np.arange(max(clients, classes))
        return pairs * clients // len(pairs), pairs * classes // len(pairs)

    @cached_property
    def _division(self) -> tuple[Integers, Integers]:
        """All rows sorted by their owner, and where each owner's begin."""
        clients, examples = len(self.clients), len(self.labels)
        if clients > examples:
            raise InputError(
                f"{examples:,} training examples cannot be divided among {clients:,} clients. Use fewer "
                "clients, or set task.examples_per_client so that each draws its own with replacement."
            )
        draws = generator(self.seed, "partition")
        owners = self._owners(draws)
        # A client left with nothing takes an example from one that has several.
        empty = np.setdiff1d(np.arange(clients), owners)
        spare = np.delete(np.arange(examples), np.unique(owners, return_index=True)[1])
        owners[draws.choice(spare, len(empty), replace=False)] = empty
        order = np.argsort(owners, kind="stable")
        return order, np.searchsorted(owners[order], np.arange(clients + 1))

    def _owners(self, draws: np.random.Generator) -> Integers:
        clients, examples = len(self.clients), len(self.labels)
        if self.partition == "iid":
            return draws.permutation(examples) % clients
        owners = draws.integers(clients, size=examples)
        for label, rows in enumerate(self._classes):
            if self.partition == "dirichlet":
                owners[rows] = draws.choice(clients, len(rows), p=draws.dirichlet([self.alpha] * clients))
            else:
                holders, held = self._majorities
                staying = draws.permutation(rows[draws.random(len(rows)) >= STRAY])
                owners[staying] = np.resize(holders[held == label], len(staying))
        return owners

    def _draw(self, place: int, count: int) -> Integers:
        """Rows drawn with replacement from the mix of labels that the partition gives this client."""
        draws = generator(self.seed, "partition", client=self.clients[place])
        sizes = np.array([len(rows) for rows in self._classes])
        mix = sizes / sizes.sum()
        if self.partition == "dirichlet":
            mix = draws.dirichlet([self.alpha] * len(sizes))
        elif self.partition == "majority-label":
            holders, held = self._majorities
            own = held[slice(*np.searchsorted(holders, [place, place + 1]))]
            mix *= STRAY
            mix[own] += (1 - STRAY) / len(own)
        labels = draws.choice(len(sizes), count, p=mix)
        picks = zip(labels, draws.integers(sizes[labels]), strict=True)
        return np.array([self._classes[label][pick] for label, pick in picks])
