"""The parts of `auto`'s rule that do not depend on how it stores updates: the shares, η and λ."""

from typing import NamedTuple, Self

import numpy as np

from fedtide_strategies.round import Floats, Indices, Mask, Step, changed

LARGEST_STEP = 4.0
"""The limit of η."""
BOOST = 0.5
"""The limit of η f is 1 + BOOST × the share of the target that did not reply."""
LARGEST_FRESH_SHARE = 1 / 3
"""A sampled cohort also carries the shares of undrawn clients, up to this share of the target in all.
Stored updates carry the rest, which smooths out the sampling noise."""
LEAST_DECAY, LEAST_DECAY_OF_ADAM = 0.4, 0.05
"""The floor of λ in many dimensions. Adam's updates keep their length as the gradient shrinks."""
FIT_FORGETTING = 0.95


class Shares(NamedTuple):
    """How a round divides the target."""

    target: Floats
    """Among the clients that are represented now or have a stand-in."""
    present: Mask
    """Those that the round's updates represent."""
    absent: Floats
    """The part of each client's share that stored updates carry."""
    fresh: float
    """f."""
    size: float
    """η."""
    departed: Mask
    """Who has been away for far longer than ever before. Others will correct their stand-ins, and so those
    count as their full influence. These clients' count only for what is left of them."""

    @classmethod
    def of(
        cls, target: Floats, counted: Indices, present: Mask, has_stand_in: Mask, departed: Mask, fresh: float
    ) -> Self:
        """The cohort carries the shares of undrawn clients too, up to `fresh` in all."""
        target = target * (present | has_stand_in)
        target /= target.sum()
        absent = changed(target * has_stand_in, counted, 0)
        undrawn, room = absent * present, fresh - float(target[counted].sum())
        absent = absent - undrawn * min(1.0, max(0.0, room) / (float(undrawn.sum()) or 1.0))
        fresh, missing = max(1 - float(absent.sum()), 1e-12), float(changed(target, counted, 0).sum())
        return cls(target, present, absent, fresh, step_size(fresh, missing), departed)

    def refitted(self, fit: Floats, terms: Floats) -> Floats:
        """The terms are λ's numerator and denominator, the misalignment of stand-in and update, and 1."""
        share = float(self.target[self.present].sum())
        return np.asarray(FIT_FORGETTING**share * fit + share * terms)

    def decay(self, fit: Floats, step: Step) -> float:
        """λ: the least-squares fit, with a floor unless updates stay aligned with their stand-ins."""
        if fit[1] <= 0:
            return 1.0
        # Clients that are merely not drawn will soon correct their stand-ins, so those need no floor.
        away = float(self.absent[~self.present].sum() / (self.absent.sum() or 1.0))
        least = away * least_decay(step)
        return float(np.clip(fit[0] / fit[1], min(least, 4 * max(0.0, fit[2]) / (fit[3] or 1)), 1))


def step_size(fresh: float, missing: float) -> float:
    """η, from the share that the round's updates carry and the share that did not reply."""
    return min(LARGEST_STEP, (1 + BOOST * missing) / max(fresh, 1e-12))


def least_decay(step: Step) -> float:
    return LEAST_DECAY if step.plan.work.optimizer == "sgd" else LEAST_DECAY_OF_ADAM


def divide_or_zero(numerators: Floats, denominators: Floats) -> Floats:
    """The quotients, with 0 for a stored update of length 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))
