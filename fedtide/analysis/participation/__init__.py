"""Which clients the model learnt from, measured in one pass over the rounds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedtide.analysis.participation.bias import NEGLIGIBLE, BiasTest
from fedtide.analysis.participation.chunks import Chunk
from fedtide.analysis.participation.counts import OFFLINE_SHARE, ClientCounts
from fedtide.analysis.participation.imbalance import Imbalance, periods
from fedtide.analysis.participation.method import Method
from fedtide.analysis.participation.steps import ModelSteps
from fedtide_strategies.round import Floats, Mask

SKEWED = 0.15
"""With this much weight misplaced, and not by the chance of the draw, a run is never called unbiased."""


class Participation:
    def __init__(
        self,
        chunks: Iterable[Chunk],
        ids: Sequence[str],
        target: Floats,
        method: Method,
        rounds: int,
        cycle: int | None,
        *,
        excused: Mask | None = None,
        statistics: bool = False,
    ) -> None:
        """`target` is the mean over the rounds. `bias_among_counted` leaves out the `excused` clients.

        `statistics` says that the model has buffers that take the mean of each round's replies.
        """
        self.ids, self.method, self.cycle = ids, method, cycle
        memory, totals = method.traits.memory, _Totals(method, target, rounds, cycle)
        self.counts, bias_test = ClientCounts(target), totals.bias_test
        first = method.first_round
        self.statistics = _Statistics(target, rounds - first + 1, cycle) if statistics else None
        for chunk in (own.since(first) for own in chunks if own.rounds[-1] >= first):
            self.counts.add(chunk)
            totals.add(chunk)
            if self.statistics:
                self.statistics.add(chunk)

        self.target = totals.targets / totals.targets.sum() if totals.targets.any() else target
        """Each client's target weight, averaged over the steps in proportion to their size."""
        self.realised = totals.influence / float(totals.influence.sum() or 1)
        """Each client's share of all the influence on the model. All are 0 if the ledger does not tell."""
        self.latest = latest if (latest := bias_test.latest()).any() else self.realised
        """The same for the last quarter of the run."""
        self.replied = totals.replies / float(totals.replies.sum() or 1)
        """Its share of the weights q on replies, without remembered updates, local steps or step sizes."""
        self.misplaced = float((self.realised - self.target).clip(0).sum())
        """The share of all influence that went to clients beyond their targets."""
        shares = self.realised if method.shares_from else self.replied
        self.starved = self.counts.starved(shares, self.replied, self.target, cycle)
        self.bias = bias_test.bias(target, target > 0)
        counted = self.counts.counted > 0
        self.bias_among_counted = bias_test.bias(target, counted if excused is None else counted & ~excused)
        """The part of the bias that another weighting could remove."""
        shortest, of_influence = totals.model.longest_span, totals.of_influence
        self.normalised_imbalance = _from(shortest, of_influence.normalised_values())
        scaled = memory or method.leaves_places_empty
        self.imbalance = self.normalised_imbalance if scaled else _from(shortest, of_influence.values())
        self.imbalance_of_replies = totals.of_replies.normalised_values() or self.normalised_imbalance
        """The imbalance that memory has to make up for."""
        self.cohort = totals.count / max(totals.steps, 1)
        """The mean number of replies in a step that had any."""
        self.effective_cohort = totals.mass**2 / (totals.steps * totals.squares) if totals.steps else 0.0
        """How many equally weighted replies would give a step as little noise."""
        self.speed_up = 1 / totals.largest_squares if totals.steps else 0.0
        """1/ρ², from the step with the largest Σ q²."""
        self.skewed = self.misplaced > SKEWED and not self._is_chance(totals.steps)
        if memory and self.skewed and self.counts.all_take_part:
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
        shortest = 1 if self.method.traits.holds else min(self.normalised_imbalance)
        return by_period[-1] <= NEGLIGIBLE + margin * by_period[0] * shortest / max(steps, 1)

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
        traits = self.method.traits
        corrected = traits.memory or traits.holds or traits.amplification > 1
        return not corrected and (self.follows_cycle or bool(self.uneven_interval))

    @property
    def uneven_interval(self) -> int | None:
        """The longest P over which the weights are far more uneven than independent rounds would give."""
        first, counts = self.imbalance_of_replies.get(1, np.inf), self.counts
        busy = counts.busy_rounds / counts.rounds
        uneven = [
            period
            for period, imbalance in self.imbalance_of_replies.items()
            if imbalance - self.bias.lasting > max(0.5, 3 * first / (1 + (period - 1) * busy))
        ]
        return max((period for period in uneven if period <= counts.rounds / 8), default=None)


