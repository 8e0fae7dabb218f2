"""The (ε, δ) of a Gaussian mechanism, exactly (Balle and Wang, 2018, arXiv 1805.06530).

A whole run with correlated noise is one such mechanism, with μ = sensitivity / the noise's deviation.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import log_ndtr

from fedtide_strategies.privacy.noise import CorrelatedNoise, TurnBounds, fit
from fedtide_strategies.round import Floats


@dataclass(frozen=True)
class Mechanism:
    """All that decides a run's guarantee. Neighbouring runs differ by zeroing one client's updates."""

    limits: TurnBounds
    noise: CorrelatedNoise
    deviation: float
    """Of the independent noise z, in clip norms."""

    @classmethod
    def calibrated(cls, limits: TurnBounds, epsilon: float, delta: float) -> Self:
        noise = fit(limits)
        # The margin is for the rounding of clipped updates, and of this very arithmetic.
        return cls(limits, noise, float(noise.sensitivities(limits)[-1]) / mu_of(epsilon, delta) * (1 + 1e-6))

    def epsilon_after(self, rounds: int, delta: float) -> float:
        """For a client that has taken every turn that it may."""
        return epsilon_of(float(self._sensitivities[rounds - 1]) / self.deviation, delta) if rounds else 0.0

    def noise_in_model(self, rounds: int, divisors: Mapping[int, float]) -> float:
        """The deviation of each coordinate of the sum of these rounds, in clip norms.

        Each round is divided by the latest of `divisors`, which are by round.
        """
        remaining, effects, later = self.noise.remaining(rounds), np.zeros(rounds), 0.0
        end = rounds
        for first in sorted(divisors, reverse=True):
            effects[:end] += (1 / divisors[first] - later) * remaining[:end][::-1]
            end, later = first - 1, 1 / divisors[first]
        return self.deviation * float(np.linalg.norm(effects))

    def to_json(self) -> dict[str, Any]:
        noise = {name: list(values) for name, values in vars(self.noise).items()}
        return {**self.limits._asdict(), **noise, "deviation": self.deviation}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        limits = TurnBounds(*(stored[name] for name in TurnBounds._fields))
        return cls(
            limits, CorrelatedNoise(tuple(stored["decays"]), tuple(stored["scales"])), stored["deviation"]
        )

    @cached_property
    def _sensitivities(self) -> Floats:
        return self.noise.sensitivities(self.limits)


def delta_of(mu: float, epsilon: float) -> float:
    """δ = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ)."""
    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return -math.exp(first) * math.expm1(min(0.0, second - first))


def epsilon_of(mu: float, delta: float) -> float:
    """The smallest ε that holds, never rounded down."""
    if not mu or delta_of(mu, 0.0) <= delta:
        return 0.0
    return _boundary(lambda epsilon: delta_of(mu, epsilon) <= delta)[1]


def mu_of(epsilon: float, delta: float) -> float:
    """The largest μ that gives (ε, δ), never rounded up."""
    return _boundary(lambda mu: delta_of(mu, epsilon) > delta)[0]


def _boundary(beyond: Callable[[float], bool]) -> tuple[float, float]:
    """Two close positive numbers, of which only the second is `beyond`. A root could be on either side."""
    low, high = 0.0, 1.0
    while not beyond(high):
        low, high = high, 2 * high
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if beyond(middle) else (middle, high)
    return low, high
