"""Applies changes of the roster between rounds: additions, removals and revoked certificates."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtide_proto.errors import InputError, listing
from fedtide_server.clients.roster import Roster
from fedtide_server.storage.atomic import writing
from fedtide_server.storage.control import read_roster_changes, restore_changes
from fedtide_server.storage.file_names import METADATA, ROSTER_CHANGES
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy

log = logging.getLogger("fedtide")


class Membership:
    """A checkpoint holds `state`, which lists the changes so far, so each applies exactly once."""

    def __init__(self, run: Path, roster: Roster, grid: EventGrid, state: Mapping[str, Any]) -> None:
        """Brings the roster of the experiment file up to `state`."""
        self.state = {"applied": [], "added": {}, "removed": [], "certificates": {}, **state}
        if isinstance(self.state["applied"], int):
            self.state["applied"] = _counted_changes(run, self.state)
        self.changes: dict[str, Any] = {}
        """Those that the ledger does not have yet."""
        self._run = run
        self._roster = roster
        self._grid = grid
        self._file_read: tuple[int, int] | None = None
        self._read_changes()
        for id, weight in self.state["added"].items():
            roster.add([id], weight)
        for id in self.state["removed"]:
            roster.exclude(roster.position[id])
        grid.certificates = self.state["certificates"] | grid.certificates

    def fit(self, strategy: RecipeStrategy, per_round: int | None, min_cohort: int) -> None:
        """Size the strategy's algorithm to the roster. With no `per_round`, the cohort is everybody.

        `min_cohort` is the size of the smallest secure sum, if there are any.
        """
        self._per_round, self._min_cohort = per_round, min_cohort
        self._resize(strategy)

    def _resize(self, strategy: RecipeStrategy) -> None:
        size, excluded = len(self._roster.ids), len(self.state["removed"])
        cohort = min(self._per_round or size, size - excluded)
        strategy.algorithm = replace(strategy.algorithm, clients=size, excluded=excluded, per_round=cohort)

    @property
    def has_pending(self) -> bool:
        """Whether the roster has been changed since the last round."""
        return bool(self.changes) or len(self._read_changes()) > len(self.state["applied"])

    def poll(self, strategy: RecipeStrategy) -> bool:
        """Apply whatever has changed since the last call, and tell whether anything has."""
        if (certificates := self._grid.certificates) != self.state["certificates"]:
            self.state = self.state | {"certificates": certificates}
        self._apply(
            strategy, "revoked", [id for id in self._grid.revoked_clients() if id in self._roster.position]
        )
        path = self._run / ROSTER_CHANGES
        version = (found.st_size, found.st_mtime_ns) if path.exists() and (found := path.stat()) else None
        if version == self._file_read:
            return False
        self._file_read, changes = version, self._read_changes()
        for change in changes[len(self.state["applied"]) :]:
            self._apply(strategy, "added", change.get("add", ()), change.get("weight"))
            self._apply(strategy, "removed", change.get("remove", ()))
            self._resize(strategy)
        self.state = self.state | {"applied": changes}
        return True

    def _read_changes(self) -> list[dict[str, Any]]:
        changes, applied, path = (
            read_roster_changes(self._run),
            self.state["applied"],
            self._run / ROSTER_CHANGES,
        )
        if changes[: len(applied)] == applied:
            return changes
        if not (self._run / METADATA).exists():  # The whole directory is gone, which the round will report.
            return list(applied)
        with writing(path):
            changes = restore_changes(self._run, applied)
        log.warning("%s had lost changes that the run has applied. They have been written again.", path)
        return changes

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
        self._resize(strategy)

    def _forget(self, strategy: RecipeStrategy, ids: Sequence[str], *, remove: bool) -> None:
        roster, state = self._roster, strategy.state
        # The command checks this too, but cannot know which clients have turned out to have no data.
        staying = set(roster.names(roster.target > 0)) - set(ids)
        if remove and len(staying) < max(1, self._min_cohort):
            raise InputError(
                f"That would leave {len(staying)} that count, too few for a round. Add another first."
            )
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


def _counted_changes(run: Path, state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The changes that a checkpoint of 0.2.0 only counts, or others to the same effect if they are lost."""
    changes = [change for change in read_roster_changes(run) if "time" not in change][: state["applied"]]
    if len(changes) == state["applied"]:
        return changes
    added = [{"add": [id]} | ({} if w is None else {"weight": w}) for id, w in state["added"].items()]
    return [*added, {"remove": state["removed"]}]