def _from(shortest: int, by_period: dict[int, float]) -> dict[int, float]:
    return {period: value for period, value in by_period.items() if period >= shortest}


def _relative_to(mean_target: Floats, weights: Floats, target: Floats) -> Floats:
    """Weights that are as far from the run's mean target as these are from the target of their own rounds."""
    shift = mean_target - target
    return weights + np.outer(weights.sum(1), shift) if shift.any() else weights


class _Statistics:
    """Each client's weight in buffers such as BatchNorm's, for which a round weighs its replies by p."""

    def __init__(self, target: Floats, rounds: int, cycle: int | None) -> None:
        self._target, self._test = target, BiasTest(rounds, cycle, len(target))
        self._total = np.zeros(len(target))

    def add(self, chunk: Chunk) -> None:
        weights = chunk.counted * chunk.interval.target
        weights /= weights.sum(1, keepdims=True).clip(1e-300)
        weights = _relative_to(self._target, weights, chunk.interval.target)
        self._test.add(weights)
        self._total += weights.sum(0)

    @property
    def biased(self) -> bool:
        return bool(self._test.bias(self._target, self._target > 0).found)

    @property
    def misplaced(self) -> float:
        return float((self._total / (self._total.sum() or 1) - self._target).clip(0).sum())


class _Totals:
    def __init__(self, method: Method, target: Floats, rounds: int, cycle: int | None) -> None:
        held, first, clients = method.traits.holds, method.first_round, len(target)
        self._target, self._shares_from = target, method.shares_from or rounds + 1
        self._replies_differ = bool(method.traits.memory) or self._shares_from > first
        steps = method.windows if held else rounds - first + 1
        lengths = periods(steps, () if held else (cycle, method.period))
        rounds_a_step = (method.last_window_end - first + 1) / steps if held and steps else 1
        tested = steps if held else rounds - self._shares_from + 1
        self.model = ModelSteps(method, clients)
        self.bias_test = BiasTest(tested, None if held else cycle, clients)
        self.of_influence, self.of_replies = (Imbalance(lengths, target, rounds_a_step) for _ in range(2))
        self.influence, self.replies, self.targets = np.zeros((3, clients))
        self.steps = self.count = 0
        self.mass = self.squares = self.largest_squares = 0.0

    def add(self, chunk: Chunk) -> None:
        target = chunk.interval.target
        if len(replies := self.model.replies(chunk)):
            self._add_replies(replies)
            if self._replies_differ:
                self.of_replies.add(_relative_to(self._target, replies, target))
        if chunk.rounds[-1] >= self._shares_from:
            for sizes, weights in self.model.influence(chunk.since(self._shares_from)):
                self.influence += (moved := np.einsum("t,tn->n", sizes, weights))
                self.targets += moved.sum() * target
                self.bias_test.add(relative := _relative_to(self._target, weights, target))
                self.of_influence.add(relative)

    def _add_replies(self, replies: Floats) -> None:
        self.replies += replies.sum(0)
        squares = np.einsum("tn,tn->t", replies, replies)
        self.steps += int(np.count_nonzero(squares))
        self.count += int(np.count_nonzero(replies != 0))
        self.mass += float(replies.sum())
        self.squares += float(squares.sum())
        self.largest_squares = max(self.largest_squares, float(squares.max()))
