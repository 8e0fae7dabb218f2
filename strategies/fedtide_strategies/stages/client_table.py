"""The memory of `auto` for a small model: a row for each client, however many there are.

A row is a mean of the client's updates, and the mean of the models at which they were computed. Until a
reachable client has been drawn, its row is a mean of the first updates of those that were drawn in its place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedtide_strategies.round import Floats, Indices, Mask, StageState
from fedtide_strategies.stages.response import Work
from fedtide_strategies.stages.stored_updates import SHARED, StoredUpdates

Rows = NDArray[np.floating[Any]]


@dataclass
class ClientTable:
    """A round's working copy of the state. Methods replace its arrays, and never write into the state's."""

    updates: Rows
    models: Rows
    lr: Floats
    steps: Floats
    """With `lr`, the mean work behind each row. Both are 0 if the row is empty."""
    own: Mask
    """Whether the row holds the client's own updates."""

    @classmethod
    def of(cls, stored: StoredUpdates, model: Rows, lr: float, steps: float) -> Self:
        """With the stand-ins of `stored`, whose updates were made by these `steps` of size `lr`."""
        clients = stored.shares.shape[1]
        updates, models = np.zeros((2, clients, len(model)), model.dtype)
        for k, shares in enumerate(stored.shares):
            update = stored.gains[k] * stored.vector(k).numpy()
            taken = (np.einsum("d,d", update, model) - stored.anchors[k]) / (
                np.square(update).sum() or np.inf
            )
            updates += np.outer(shares, update)
            models += np.outer(shares, model - taken * update)
        filled = np.asarray(stored.shares.any(0), np.float64)
        return cls(updates, models, filled * lr, filled * steps, np.zeros(clients, bool))

    def to_stored(self, groups: list[Indices], target: Floats, lr: float) -> StoredUpdates:
        """With one stored update for each of the `groups` of clients."""
        stored = StoredUpdates.empty(len(self.own))
        stored.shares = np.zeros((len(groups), len(self.own)), np.float32)
        for k, group in enumerate(groups):
            parts = (target[group] + 1e-300) / (target[group] + 1e-300).sum()
            updates = self.updates[group] * (lr / self.lr[group, None])
            mean = torch.from_numpy(np.einsum("n,nd->d", parts, updates).astype(self.updates.dtype))
            anchor = np.einsum("n,nd,nd->", parts, updates, self.models[group])
            stored.append([mean], np.array([anchor]), np.array([SHARED]), [group], [parts])
            stored.shares[k, group] = 1
        return stored

    def work(self, clients: Indices | Mask) -> Work:
        return Work(self.lr[clients], self.steps[clients])

    def add(self, clients: Indices, parts: Floats, updates: Rows, models: Rows, work: Work) -> None:
        """Give these updates these parts of the clients' rows."""
        lr = self.lr[clients] + parts * (work.lr - self.lr[clients])
        steps = self.steps[clients] + parts * (work.steps - self.steps[clients])
        # A model counts by the length of the update that was computed at it.
        before, added = (1 - parts) * self.lr[clients] * self.steps[clients], parts * work.lr * work.steps
        for rows, new, shares in (
            (self.updates, updates, parts),
            (self.models, models, added / (before + added)),
        ):
            old = rows[clients]
            rows[clients] = old + shares.astype(rows.dtype)[:, None] * (new - old)
        self.lr[clients], self.steps[clients] = lr, steps

    def copy(self) -> Self:
        return type(self)(**{name: array.copy() for name, array in vars(self).items()})


def grown(table: StageState, added: int) -> StageState:
    return {name: np.pad(array, [(0, added), *[(0, 0)] * (array.ndim - 1)]) for name, array in table.items()}


def emptied(table: Mapping[str, Any], clients: Mask) -> StageState:
    table = {name: array.copy() for name, array in table.items()}
    for array in table.values():
        array[clients] = 0
    return table
