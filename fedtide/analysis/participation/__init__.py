"""Whom the model learnt from, measured in one reading of the rounds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedtide.analysis.participation.bias import Bias, Parts
from fedtide.analysis.participation.chunks import Stretch
from fedtide.analysis.participation.counts import Turns
from fedtide.analysis.participation.effective_weights import Influence, Steps, UpdateRule
from fedtide.analysis.participation.imbalance import Imbalance, periods
from fedtide_strategies.round import Floats

AWAY = 0.1
"""A cycle matters when it keeps this share of the objective offline while others train."""


@dataclass(frozen=True)
class Participation:
    ids: Sequence[str]
    method: UpdateRule
    cycle: int | None
    turns: Turns
    target: Floats
    realised: Floats
    """Each client's share of all the weight that moved the model, with remembered updates counted in."""
    replied: Floats
    """Its share of the weights q on replies, which is the same unless the method has memory."""
    starved: dict[int, str]
    bias: Bias
    bias_among_heard: Bias
    """Among the clients that were ever counted: the part that another weighting could remove."""
    imbalance: dict[int, float]
    """By P, in rounds."""
    imbalance_of_replies: dict[int, float]
    """Of q alone, scaled to sum to 1: what memory has to make up for."""
    skew: dict[int, float]
    """The imbalance of weights scaled to sum to 1."""
    cohort: float
    """The mean number of replies in a step that had any."""
    effective_cohort: float
    """How many equally weighted replies would give a step as little noise."""
    speed_up: float
    """1/ρ², from the step with the largest Σ q²."""

    @property
    def misplaced(self) -> float:
        """The share of all weight that went to clients beyond their targets."""
        return float((self.realised - self.target).clip(0).sum())

    @property
    def staleness(self) -> float | None:
        """The mean age in rounds of a client's latest update, weighted by the objective."""
        heard = (self.turns.counted > 0) & (self.target > 0)
        return (
            float(np.average(self.turns.staleness[heard], weights=self.target[heard]))
            if heard.any()
            else None
        )

    @property
    def follows_cycle(self) -> bool:
        """Whether the cycle changes who is online. Nights that everybody shares do not."""
        return bool(self.cycle) and self.turns.share_away > AWAY

    @property
    def spells(self) -> int | None:
        """The longest P over which weights stay lopsided far beyond what independent rounds would give."""
        first, busy = self.skew.get(1, np.inf), self.turns.busy_rounds / self.turns.rounds
        lopsided = [
            period
            for period, skew in self.skew.items()
            if skew - self.bias.lasting > max(0.5, 3 * first / (1 + (period - 1) * busy))
        ]
        return max((period for period in lopsided if period <= self.turns.rounds / 8), default=None)


def measure(
    stretches: Iterable[Stretch],
    ids: Sequence[str],
    target: Floats,
    method: UpdateRule,
    rounds: int,
    cycle: int | None,
    period: int | None = None,
    windows: int = 0,
) -> Participation:
    """`period` is the strategy's own, and `windows` is how many it has closed since the warm-up."""
    held, span = method.holds_model, rounds - method.first_round + 1
    steps = windows if held else span
    rounds_a_step = (method.last_window_end - method.first_round + 1) / windows if held and windows else 1
    lengths = periods(steps, () if held else (cycle, period))
    influence, turns = Influence(method, target), Turns(target)
    parts, totals = Parts(steps, None if held else cycle, len(ids)), _Totals(method, len(ids))
    effective = Imbalance(lengths, target)
    replies = Imbalance(lengths, target) if method.memory else effective
    for whole in stretches:
        if whole.rounds[-1] < method.first_round:
            continue
        stretch = whole.since(method.first_round)
        turns.add(stretch)
        taken = influence.steps(stretch)
        if len(taken.rounds):
            totals.add(taken)
            parts.add(taken.effective)
            effective.add(taken.effective)
            if method.memory:
                replies.add(taken.replies)

    def by_rounds(values: dict[int, float]) -> dict[int, float]:
        return {round(length * rounds_a_step): value for length, value in values.items()}

    realised, taken_steps = _shares(totals.effective), max(totals.steps, 1)
    return Participation(
        ids,
        method,
        cycle,
        turns,
        target,
        realised,
        _shares(totals.replies),
        turns.starved(realised, cycle),
        parts.bias(target, target > 0),
        parts.bias(target, turns.counted > 0),
        by_rounds(effective.values()),
        by_rounds(replies.skews()),
        by_rounds(effective.skews()),
        cohort=totals.count / taken_steps,
        effective_cohort=totals.mass**2 / (taken_steps * totals.squares) if totals.squares else 0.0,
        speed_up=1 / totals.largest_squares if totals.squares else 0.0,
    )


class _Totals:
    def __init__(self, method: UpdateRule, clients: int) -> None:
        self._method = method
        self.effective, self.replies = np.zeros((2, clients))
        self.steps = self.count = 0
        self.mass = self.squares = self.largest_squares = 0.0

    def add(self, steps: Steps) -> None:
        # An unfinished last window has not been amplified.
        gain = np.where(steps.rounds <= self._method.last_window_end, self._method.amplification, 1.0)
        self.effective += np.einsum("t,tn->n", gain, steps.effective)
        self.replies += np.einsum("t,tn->n", gain, steps.replies)
        squares = np.einsum("tn,tn->t", steps.replies, steps.replies)
        self.steps += int(np.count_nonzero(squares))
        self.count += int(np.count_nonzero(steps.replies != 0))
        self.mass += float(steps.replies.sum())
        self.squares += float(squares.sum())
        self.largest_squares = max(self.largest_squares, float(squares.max()))


def _shares(weights: Floats) -> Floats:
    return weights / float(weights.sum() or 1)
