"""Applies changes of the roster between rounds: additions, removals and revoked certificates."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedtide_proto.errors import InputError, listing
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.atomic import writing
from fedtide_server.storage.control import read_roster_changes, restore_changes
from fedtide_server.storage.file_names import METADATA, ROSTER_CHANGES
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy

log = logging.getLogger("fedtide")


class CohortLimits(NamedTuple):
    per_round: int | None
    """None is everybody."""
    smallest: int
    """The clients that a secure sum needs, or that it takes to outvote the attackers."""


def restore_members(roster: Roster, state: Mapping[str, Any]) -> None:
    """Bring the roster of the experiment file up to the `state` of a Membership."""
    for id, weight in state.get("added", {}).items():
        roster.add([id], weight)
    for id in state.get("removed", ()):
        roster.exclude(roster.position[id])


class Membership:
    """A checkpoint holds `state`, which lists the changes so far, so each applies exactly once."""

    def __init__(
        self,
        run: Path,
        roster: Roster,
        grid: EventGrid,
        state: Mapping[str, Any],
        strategy: RecipeStrategy,
        withdraw: Callable[[int], None],
        cohort: CohortLimits,
    ) -> None:
        """The roster has been restored to `state`. `withdraw` gives up a client's open request."""
        self.state = {"applied": [], "added": {}, "removed": [], "certificates": {}, **state}
        self._changes: dict[str, Any] = {}
        """Those that the ledger does not have yet."""
        self._run, self._roster, self._grid = run, roster, grid
        self._strategy, self._withdraw, self._cohort = strategy, withdraw, cohort
        self._file_read: tuple[int, int] | None = None
        self._read_changes()
        grid.remember(self.state["certificates"])
        self._resize()

    def take_changes(self) -> dict[str, Any]:
        """The changes since the last call, as the ledger lists them."""
        changes, self._changes = self._changes, {}
        return changes

    def _resize(self) -> None:
        size, excluded = len(self._roster.ids), len(self.state["removed"])
        self._strategy.resize(size, excluded, min(self._cohort.per_round or size, size - excluded))

    @property
    def has_pending(self) -> bool:
        """Whether the roster has been changed since the last round."""
        return bool(self._changes) or len(self._read_changes()) > len(self.state["applied"])

    def poll(self) -> bool:
        """Apply whatever has changed since the last call, and tell whether anything has."""
        if (certificates := self._grid.certificates) != self.state["certificates"]:
            self.state = self.state | {"certificates": certificates}
        self._apply("revoked", [id for id in self._grid.revoked_clients() if id in self._roster.position])
        path = self._run / ROSTER_CHANGES
        version = (found.st_size, found.st_mtime_ns) if path.exists() and (found := path.stat()) else None
        if version == self._file_read:
            return False
        self._file_read, changes = version, self._read_changes()
        for change in changes[len(self.state["applied"]) :]:
            self._apply("added", change.get("add", ()), change.get("weight"))
            self._apply("removed", change.get("remove", ()))
            self._resize()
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

    def _apply(self, kind: str, ids: Sequence[str], weight: float | None = None) -> None:
        if not ids:
            return
        try:
            if kind == "added":
                self._add(ids, weight)
            else:
                self._forget([id for id in ids if id in self._roster.position], remove=kind == "removed")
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
            self._changes[kind] = [*self._changes.get(kind, ()), *ids]
            if kind == "added" and "removed" in self._changes:  # Readers apply additions before removals.
                self._changes["removed"] = [id for id in self._changes["removed"] if id not in ids]
            if weight is not None:
                self._changes["weights"] = self._changes.get("weights", {}) | dict.fromkeys(ids, weight)

    def _add(self, ids: Sequence[str], weight: float | None) -> None:
        roster, state = self._roster, self.state
        if new := [id for id in ids if id not in roster.position]:
            self._strategy.grow(len(new))
            roster.add(new, weight)
        for id in ids:
            # As if it had just left, so that an unpaced run waits for it.
            roster.include(roster.position[id], self._grid.clock())
        removed = [id for id in state["removed"] if id not in ids]
        self.state = state | {"added": state["added"] | dict.fromkeys(new, weight), "removed": removed}
        self._resize()

    def _forget(self, ids: Sequence[str], *, remove: bool) -> None:
        roster = self._roster
        # The command checks this too, but cannot know which clients have turned out to have no data.
        staying = set(roster.names(roster.target > 0)) - set(ids)
        if remove and len(staying) < max(1, self._cohort.smallest):
            raise InputError(
                f"That would leave {len(staying)} that count, too few for "
                f"{'strategy.attackers' if roster.attackers else 'a round'}. Add another first."
            )
        clients = [roster.position[id] for id in ids]
        self._strategy.forget(clients)
        for client in clients:
            self._withdraw(client)
            roster.leave(client)
            if remove:
                roster.exclude(client)
        if remove:
            self.state = self.state | {"removed": sorted({*self.state["removed"], *ids})}
