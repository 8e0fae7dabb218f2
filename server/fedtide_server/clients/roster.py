"""The clients of a run: who is connected, and what each weighs in the objective."""

import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedtide_server.clients.availability import Schedule
from fedtide_server.clients.health import ClientHealth
from fedtide_server.clients.target import Target, target_weights
from fedtide_strategies.round import Floats, Indices, Mask


class Roster:
    """Clients are their positions in `ids`. Flower's node ids change with every connection."""

    def __init__(
        self, ids: Sequence[str], target: Target, schedule: Schedule, standing: ClientHealth | None = None
    ) -> None:
        self.ids = ids
        self.schedule = schedule
        self.standing = standing or ClientHealth(ids, deadline=np.inf, patience=np.inf)
        self.nodes = [0] * len(ids)
        self.connected: Mask = np.zeros(len(ids), bool)
        self.examples: Indices = np.zeros(len(ids), np.int64)
        self.left_at: Floats = np.full(len(ids), -np.inf)
        """When each client last disconnected, on the monotonic clock."""
        self._target = target
        self._weights: Floats | None = None

    @cached_property
    def position(self) -> dict[str, int]:
        return {id: position for position, id in enumerate(self.ids)}

    @property
    def target(self) -> Floats:
        if self._weights is None:
            self._weights = target_weights(self._target, self.examples)
        return self._weights

    def names(self, clients: Mask) -> list[str]:
        return [self.ids[client] for client in np.flatnonzero(clients).tolist()]

    def reachable(self, round: int) -> Mask:
        return self.standing.fit(self.connected) & self.schedule.online(round)

    def all_connected(self) -> bool:
        return bool(self.connected.all())

    def note_examples(self, client: int, count: int) -> None:
        """Only a client's first count is kept."""
        if not self.examples[client]:
            self.examples[client] = count
            if self._target == "examples":
                self._weights = None

    def join(self, client: int, node: int) -> None:
        self.nodes[client], self.connected[client] = node, True
        self.standing.forget(client)

    def leave(self, client: int) -> None:
        self.nodes[client], self.connected[client], self.left_at[client] = 0, False, time.monotonic()

    def restore(self, examples: Indices, were_connected: Mask) -> None:
        """Take up from a checkpoint, whose clients count as having just left."""
        self.examples, self._weights = examples.copy(), None
        self.left_at[were_connected] = time.monotonic()
