"""Applies changes of the roster between rounds: additions, removals and revoked certificates."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtide_proto.errors import InputError, listing
from fedtide_server.clients.roster import Roster
from fedtide_server.storage.control import read_roster_changes
from fedtide_server.storage.file_names import ROSTER_CHANGES
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy

log = logging.getLogger("fedtide")


class Membership:
    """A checkpoint holds `state`, which counts the changes so far, so each applies exactly once."""

    def __init__(self, run: Path, roster: Roster, grid: EventGrid, state: Mapping[str, Any]) -> None:
        """Brings the roster of the experiment file up to `state`."""
        self.state = {"applied": 0, "added": {}, "removed": [], "certificates": {}, **state}
        self.changes: dict[str, Any] = {}
        """Those that the ledger does not have yet."""
        self._run = run
        self._roster = roster
        self._grid = grid
        self._bytes_read = 0
        for id, weight in self.state["added"].items():
            roster.add([id], weight)
        for id in self.state["removed"]:
            roster.exclude(roster.position[id])
        grid.certificates = self.state["certificates"] | grid.certificates

    def fit(self, strategy: RecipeStrategy, per_round: int | None) -> None:
        """Size the strategy's algorithm to the roster. With no `per_round`, the cohort is everybody."""
        self._per_round = per_round
        size, excluded = len(self._roster.ids), len(self.state["removed"])
        cohort = min(per_round or size, size - excluded)
        strategy.algorithm = replace(strategy.algorithm, clients=size, excluded=excluded, per_round=cohort)

    def poll(self, strategy: RecipeStrategy) -> bool:
        """Apply whatever has changed since the last call, and tell whether anything has."""
        if (certificates := self._grid.certificates) != self.state["certificates"]:
            self.state = self.state | {"certificates": certificates}
        self._apply(
            strategy, "revoked", [id for id in self._grid.revoked_clients() if id in self._roster.position]
        )
        path = self._run / ROSTER_CHANGES
        if (size := path.stat().st_size if path.exists() else 0) == self._bytes_read:
            return False
        self._bytes_read, changes = size, read_roster_changes(self._run)
        for change in changes[self.state["applied"] :]:
            self._apply(strategy, "added", change.get("add", ()), change.get("weight"))
            self._apply(strategy, "removed", change.get("remove", ()))
            self.fit(strategy, self._per_round)
        self.state = self.state | {"applied": max(len(changes), self.state["applied"])}
        return True

    def _apply(
        self, strategy: RecipeStrategy, kind: str, ids: Sequence[str], weight: float | None = None
    ) -> None:
        if not ids:
            return
        try:
            if kind == "added":
                self._add(strategy, ids, weight)
            else:
                self._forget(
                    strategy, [id for id in ids if id in self._roster.position], remove=kind == "removed"
                )
        except InputError as refusal:
            log.warning(
                "Client %s cannot be %s. %s", listing(ids), kind.replace("revoked", "forgotten"), refusal
            )
        else:
            log.info(
                "Client %s was %s.",
                listing(ids),
                kind.replace("revoked", "forgotten, as its certificate is revoked"),
            )
            self.changes[kind] = [*self.changes.get(kind, ()), *ids]
            if kind == "added" and "removed" in self.changes:  # Readers apply additions before removals.
                self.changes["removed"] = [id for id in self.changes["removed"] if id not in ids]
            if weight is not None:
                self.changes["weights"] = self.changes.get("weights", {}) | dict.fromkeys(ids, weight)

    def _add(self, strategy: RecipeStrategy, ids: Sequence[str], weight: float | None) -> None:
        roster, state = self._roster, self.state
        if new := [id for id in ids if id not in roster.position]:
            strategy.state = strategy.algorithm.grow(strategy.state, len(new))
            roster.add(new, weight)
        for id in ids:
            # As if it had just left, so that an unpaced run waits for it.
            roster.include(roster.position[id], self._grid.clock())
        removed = [id for id in state["removed"] if id not in ids]
        self.state = state | {"added": state["added"] | dict.fromkeys(new, weight), "removed": removed}
        self.fit(strategy, self._per_round)

    def _forget(self, strategy: RecipeStrategy, ids: Sequence[str], *, remove: bool) -> None:
        roster, state = self._roster, strategy.state
        for id in ids:
            state = strategy.algorithm.forget(state, roster.position[id])
        strategy.state = replace(state, as_declared=False)
        for client in (roster.position[id] for id in ids):
            strategy.pending.pop(client, None)
            roster.leave(client)
            if remove:
                roster.exclude(client)
        if remove:
            self.state = self.state | {"removed": sorted({*self.state["removed"], *ids})}
