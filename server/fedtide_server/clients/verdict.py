"""Whether a finished run trained the model that was asked for, or left part of the objective out."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedtide_server.clients.quorum import TOLERATED_SHARE
from fedtide_server.clients.roster import Roster
from fedtide_strategies.round import Indices, Missed

_ALWAYS_SURPLUS = 20
"""A client that was too slow for over-selection this often, and never counted, was not merely unlucky."""
_LAST_PART = 0.1
"""A share of the run. A client is left out if it counts only in this last part, or in so few rounds."""
_FEW_ROUNDS = 3

_CAUSES = {
    "absent": "it was not connected",
    "working": "its update did not arrive",
    Missed.DISCONNECTED: "it was not connected",
    Missed.DEADLINE: "it missed server.deadline",
    Missed.SURPLUS: "others always replied first",
    Missed.TOO_FEW: "its rounds had fewer than server.min_replies or privacy.min_cohort",
    Missed.ERROR: "it raised errors",
    Missed.BUDGET_SPENT: "its privacy budget was spent",
}


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["complete", "incomplete"]
    left_out: dict[str, str]
    """Id to reason, for each client that the model is meant to serve and does not."""


def judge(roster: Roster, set_aside: Indices, ledger: Path | None, *, remembers: bool) -> Verdict:
    """`ledger` is None if every absence was one that the experiment declares.

    Unless the method `remembers` the absent, its model soon drifts away from them.
    """
    reasons: dict[int, str] = {}
    if ledger:
        with ledger.open("rb") as lines:
            reasons = _Attendance(roster, map(json.loads, lines)).left_out(remembers)
    target = roster.intended_target()
    reasons = {client: reason for client, reason in reasons.items() if roster.target[client] > 0}
    aside = [client for client in set_aside.tolist() if target[client] > 0]
    reasons |= dict.fromkeys(aside, "set aside: its updates were far outside the others', or not finite")
    reasons |= dict.fromkeys(roster.empty, "it has no training examples")
    incomplete = aside or target[list(reasons)].sum() > TOLERATED_SHARE + 1e-9
    return Verdict(
        "incomplete" if incomplete else "complete", {roster.ids[n]: reasons[n] for n in sorted(reasons)}
    )


class _Attendance:
    """Follows each client's undeclared absence through the ledger."""

    def __init__(self, roster: Roster, records: Iterable[Mapping[str, Any]]) -> None:
        size = len(roster.ids)
        self._roster = roster
        self._rounds = self._empty_rounds = 0
        self._reachable = np.zeros(size, bool)
        self._member_from = np.ones(size, np.int64)
        self._first_counted, self._asked, self._misses = np.zeros((3, size), np.int64)
        self._away_since, self._failing_since, self._first_away = np.zeros((3, size), np.int64)
        self._gone_for, self._longest_gone = np.zeros((2, size), np.int64)
        self._empty_for = self._longest_empty = 0
        self._revoked = np.zeros(size, bool)
        self._cause: dict[int, str] = {}
        for record in records:
            self._read(record)

    def _read(self, record: Mapping[str, Any]) -> None:
        position = self._roster.position
        self._rounds = number = record["round"]
        for client in (position[id] for id in record.get("changes", {}).get("added", ())):
            self._member_from[client], self._away_since[client], self._first_away[client] = number, 0, 0
        self._reachable[[position[id] for id in record["online"]]] = True
        self._reachable[[position[id] for id in record["offline"]]] = False
        away = self._roster.scheduled(number) & ~self._reachable & ~self._roster.excluded
        self._away_since[self._reachable] = 0
        self._away_since[away & (self._away_since == 0)] = number
        empty = not record["weights"] and bool(away.any() or record["missed"])
        self._empty_rounds += empty
        if record["weights"]:
            self._longest_empty, self._empty_for = max(self._longest_empty, self._empty_for), 0
        self._empty_for += empty
        self._revoked[[position[id] for id in record.get("changes", {}).get("revoked", ())]] = True
        for id in record["asked"]:
            self._asked[position[id]] += 1
            if id not in record["weights"] and id not in record["missed"]:
                self._fail(position[id], "working")
        for id, reason in record["missed"].items():
            self._fail(position[id], reason)
        for client in (position[id] for id in record["weights"]):
            self._first_counted[client] = self._first_counted[client] or number
            self._failing_since[client] = self._misses[client] = self._revoked[client] = 0
        absent = (self._away_since > 0) | (self._failing_since > 0)
        self._first_away[absent & (self._first_away == 0)] = number
        self._longest_gone = np.maximum(self._longest_gone, self._gone_for * ~absent)
        self._gone_for = (self._gone_for + 1) * absent

    def _fail(self, client: int, cause: str) -> None:
        unlucky = cause == Missed.SURPLUS and (
            self._first_counted[client] or self._asked[client] < _ALWAYS_SURPLUS
        )
        if cause != Missed.LOST and not unlucky:
            self._failing_since[client] = self._failing_since[client] or self._rounds
            self._misses[client] += 1
            self._cause[client] = cause

    def left_out(self, remembers: bool) -> dict[int, str]:
        rounds, reasons = self._rounds, {}
        # Where clients are drawn so seldom that some never were, one miss is no sign of anything.
        misses_needed = 2 if (self._reachable & (self._asked == 0)).any() else 1
        for client in np.flatnonzero(self._first_away).tolist():
            joined, counted = self._member_from[client], self._first_counted[client]
            failing = self._failing_since[client] * (self._misses[client] >= misses_needed)
            since = min(filter(None, (failing, self._away_since[client])), default=rounds + 1)
            key = self._cause[client] if since == failing else "absent"
            cause, span = _CAUSES.get(key, f"its updates were rejected as {key}"), rounds + 1 - joined
            from_the_start = self._first_away[client] == joined
            gone = rounds + 1 - since
            drifted = not remembers and gone > max(
                _LAST_PART * span, 2 * self._longest_gone[client], _FEW_ROUNDS
            )
            stalled = gone and self._empty_for > max(rounds / 4, 2 * self._longest_empty, _FEW_ROUNDS)
            if not counted and (failing or gone > span / 2):
                reasons[client] = f"never counted: {cause}"
            elif gone > span / 2 or drifted or stalled:
                reasons[client] = f"not counted from round {since} on: {cause}"
            elif from_the_start and misses_needed == 1 and counted - joined > (1 - _LAST_PART) * span:
                reasons[client] = f"first counted in round {counted}"
            elif self._empty_rounds > (1 - _LAST_PART) * rounds:
                reasons[client] = f"only {rounds - self._empty_rounds} of the {rounds} rounds had any update"
        return reasons | dict.fromkeys(np.flatnonzero(self._revoked).tolist(), "its certificate is revoked")
