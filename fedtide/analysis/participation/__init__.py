"""Which clients the model learnt from, measured in one pass over the rounds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedtide.analysis.participation.bias import NEGLIGIBLE, BiasTest
from fedtide.analysis.participation.chunks import Chunk
from fedtide.analysis.participation.counts import OFFLINE_SHARE, ClientCounts
from fedtide.analysis.participation.effective_weights import EffectiveWeights, UpdateRule
from fedtide.analysis.participation.imbalance import Imbalance, periods
from fedtide_strategies.round import Floats, Mask

SKEWED = 0.15
"""With this much weight misplaced, and not by the chance of the draw, a run is never called unbiased."""


class Participation:
    def __init__(
        self,
        chunks: Iterable[Chunk],
        ids: Sequence[str],
        target: Floats,
        rule: UpdateRule,
        rounds: int,
        cycle: int | None,
        *,
        excused: Mask | None = None,
        statistics: bool = False,
    ) -> None:
        """`target` is the mean over the rounds. `bias_among_counted` leaves out the `excused` clients.

        `statistics` says that the model has buffers that take the mean of each round's replies.
        """
        self.ids, self.rule, self.cycle = ids, rule, cycle
        held = rule.holds_model
        steps = rule.windows if held else rounds - rule.first_round + 1
        lengths = periods(steps, () if held else (cycle, rule.period))
        rounds_a_step = (rule.last_window_end - rule.first_round + 1) / steps if held and steps else 1

        self.counts = ClientCounts(target)
        weights, totals = EffectiveWeights(rule, len(ids)), _Totals(len(ids))
        bias_test = BiasTest(steps, None if held else cycle, len(ids))
        of_effective = Imbalance(lengths, target, rounds_a_step)
        of_replies = Imbalance(lengths, target, rounds_a_step) if rule.memory else of_effective
        self.statistics = _Statistics(target, rounds - rule.first_round + 1, cycle) if statistics else None
        for chunk in chunks:
            if chunk.rounds[-1] < rule.first_round:
                continue
            chunk = chunk.since(rule.first_round)
            self.counts.add(chunk)
            if self.statistics:
                self.statistics.add(chunk)
            gain, replies, effective = weights.steps(chunk)
            if len(gain):
                totals.add(gain, replies, effective, chunk.interval.target)
                effective = _relative_to(target, effective, chunk)
                bias_test.add(effective)
                of_effective.add(effective)
                if rule.memory:
                    of_replies.add(_relative_to(target, replies, chunk))

        self.target = totals.target / totals.target.sum() if totals.target.any() else target
        """Each client's target weight, averaged over the steps in proportion to their weight."""
        self.realised = totals.effective / float(totals.effective.sum() or 1)
        """Each client's share of all the weight that moved the model, including remembered updates."""
        self.replied = totals.replies / float(totals.replies.sum() or 1)
        """Its share of the weights q on replies, which is the same unless the strategy has memory."""
        self.misplaced = float((self.realised - self.target).clip(0).sum())
        """The share of all weight that went to clients beyond their targets."""
        self.starved = self.counts.starved(self.realised, self.replied, self.target, cycle)
        self.bias = bias_test.bias(target, target > 0)
        counted = self.counts.counted > 0
        self.bias_among_counted = bias_test.bias(target, counted if excused is None else counted & ~excused)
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
        self.skewed = self.misplaced > SKEWED and not self._is_chance(totals.steps)
        if rule.memory and self.skewed and self.counts.all_take_part:
            # Memory favours those that were heard first, and with everybody online they are a random sample.
            self.skewed = False
            self.bias = self.bias_among_counted = replace(self.bias, found=None)
        elif self.skewed and not self.bias.found:
            self.bias = replace(self.bias, found=None)

    def _is_chance(self, steps: int) -> bool:
        """Whether steps that are drawn independently would be as far off their targets over the whole run."""
        by_period = list(self.normalised_imbalance.values())
        if not by_period:
            return True
        # About the 99.9% quantile of χ² over its degrees of freedom, or more.
        margin = 3 + 8 / max(len(self.ids) - 1, 1)
        return by_period[-1] <= NEGLIGIBLE + margin * by_period[0] / max(steps, 1)

    @property
    def staleness(self) -> float | None:
        """The mean age in rounds of a client's latest update, weighted by the objective."""
        weights = self.target * np.isfinite(self.counts.age)
        return float(np.nansum(self.counts.staleness * weights) / weights.sum()) if weights.any() else None

    @property
    def follows_cycle(self) -> bool:
        """Whether the cycle changes who takes part. A night in which everybody is offline does not."""
        return bool(self.cycle) and self.counts.offline_share > OFFLINE_SHARE

    @property
    def follows_availability(self) -> bool:
        """Whether the model leans toward whoever is online for long, and nothing corrects that."""
        traits = self.rule.traits
        corrected = traits.memory or traits.holds or traits.amplification > 1
        return not corrected and (self.follows_cycle or bool(self.uneven_interval))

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


def _relative_to(mean_target: Floats, weights: Floats, chunk: Chunk) -> Floats:
    """Weights that are as far from the run's mean target as these are from the target of their own rounds."""
    shift = mean_target - chunk.interval.target
    return weights + np.outer(weights.sum(1), shift) if shift.any() else weights


class _Statistics:
    """Each client's weight in buffers such as BatchNorm's, for which a round weighs its replies by p."""

    def __init__(self, target: Floats, rounds: int, cycle: int | None) -> None:
        self._target, self._test = target, BiasTest(rounds, cycle, len(target))
        self._total = np.zeros(len(target))

    def add(self, chunk: Chunk) -> None:
        weights = chunk.counted * chunk.interval.target
        weights = _relative_to(self._target, weights / weights.sum(1, keepdims=True).clip(1e-300), chunk)
        self._test.add(weights)
        self._total += weights.sum(0)

    @property
    def biased(self) -> bool:
        return bool(self._test.bias(self._target, self._target > 0).found)

    @property
    def misplaced(self) -> float:
        return float((self._total / (self._total.sum() or 1) - self._target).clip(0).sum())


class _Totals:
    def __init__(self, clients: int) -> None:
        self.effective, self.replies, self.target = np.zeros((3, clients))
        self.steps = self.count = 0
        self.mass = self.squares = self.largest_squares = 0.0

    def add(self, gain: Floats, replies: Floats, effective: Floats, target: Floats) -> None:
        moved = np.einsum("t,tn->n", gain, effective)
        self.effective += moved
        self.target += moved.sum() * target
        self.replies += np.einsum("t,tn->n", gain, replies)
        squares = np.einsum("tn,tn->t", replies, replies)
        self.steps += int(np.count_nonzero(squares))
        self.count += int(np.count_nonzero(replies != 0))
        self.mass += float(replies.sum())
        self.squares += float(squares.sum())
        self.largest_squares = max(self.largest_squares, float(squares.max()))
