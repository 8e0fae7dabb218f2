"""Which clients the model learnt from, measured in one pass over the rounds."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedtide.analysis.participation.bias import BiasTest
from fedtide.analysis.participation.chunks import Chunk
from fedtide.analysis.participation.counts import ClientCounts
from fedtide.analysis.participation.effective_weights import EffectiveWeights, UpdateRule
from fedtide.analysis.participation.imbalance import Imbalance, periods
from fedtide_strategies.round import Floats

OFFLINE_SHARE = 0.1
"""A cycle matters when it keeps this share of the objective offline while others train."""


class Participation:
    def __init__(
        self,
        chunks: Iterable[Chunk],
        ids: Sequence[str],
        target: Floats,
        rule: UpdateRule,
        rounds: int,
        cycle: int | None,
    ) -> None:
        self.ids, self.target, self.rule, self.cycle = ids, target, rule, cycle
        held = rule.holds_model
        steps = rule.windows if held else rounds - rule.first_round + 1
        lengths = periods(steps, () if held else (cycle, rule.period))
        rounds_a_step = (rule.last_window_end - rule.first_round + 1) / steps if held and steps else 1

        self.counts = ClientCounts(target)
        weights, totals = EffectiveWeights(rule, target), _Totals(len(ids))
        bias_test = BiasTest(steps, None if held else cycle, len(ids))
        of_effective = Imbalance(lengths, target, rounds_a_step)
        of_replies = Imbalance(lengths, target, rounds_a_step) if rule.memory else of_effective
        for chunk in chunks:
            if chunk.rounds[-1] < rule.first_round:
                continue
            chunk = chunk.since(rule.first_round)
            self.counts.add(chunk)
            gain, replies, effective = weights.steps(chunk)
            if len(gain):
                totals.add(gain, replies, effective)
                bias_test.add(effective)
                of_effective.add(effective)
                if rule.memory:
                    of_replies.add(replies)

        self.realised = totals.effective / float(totals.effective.sum() or 1)
        """Each client's share of all the weight that moved the model, including remembered updates."""
        self.replied = totals.replies / float(totals.replies.sum() or 1)
        """Its share of the weights q on replies, which is the same unless the strategy has memory."""
        self.misplaced = float((self.realised - target).clip(0).sum())
        """The share of all weight that went to clients beyond their targets."""
        self.starved = self.counts.starved(self.realised, cycle)
        self.bias = bias_test.bias(target, target > 0)
        self.bias_among_counted = bias_test.bias(target, self.counts.counted > 0)
        """The part of the bias that another weighting could remove."""
        self.imbalance = of_effective.values()
        self.normalised_imbalance = of_effective.normalised_values()
        self.imbalance_of_replies = of_replies.normalised_values()
        """The imbalance that memory has to make up for."""
        self.cohort = totals.count / max(totals.steps, 1)
        """The mean number of replies in a step that had any."""
        self.effective_cohort = totals.mass**2 / (totals.steps * totals.squares) if totals.steps else 0.0
        """How many equally weighted replies would give a step as little noise."""
        self.speed_up = 1 / totals.largest_squares if totals.steps else 0.0
        """1/ρ², from the step with the largest Σ q²."""

    @property
    def staleness(self) -> float | None:
        """The mean age in rounds of a client's latest update, weighted by the objective."""
        weights = self.target * (self.counts.counted > 0)
        return float(np.nansum(self.counts.staleness * weights) / weights.sum()) if weights.any() else None

    @property
    def follows_cycle(self) -> bool:
        """Whether the cycle changes who takes part. A night in which everybody is offline does not."""
        return bool(self.cycle) and self.counts.offline_share > OFFLINE_SHARE

    @property
    def uneven_interval(self) -> int | None:
        """The longest P over which the weights are far more uneven than independent rounds would give."""
        first, counts = self.normalised_imbalance.get(1, np.inf), self.counts
        busy = counts.busy_rounds / counts.rounds
        uneven = [
            period
            for period, imbalance in self.normalised_imbalance.items()
            if imbalance - self.bias.lasting > max(0.5, 3 * first / (1 + (period - 1) * busy))
        ]
        return max((period for period in uneven if period <= counts.rounds / 8), default=None)


class _Totals:
    def __init__(self, clients: int) -> None:
        self.effective, self.replies = np.zeros((2, clients))
        self.steps = self.count = 0
        self.mass = self.squares = self.largest_squares = 0.0

    def add(self, gain: Floats, replies: Floats, effective: Floats) -> None:
        self.effective += np.einsum("t,tn->n", gain, effective)
        self.replies += np.einsum("t,tn->n", gain, replies)
        squares = np.einsum("tn,tn->t", replies, replies)
        self.steps += int(np.count_nonzero(squares))
        self.count += int(np.count_nonzero(replies != 0))
        self.mass += float(replies.sum())
        self.squares += float(squares.sum())
        self.largest_squares = max(self.largest_squares, float(squares.max()))
