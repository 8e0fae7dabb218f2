"""The part of the objective that a run has not made up for."""

import numpy as np

from fedtide_server.ledger.verdict.attendance import FEW_ROUNDS, Attendance
from fedtide_server.ledger.verdict.influence import InfluenceLog
from fedtide_server.target import TOLERATED_SHARE
from fedtide_strategies.periods.absences import is_overdue
from fedtide_strategies.round import Floats, Indices, Mask

SETTLED_BEFORE_LEAVING = 0.4
"""A stand-in serves for a client that had stayed for this share of the training on the whole roster."""
CHANCE_ALLOWANCE = 0.025
"""Any finite run is off its target by chance, and this much of that is not held against it."""
_FEW_TURNS = 4
_NEGLIGIBLE = 0.1
"""A client that lacks less than this part of its share is not named."""
_REMEDY = "Have the task's `train` take `context.steps` steps, or set local.steps in place of local.epochs"
_FEWER_STEPS = f"it took fewer local steps than others, and so weighs less. {_REMEDY}"
_UNEVEN_IN_SUMS = f"the clients took unequal numbers of local steps, and so some weigh less. {_REMEDY}"
_TOO_SELDOM = "it counted for less than its share toward the end"


class Shortfall:
    def __init__(
        self, target: Floats, attendance: Attendance, influence: InfluenceLog, *, lasting_only: bool
    ) -> None:
        """With `lasting_only`, a swing that the end of the run happens to catch does not count."""
        self.shares = np.zeros(len(target))
        """What each client lacks of its share of the objective."""
        self._reasons: dict[int, str] = {}
        self._target, self._attendance, self._influence = target, attendance, influence
        # A client that is reachable is represented by the sample until it is drawn.
        reached, counted = attendance.first_reachable, attendance.first_counted
        self._since = np.where(counted, reached + attendance.first_delay, reached * ~attendance.failing)
        self._since = self._since.clip(0, attendance.rounds)
        served = (self._since > 0) & (target > 0)

        self._add(target * ~served, attendance.describe(~served & (target > 0)))
        self._add_newcomers(served)
        self.awaited = float(self.shares.sum())
        """The part that more rounds could make up for."""
        self.unsettled = 0.0
        """The part that uneven weights account for, which more rounds may even out."""
        departed = self._add_departed(served)
        self._add_empty_rounds(served)
        hidden = dict.fromkeys(np.flatnonzero(served).tolist(), _UNEVEN_IN_SUMS)
        self._add(target * served * influence.misplaced_within_sums, hidden)
        self._add_uneven_weights(served & (~departed | influence.uneven_steps), lasting_only)

    @property
    def total(self) -> float:
        return min(1.0, float(self.shares.sum()))

    @property
    def sampling_error(self) -> float:
        """Of letting the clients that have been drawn represent those that have not, or only just."""
        first = self._attendance.first_counted
        pending = self._target * np.where(first, self._influence.left_from(first.clip(1)), 1)
        pending[first == 1] = 0  # Nobody has ever had to represent these.
        return float(pending.sum() / np.sqrt(np.count_nonzero(first) or 1))

    @property
    def reasons(self) -> dict[int, str]:
        """Of a tolerable shortfall, only those are named that lack most of their share."""
        if self.total > TOLERATED_SHARE:
            return self._reasons
        return {n: reason for n, reason in self._reasons.items() if 2 * self.shares[n] > self._target[n] > 0}

    def _add(self, shares: Floats, reasons: dict[int, str]) -> None:
        named = (shares > _NEGLIGIBLE * self._target) | ((shares > 0) & (shares.sum() > TOLERATED_SHARE / 5))
        self._reasons = {
            client: reason for client, reason in reasons.items() if named[client]
        } | self._reasons
        self.shares = np.minimum(self.shares + shares, np.where(self._target, self._target, 1))

    def _add_newcomers(self, served: Mask) -> None:
        influence, since = self._influence, self._since.clip(1)
        absence = float((self._target * self._attendance.usual_absence).sum())
        unconverged = influence.left_from(np.ones(1, np.int64), absence)
        shares = self._target * served * (influence.left_from(since, absence) - unconverged)
        self._of_newcomers = float(shares.sum())
        late = np.flatnonzero(shares > 1e-3 * self._target).tolist()
        self._add(shares, {n: f"first counted in round {since[n]}, too late to get its share" for n in late})
        for client, (round, share) in influence.removed.items():
            if not self._target[client]:
                left = share * float((influence.left_from(np.array([round]), absence) - unconverged)[0])
                self.shares[client] = left
                if left > _NEGLIGIBLE * share:
                    self._reasons[client] = f"removed in round {round}, too late to leave the model"

    def _add_departed(self, served: Mask) -> Mask:
        attendance, influence, target = self._attendance, self._influence, self._target
        gone, span = attendance.gone, attendance.rounds + 1 - attendance.joined
        overdue = is_overdue(gone, attendance.longest_gone) & (gone > FEW_ROUNDS)
        departed = served & (overdue | (gone > span / 2))
        if not departed.any():
            return departed
        progress = np.array(influence.progress)
        order = np.argsort(self._since[served])
        reached = np.cumsum(target[served][order]) / target[served].sum()
        whole = self._since[served][order][np.searchsorted(reached, 1 - TOLERATED_SHARE)]
        whole = max(
            [whole, *(round for round, share in influence.removed.values() if share > TOLERATED_SHARE)]
        )
        stayed = progress[attendance.rounds - gone] - progress[whole - 1]
        settled = stayed >= SETTLED_BEFORE_LEAVING * (progress[-1] - progress[whole - 1])
        # A cohort is a fair sample of an undrawn client only as far as its members left with that client.
        sampled = np.where(attendance.turns > 0, 1, attendance.left_together)
        trusted = sampled * (departed & (settled | influence.extrapolates) & (not attendance.has_stalled))
        held = min(1.0, (influence.latest * trusted).sum() / ((target * trusted).sum() or 1.0))
        self._add(target * departed * (1 - held * trusted), attendance.describe(departed))
        return departed

    def _add_uneven_weights(self, regular: Mask, lasting_only: bool) -> None:
        attendance, influence = self._attendance, self._influence
        levels = _levels(attendance.presence.clip(1))
        # Chance alone sets apart clients that have had few turns, unless they differ in their steps.
        few_turns = (attendance.turns <= _FEW_TURNS) & (not influence.uneven_steps)
        groups = np.where(few_turns, levels, levels.max() + 1 + np.arange(len(levels)))
        lasting = influence.lasting_deficits(regular & (self._since <= attendance.rounds / 2), groups)
        final = influence.final_deficits(
            regular, attendance.pattern, levels, _levels(self._target.clip(1e-12))
        )
        final *= max(0.0, 1 - CHANCE_ALLOWANCE / (float(final.sum()) or np.inf))
        reason = _FEWER_STEPS if influence.uneven_steps else _TOO_SELDOM
        uneven = lasting if lasting_only else max(lasting, final, key=np.sum)
        # Newcomers have been counted already.
        uneven = uneven * max(0.0, 1 - self._of_newcomers / (float(uneven.sum()) or np.inf))
        self.unsettled = float(uneven.sum()) * (not influence.uneven_steps)
        self._add(uneven, dict.fromkeys(np.flatnonzero(regular).tolist(), reason))

    def _add_empty_rounds(self, served: Mask) -> None:
        """Training that absence has cut short, in a run that would have reached the optimum."""
        attendance, influence = self._attendance, self._influence
        left = float(attendance.was_mostly_empty)
        if influence.measured and not left:
            unconverged = float(influence.left_from(np.ones(1, np.int64))[0])
            planned = unconverged ** (attendance.rounds / (attendance.rounds - attendance.empty_rounds))
            left = unconverged - planned if planned < TOLERATED_SHARE else 0.0
        self._add(self._target * served * left, attendance.describe_empty_rounds(served))


def _levels(values: Floats | Indices) -> Indices:
    """In steps of a factor of two, so that values which differ only by chance mostly share one."""
    return np.asarray(np.rint(np.log2(values.max() / values)), np.int64)
