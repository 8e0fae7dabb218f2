"""The clients of a run: who is connected, and what each weighs in the objective."""

import logging
from collections.abc import Sequence

import numpy as np

from fedtide_server.roster.availability import Schedule
from fedtide_server.target import Target, target_weights, with_added
from fedtide_strategies.round import Floats, Mask, changed

log = logging.getLogger("fedtide")


class Roster:
    """Clients are their positions in `ids`. Flower's node ids change with every connection."""

    def __init__(
        self,
        ids: Sequence[str],
        target: Target,
        schedule: Schedule | None = None,
        *,
        fixed_examples: bool = True,
        attackers: int = 0,
    ) -> None:
        """Without `fixed_examples`, a client may report another number of examples with every update."""
        self.attackers = attackers
        """How many of the clients may lie."""
        self.ids: list[str] = []
        self.position: dict[str, int] = {}
        self.nodes: list[int] = []
        """Each client's Flower node, or 0 while it is not connected."""
        self.connected: Mask = np.zeros(0, bool)
        self.backed_off: Mask = np.zeros(0, bool)
        """Who is connected, but not worth asking for now."""
        self.excluded: Mask = np.zeros(0, bool)
        """Who was removed, or has no data.

        They keep their positions, but have no weight and are not awaited.
        """
        self.empty: set[int] = set()
        """Those of the excluded that have no data."""
        self.examples: Floats = np.zeros(0)
        """0 until a client has reported its number."""
        self.left_at: Floats = np.zeros(0)
        """When each client last disconnected, on the Grid's clock."""
        self._schedule = schedule
        self._target = target
        self._fixed_examples = fixed_examples
        self.add(ids)

    def add(self, ids: Sequence[str], weight: float | None = None) -> None:
        """`weight` is for a target that is a list. By default it is the mean of the others."""
        if self.ids:
            self._target = with_added(self._target, weight, len(ids))
        self.position |= {id: position for position, id in enumerate(ids, len(self.ids))}
        self.ids += ids
        self.nodes += [0] * len(ids)
        self.connected, self.backed_off, self.excluded = (
            np.pad(mask, (0, len(ids))) for mask in (self.connected, self.backed_off, self.excluded)
        )
        self.examples = np.pad(self.examples, (0, len(ids)))
        self.left_at = np.pad(self.left_at, (0, len(ids)), constant_values=-np.inf)
        self._weights: Floats | None = None

    @property
    def target(self) -> Floats:
        if self._weights is None:
            self._weights = target_weights(self._target, self.examples, self.excluded, self.attackers)
        return self._weights

    @property
    def absent(self) -> Mask:
        return ~(self.connected | self.excluded)

    def intended_target(self) -> Floats:
        """The target that the user meant, in which a client with no data has its share too."""
        if self._target == "examples":
            return self.target
        return target_weights(
            self._target, self.examples, changed(self.excluded, np.array([*self.empty], int), False)
        )

    def scheduled(self, round: int) -> Mask:
        """Who the experiment says is online. Clients that were added later always are."""
        online = self._schedule.online(round) if self._schedule else np.ones(0, bool)
        added = len(self.ids) - len(online)
        return np.pad(online, (0, added), constant_values=True) if added else online

    def names(self, clients: Mask) -> list[str]:
        return [self.ids[client] for client in np.flatnonzero(clients).tolist()]

    def reachable(self, round: int) -> Mask:
        # If everybody is backed off, rounds must not race by, so all are asked.
        present = self.connected & ~self.backed_off
        present = present if present.any() else self.connected.copy()
        return present & self.scheduled(round)

    def loses(self, round: int, client: int) -> bool:
        return self._schedule is not None and self._schedule.loses(round, self.ids[client])

    def admit_examples(self, client: int, count: int) -> bool:
        """Take the number of examples with which a client joins. If it has none, it is left out."""
        if not count:
            log.warning("Client %s has no training examples, and is left out.", self.ids[client])
            self.exclude(client, empty=True)
            return False
        if (known := self.examples[client]) not in (0, count):
            log.info("Client %s has %d examples, and had %d.", self.ids[client], count, known)
        self._set_examples(client, count)
        return True

    def note_examples(self, client: int, count: float) -> bool:
        """Take the number of examples in an update. False if it has changed, and may not."""
        if self._fixed_examples and self.examples[client] not in (0, count):
            return False
        self._set_examples(client, count)
        return True

    def _set_examples(self, client: int, count: float) -> None:
        if count != self.examples[client]:
            self.examples[client] = count
            if self._target == "examples":
                self._weights = None

    def join(self, client: int, node: int) -> None:
        self.nodes[client], self.connected[client], self.backed_off[client] = node, True, False

    def leave(self, client: int, now: float = -np.inf) -> None:
        self.nodes[client], self.connected[client], self.left_at[client] = 0, False, now

    def exclude(self, client: int, *, empty: bool = False) -> None:
        self.leave(client)
        self.excluded[client], self._weights = True, None
        self.empty = self.empty | {client} if empty else self.empty - {client}

    def include(self, client: int, now: float) -> None:
        self.excluded[client], self.left_at[client], self._weights = False, now, None
        self.empty.discard(client)

    def restore(self, examples: Floats, were_connected: Mask, now: float) -> None:
        """Take up from a checkpoint, whose clients count as having just left."""
        self.examples, self._weights = examples.copy(), None
        self.left_at[were_connected] = now
