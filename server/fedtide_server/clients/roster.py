"""The clients of a run: who is connected, and what each weighs in the objective."""

from collections.abc import Sequence

import numpy as np

from fedtide_server.clients.availability import Schedule
from fedtide_server.clients.target import Target, target_weights
from fedtide_strategies.round import Floats, Mask


class Roster:
    """Clients are their positions in `ids`. Flower's node ids change with every connection."""

    def __init__(
        self,
        ids: Sequence[str],
        target: Target,
        schedule: Schedule | None = None,
        *,
        fixed_examples: bool = True,
    ) -> None:
        """Without `fixed_examples`, a client may report another number of examples with every update."""
        self.ids: list[str] = []
        self.position: dict[str, int] = {}
        self.nodes: list[int] = []
        """Each client's Flower node, or 0 while it is not connected."""
        self.connected: Mask = np.zeros(0, bool)
        self.backed_off: Mask = np.zeros(0, bool)
        """Who is connected, but not worth asking for now."""
        self.examples: Floats = np.zeros(0)
        """0 until a client has reported its number."""
        self.left_at: Floats = np.zeros(0)
        """When each client last disconnected, on the Grid's clock."""
        self._schedule = schedule
        self._target = target
        self._fixed_examples = fixed_examples
        self.add(ids)

    def add(self, ids: Sequence[str]) -> None:
        self.position |= {id: position for position, id in enumerate(ids, len(self.ids))}
        self.ids += ids
        self.nodes += [0] * len(ids)
        self.connected, self.backed_off = (
            np.pad(mask, (0, len(ids))) for mask in (self.connected, self.backed_off)
        )
        self.examples = np.pad(self.examples, (0, len(ids)))
        self.left_at = np.pad(self.left_at, (0, len(ids)), constant_values=-np.inf)
        self._weights: Floats | None = None

    @property
    def target(self) -> Floats:
        if self._weights is None:
            self._weights = target_weights(self._target, self.examples)
        return self._weights

    def names(self, clients: Mask) -> list[str]:
        return [self.ids[client] for client in np.flatnonzero(clients).tolist()]

    def reachable(self, round: int) -> Mask:
        # If everybody is backed off, rounds must not race by, so all are asked.
        present = self.connected & ~self.backed_off
        present = present if present.any() else self.connected.copy()
        return present & self._schedule.online(round) if self._schedule else present

    def loses(self, round: int, client: int) -> bool:
        return self._schedule is not None and self._schedule.loses(round, self.ids[client])

    def note_examples(self, client: int, count: float) -> bool:
        """Take a client's number of examples. False if it may not change, and has."""
        if count != (known := self.examples[client]):
            if known and self._fixed_examples:
                return False
            self.examples[client] = count
            if self._target == "examples":
                self._weights = None
        return True

    def join(self, client: int, node: int) -> None:
        self.nodes[client], self.connected[client], self.backed_off[client] = node, True, False

    def leave(self, client: int, now: float = -np.inf) -> None:
        self.nodes[client], self.connected[client], self.left_at[client] = 0, False, now

    def restore(self, examples: Floats, were_connected: Mask, now: float) -> None:
        """Take up from a checkpoint, whose clients count as having just left."""
        self.examples, self._weights = examples.copy(), None
        self.left_at[were_connected] = now
