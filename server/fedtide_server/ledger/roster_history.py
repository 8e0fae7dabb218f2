"""Who was on a run's roster in each round, and with which target weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtide_server.ledger.reader import Ledger
from fedtide_server.target import Target, target_weights, with_added
from fedtide_strategies.round import Floats, Indices, Mask, changed


class Interval(NamedTuple):
    """Rounds, from `first` on, in which neither the roster nor the objective changes."""

    first: int
    members: Mask
    target: Floats


class RosterHistory:
    """The one replay of the ledger's `changes`."""

    def __init__(self, first: Sequence[str], target: Target, ledger: Ledger) -> None:
        """`first` are the ids of the experiment file, whose `target` this is."""
        self.ids = list(first)
        self.position = {id: position for position, id in enumerate(self.ids)}
        self.changes: dict[int, Mapping[str, Any]] = {}
        """As the ledger has them, by round."""
        self.removed: dict[str, int] = {}
        """Each client that is off the roster at the end, and the round before which it was removed."""
        self.revoked: dict[str, int] = {}
        self._first, self._target = len(first), target
        with ledger.blamed():
            for record in ledger.records("changes"):
                self._apply(record.round, record.changes or {})

    def _apply(self, round: int, changes: Mapping[str, Any]) -> None:
        """In the order in which the server did."""
        self.changes[round] = changes
        for id in changes.get("added", ()):
            self.removed.pop(id, None)
            if id not in self.position:
                self.position[id] = len(self.ids)
                self.ids.append(id)
                self._target = with_added(self._target, changes.get("weights", {}).get(id))
        for kind, rounds in ("removed", self.removed), ("revoked", self.revoked):
            rounds.update((self.ids[client], round) for client in self.clients(round, kind))

    def clients(self, round: int, kind: str) -> list[int]:
        """Those that were `added`, `removed` or `revoked` just before a round."""
        # The server skips an id that it never had.
        return [self.position[id] for id in self.changes.get(round, {}).get(kind, ()) if id in self.position]

    @property
    def size(self) -> int:
        """The number of members at the end."""
        return len(self.ids) - len(self.removed)

    @property
    def changed(self) -> bool:
        return any("added" in changes or "removed" in changes for changes in self.changes.values())

    def intervals(
        self, examples: Indices, recounts: Mapping[int, Mapping[int, int]], attackers: int = 0
    ) -> Iterator[Interval]:
        """`examples` are the counts as first reported, and `recounts` the later ones by round and client."""
        members, examples = np.arange(len(self.ids)) < self._first, examples.copy()
        for round in sorted({1, *self.changes, *(recounts if self._target == "examples" else ())}):
            members = changed(members, self.clients(round, "added"), True)
            members[self.clients(round, "removed")] = False
            for client, count in recounts.get(round, {}).items():
                examples[client] = count
            yield Interval(round, members, target_weights(self._target, examples, ~members, attackers))

    def mask(self, ids: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.ids), bool)
        mask[[self.position[id] for id in ids if id in self.position]] = True
        return mask
