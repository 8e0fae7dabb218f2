"""Whether a run trained the model that was asked for, or left part of the objective out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fedtide_server.ledger.reader import Ledger
from fedtide_server.ledger.roster_history import RosterHistory
from fedtide_server.ledger.verdict.attendance import NO_STEP, Attendance
from fedtide_server.ledger.verdict.influence import InfluenceLog
from fedtide_server.ledger.verdict.shortfall import Shortfall
from fedtide_server.roster.roster import Roster
from fedtide_server.target import TOLERATED_SHARE
from fedtide_strategies.algorithm import INFLUENCE, Algorithm
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")

NO_EXAMPLES = "it has no training examples"
SHORT_ABSENCE = 1 / 8
"""As a share of the run."""
ENOUGH_TURNS = 0.9
"""A site whose privacy budget ran out before this share of its planned turns has not had its say."""


class Verdict(NamedTuple):
    verdict: Literal["complete", "incomplete"]
    left_out: dict[str, str]
    """Id to reason, for each client that the model is meant to serve and does not."""
    shortfall: float
    """The share of the objective that the run has not made up for."""


@dataclass
class Judge:
    roster: Roster
    first_ids: Sequence[str]
    """The roster of the experiment file."""
    run: Path
    strict: bool
    """Whether the method answers for the objective, as `auto` does. Any other answers only for the absences
    that the experiment does not declare, and its shortfall is merely reported."""
    planned_turns: int = 0
    """Of each site, under example-level privacy."""
    hidden_steps: str = ""
    """Why the clients' local steps may differ unseen, and what to change, if they may."""
    warmup: int = 0
    """The rounds before the method and its step size are under way."""
    declared_cycle: int = 0
    """The rounds after which [availability] repeats, if it does."""
    _awaits_until = 0.0

    def verdict(self, algorithm: Algorithm, state: State) -> Verdict:
        roster, target = self.roster, self.roster.intended_target()
        attendance, shortfall = self._read(state)
        certain = self._left_out_by_any_method(attendance)
        aside = [client for client in algorithm.set_aside(state).tolist() if target[client] > 0]
        certain |= dict.fromkeys(aside, "set aside: its updates were far outside the others', or not finite")
        shares = shortfall.shares * (1 - target[list(roster.empty)].sum())
        reasons = ({} if state.as_declared else self._undeclared(algorithm)) | certain
        shares[list(reasons)] = target[list(reasons)]
        lost = shares.sum() if self.strict else target[list(reasons)].sum()
        reasons = (shortfall.reasons if self.strict else {}) | reasons
        return Verdict(
            "incomplete" if aside or lost > TOLERATED_SHARE + 1e-9 else "complete",
            {roster.ids[client]: reasons[client] for client in sorted(reasons)},
            round(min(1.0, float(shares.sum())), 4),
        )

    def awaits_clients(self, state: State) -> bool:
        """Whether stopping now would leave out clients that more rounds could still serve."""
        if state.round <= 1.25 * self.warmup:  # The running average needs time to forget those rounds.
            return True
        if state.round >= self._awaits_until and self._is_short(self._read(state)[1]):
            if not self._awaits_until:
                log.info("Evaluations have stopped improving, but some clients have yet to count. Going on.")
            # The ledger is read anew each time, so less and less often.
            self._awaits_until = 2 ** (math.floor(8 * math.log2(state.round) + 1) / 8)
        return state.round < self._awaits_until

    def _is_short(self, shortfall: Shortfall) -> bool:
        awaited = max(shortfall.awaited, shortfall.sampling_error, self.strict * shortfall.unsettled)
        return awaited > TOLERATED_SHARE / 2 or (self.strict and shortfall.total > TOLERATED_SHARE)

    def _open_ledger(self) -> tuple[Ledger, RosterHistory]:
        ledger = Ledger(self.run)
        return ledger, RosterHistory(self.first_ids, "uniform", ledger)

    def _read(self, state: State) -> tuple[Attendance, Shortfall]:
        ledger, history = self._open_ledger()
        attendance = Attendance(self.roster, history, excuses=False)
        has_buffers = bool(len(state.model.float_buffers))
        influence = InfluenceLog(
            self.roster, history, state.round, self.declared_cycle, has_buffers=has_buffers
        )
        for record in ledger.records():
            attendance.read(record)
            influence.read(record)
        if (unreported := state.stages.get(INFLUENCE, {}).get("sums", np.zeros(0))).any():
            influence.add(np.arange(len(unreported)), unreported)
        # Under DP-SGD, stand-ins fade in every absence, and the running average evens out only short ones.
        long_away = np.maximum(attendance.usual_absence, attendance.gone) > SHORT_ABSENCE * state.round
        swings = self.strict and (
            not self.planned_turns or self.roster.target[long_away].sum() > TOLERATED_SHARE
        )
        return attendance, Shortfall(self.roster.target, attendance, influence, lasting_only=not swings)

    def _undeclared(self, algorithm: Algorithm) -> dict[int, str]:
        ledger, history = self._open_ledger()
        attendance = Attendance(self.roster, history, excuses=True)
        for record in ledger.records():
            attendance.read(record)
        reasons = attendance.left_out(remembers=algorithm.recipe.remembers_clients)
        return {client: reason for client, reason in reasons.items() if self.roster.target[client] > 0}

    def _left_out_by_any_method(self, attendance: Attendance) -> dict[int, str]:
        counts, turns = self.roster.target > 0, attendance.turns
        hidden = counts & bool(self.strict and self.hidden_steps and np.count_nonzero(counts) > 1)
        spent = counts & attendance.spent & (turns < ENOUGH_TURNS * self.planned_turns)
        return {
            **dict.fromkeys(np.flatnonzero(hidden).tolist(), self.hidden_steps),
            **{
                n: f"its privacy budget was spent after {turns[n]} of its {self.planned_turns} turns"
                for n in np.flatnonzero(spent).tolist()
            },
            **dict.fromkeys(
                np.flatnonzero(counts & attendance.revoked).tolist(), "its certificate is revoked"
            ),
            **dict.fromkeys(np.flatnonzero(counts & (turns > 0) & ~attendance.moved).tolist(), NO_STEP),
            **dict.fromkeys(self.roster.empty, NO_EXAMPLES),
        }
