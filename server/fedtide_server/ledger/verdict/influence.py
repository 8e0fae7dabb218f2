"""What the ledger's `influence` says about the clients' shares of the final model."""

import math

import numpy as np

from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.roster_history import RosterHistory
from fedtide_server.roster.roster import Roster
from fedtide_strategies.round import Floats, Indices, Mask

ASSUMED_CONTRACTION = 10.0
"""Unless the run has measured it, its training is taken to shrink the distance to the optimum by e to this,
or if that is less by e to the next within each usual absence, after which stand-ins are corrected."""
CONTRACTION_PER_ABSENCE = 1.3
_LAST_POWERS = np.array([[19.0], [7.0]])
"""Influence counts by the training done so far to these powers: over about its last twentieth and eighth."""
_AVERAGE_POWER = 12.0
"""The running average goes on through empty rounds, and so has a kernel of its own, in rounds."""


class InfluenceLog:
    """Give it every record of a run of so many `rounds` in order."""

    def __init__(
        self, roster: Roster, history: RosterHistory, rounds: int, declared_cycle: int, *, has_buffers: bool
    ) -> None:
        """A model's buffers follow the latest rounds, however small their step size."""
        self._has_buffers = has_buffers
        self.progress = [0.0]
        """For each round, the sum of lr × steps over the rounds up to it that had an update."""
        self.contracted = [0.0]
        """Likewise of −log(1 − contraction), where that was measured."""
        self.measured = self.extrapolates = self.uneven_steps = False
        """As of the last round that had an update."""
        self.cycle, self._declared_cycle = 0, declared_cycle
        self.removed: dict[int, tuple[int, float]] = {}
        """For each client that was removed: the round, and its share until then."""
        self._roster, self._history, self._rounds = roster, history, rounds
        self._last, self._quarters = np.zeros((2, 2, len(roster.ids)))
        self._averaged = np.zeros(len(roster.ids))
        self._reported_at, self._reported_in, self._trained = 0.0, 0, 0
        self._spreads: list[float] = []

    def read(self, record: RoundRecord) -> None:
        for client in self._history.clients(record.round, "removed"):
            self.removed[client] = record.round, self.latest[client]
        trained, contraction = bool(record.weights), min((record.contraction or 0.0), 0.999)
        self.progress.append(self.progress[-1] + trained * record.lr * (record.steps or 1))
        self.contracted.append(self.contracted[-1] - math.log1p(-contraction))
        if trained:
            self._trained += 1
            self.measured, self.extrapolates = bool(contraction), (record.extrapolates or False)
        if trained and 2 * record.round > self._rounds:
            self.uneven_steps |= record.client_steps is not None
            self._spreads.append(record.steps_spread or 0.0)
        self.cycle = (record.window and record.window.get("learnt_cycle")) or self.cycle
        if amounts := record.influence:
            self.add([self._roster.position[id] for id in amounts], np.fromiter(amounts.values(), float))

    def add(self, clients: Indices | list[int], amounts: Floats) -> None:
        """Influence since the last, up to the round that was read last."""
        done = len(self.progress) - 1
        kept = (self._reported_in / (done or 1)) ** _AVERAGE_POWER
        self._averaged, self._reported_in = kept * self._averaged + (1 - kept) * self.latest, done
        now = self._trained if self._has_buffers else self.progress[-1]
        self._last *= (self._reported_at / (now or 1.0)) ** _LAST_POWERS
        self._last[:, clients] += amounts * ((now - self._reported_at) / (float(amounts.sum()) or np.inf))
        self._reported_at = now
        # Whole cycles, so that neither part favours a shift.
        length, cycle = max(1, self._rounds // 4), self.cycle or self._declared_cycle
        length -= length % cycle if 0 < cycle <= length else 0
        if (quarter := (self._rounds - done) // length) < 2:
            self._quarters[quarter, clients] += amounts

    @property
    def latest(self) -> Floats:
        """Each client's share of what moved the model toward the end."""
        return np.asarray(self._last[0] / (self._last[0].sum() or 1.0))

    @property
    def misplaced_within_sums(self) -> float:
        """The most weight that unequal steps can have moved between the clients of a sum."""
        return sum(self._spreads) / (len(self._spreads) or 1) / 2

    def left_from(self, rounds: Indices, absence: float = 0.0) -> Floats:
        """How much of the final model was already there before these rounds."""
        assumed = min(ASSUMED_CONTRACTION, CONTRACTION_PER_ABSENCE * self._rounds / (absence or 1e-9))
        done = np.array(self.progress) * assumed / (self.progress[-1] or 1.0)
        done = np.array(self.contracted) if self.measured else done
        return np.asarray(np.exp(done[rounds - 1] - done[-1]))

    def lasting_deficits(self, among: Mask, groups: Indices) -> Floats:
        """The shares that these clients lack for a lasting reason.

        Chance favours other clients in each part of a run. So those that fell short in one of the last two
        quarters are measured in the other. The clients of each of the `groups` are taken together.
        """
        target, sums = self._roster.target * among, self._quarters * among
        if not (target.any() and sums.any(1).all()):
            return np.zeros(len(target))
        deficits = target - sums * (target.sum() / sums.sum(1, keepdims=True))
        deficits = np.stack([np.bincount(groups, quarter) for quarter in deficits])
        total = float((deficits * (deficits[::-1] > 0)).sum()) / 2
        return _spread(
            total, deficits.min(0)[groups] * target / np.bincount(groups, target)[groups].clip(1e-300)
        )

    def final_deficits(self, among: Mask, pattern: np.ndarray, *orders: Indices) -> Floats:
        """The shares that they lack at the end.

        Clients that deviate by chance partly cancel each other, and clients that are alike do not. Alike are
        those with one `pattern` of coming and going, and those on one side of a level in any of the `orders`.
        """
        target, found = self._roster.target * among, [np.zeros(len(among))]
        recent = self._quarters[:1] if self.cycle else np.vstack([self._last, self._averaged])
        for sums in (sums for sums in recent * among if sums.any() and target.any()):
            lacking = target - sums * (target.sum() / sums.sum())
            groups = np.unique(pattern, return_inverse=True)[1]
            deficits = np.bincount(groups, lacking)
            found.append(
                _spread(float(np.linalg.norm(deficits)) / math.sqrt(2), target * (deficits[groups] > 0))
            )
            for levels in orders:
                deficits = np.bincount(levels, lacking)
                found.append(_spread(float(np.abs(deficits.cumsum()).max()), target * (deficits[levels] > 0)))
        return max(found, key=np.sum)


def _spread(total: float, weights: Floats) -> Floats:
    weights = weights.clip(0)
    return weights * (max(0.0, total) / (float(weights.sum()) or np.inf))
