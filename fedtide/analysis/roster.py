"""Who was on a run's roster in each round, and with which target weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtide.experiment.schema import Clients
from fedtide_server.clients.target import target_weights
from fedtide_strategies.round import Floats, Indices, Mask


class Interval(NamedTuple):
    """Rounds, from `first` on, in which neither the roster nor the objective changes."""

    first: int
    members: Mask
    target: Floats


class RosterHistory:
    def __init__(self, clients: Clients, requested: Sequence[Mapping[str, Any]] = ()) -> None:
        """`requested` are the lines of `roster.jsonl`, of which a stopped run has not applied the last."""
        self.ids = list(clients.ids)
        self.position = {id: position for position, id in enumerate(self.ids)}
        self.changes: dict[int, Mapping[str, Any]] = {}
        """The ledger's `changes`, by round."""
        self.removed: dict[str, int] = {}
        """Each client that is off the roster at the end, and the round before which it was removed."""
        self.revoked: dict[str, int] = {}
        self.to_remove: set[str] = set()
        """Who is off the roster once the run has applied all requests."""
        for request in requested:
            self.to_remove.difference_update(request.get("add", ()))
            self.to_remove.update(request.get("remove", ()))
        self._clients = clients
        self._target = clients.target if isinstance(clients.target, str) else list(clients.target)

    def add(self, round: int, changes: Mapping[str, Any]) -> None:
        """Take one line's changes, in the order in which the server applied them."""
        if changes:
            self.changes[round] = changes
        for id in changes.get("added", ()):
            self.removed.pop(id, None)
            if id not in self.position:
                self.position[id] = len(self.ids)
                self.ids.append(id)
                if isinstance(self._target, list):
                    weight = changes.get("weights", {}).get(id)
                    self._target.append(float(np.mean(self._target) if weight is None else weight))
        for kind, rounds in ("removed", self.removed), ("revoked", self.revoked):
            # The server skips an id that it never had.
            rounds.update((id, round) for id in changes.get(kind, ()) if id in self.position)

    @property
    def size(self) -> int:
        """The number of members at the end."""
        return len(self.ids) - len(self.removed)

    @property
    def cohort(self) -> int:
        """The number of clients asked in a round, at the end of the run."""
        return max(1, min(self._clients.per_round or self.size, self.size))

    @property
    def changed(self) -> bool:
        return any("added" in changes or "removed" in changes for changes in self.changes.values())

    def intervals(self, examples: Indices, recounts: Mapping[int, Mapping[int, int]]) -> Iterator[Interval]:
        """`examples` are the counts as first reported, and `recounts` the later ones by round and client."""
        members, examples = np.arange(len(self.ids)) < len(self._clients.ids), examples.copy()
        for round in sorted({1, *self.changes, *(recounts if self._target == "examples" else ())}):
            changes = self.changes.get(round, {})
            members = (members | self.mask(changes.get("added", ()))) & ~self.mask(changes.get("removed", ()))
            for client, count in recounts.get(round, {}).items():
                examples[client] = count
            yield Interval(round, members, target_weights(self._target, examples, ~members))

    def mask(self, ids: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.ids), bool)
        mask[[self.position[id] for id in ids if id in self.position]] = True
        return mask
