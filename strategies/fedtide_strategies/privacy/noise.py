"""Buffered linear Toeplitz (BLT) noise for DP-FTRL (McMahan, Xu and Zhang, 2024, arXiv 2408.08868).

C is lower-triangular Toeplitz, with c₀ = 1 and c_t = Σ_j ω_j θ_j^(t−1). The rounds release x + C⁻¹z, where x
holds their sums and z is independent noise, so later noise takes most of the earlier noise back out. The
guarantee needs no random sampling of clients. Its only premise is `TurnBounds`, which the server enforces.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from fedtide_strategies.round import Floats

MOST_BUFFERS = 3
WORTH_A_BUFFER = 0.97
"""A buffer is as large as the model, so a further one must cut the error to this share."""


class TurnBounds(NamedTuple):
    """Over `rounds` rounds, no client takes more than `turns` turns, nor two less than `separation` apart."""

    rounds: int
    separation: int
    turns: int


@dataclass(frozen=True)
class CorrelatedNoise:
    """With no buffers, the noise of each round is independent."""

    decays: tuple[float, ...] = ()
    """θ."""
    scales: tuple[float, ...] = ()
    """ω."""

    @property
    def is_valid(self) -> bool:
        """Whether c is non-negative and never increases, which `sensitivities` relies on."""
        positive = all(0 < decay <= 1 for decay in self.decays) and all(scale > 0 for scale in self.scales)
        return positive and sum(self.scales) <= 1

    def sensitivities(self, limits: TurnBounds) -> Floats:
        """For the first 1, 2, … rounds: the most that one client can change Cx, in clip norms.

        The worst case is a client that starts in round 1 and takes each turn as early as it may.
        """
        if not self.is_valid:
            raise ValueError(f"The sensitivity of {self} is not known.")
        return _sensitivities(_coefficients(self.decays, self.scales, limits.rounds), limits)

    def error(self, limits: TurnBounds) -> float:
        """The deviation of the noise in the sum of all rounds, in clip norms, for μ = 1."""
        return _error(np.array(self.decays), self._inverse_decays, limits)

    def remaining(self, rounds: int) -> Floats:
        """How much of one round's z is in the sum of the noise after 1, 2, … rounds."""
        inverse = self._inverse_decays
        return _coefficients(inverse, _scales(inverse, np.array(self.decays)), rounds).cumsum()

    @property
    def _inverse_decays(self) -> Floats:
        """C⁻¹ has the same form, and its decays are the eigenvalues of the recurrence in `step`."""
        return np.linalg.eigvals(np.diag(self.decays) - np.array(self.scales)).real

    def step(self, buffers: Sequence[Tensor], fresh: Tensor) -> tuple[Tensor, list[Tensor]]:
        """e = z − Σ_j ω_j S_j, and the next buffers θ_j S_j + e. No buffers stand for zeros."""
        noise = fresh.clone()
        if not buffers:
            return noise, [fresh] * len(self.decays)
        for scale, buffer in zip(self.scales, buffers, strict=True):
            noise.sub_(buffer, alpha=scale)
        return noise, [noise.add(S, alpha=decay) for decay, S in zip(self.decays, buffers, strict=True)]


@cache
def fit(limits: TurnBounds) -> CorrelatedNoise:
    """The noise with the least error under these limits."""
    best = CorrelatedNoise()
    for buffers in range(1, MOST_BUFFERS + 1):
        found = _fit(buffers, limits)
        if not (found.is_valid and found.error(limits) < WORTH_A_BUFFER * best.error(limits)):
            break
        best = found
    return best


def _fit(buffers: int, limits: TurnBounds) -> CorrelatedNoise:
    def interlaced(free: Floats) -> tuple[Floats, Floats]:
        """1 > θ₁ > θ̂₁ > θ₂ > θ̂₂ > … > 0, which makes every ω positive."""
        falling = np.cumprod(expit(free))
        return falling[::2], falling[1::2]

    # The start spreads the buffers' memories evenly, on a log scale, from the separation down to one round.
    decays = np.exp(-1 / np.geomspace(min(limits.separation, limits.rounds) + 1, 1.5, 2 * buffers))
    ratios = decays / np.r_[1, decays[:-1]]
    found = minimize(
        lambda free: math.log(_error(*interlaced(free), limits)),
        np.log(ratios / (1 - ratios)),
        method="L-BFGS-B",
        bounds=[(-5, 20)] * (2 * buffers),
    )
    decays, inverse = interlaced(found.x)
    return CorrelatedNoise(tuple(decays.tolist()), tuple(_scales(decays, inverse).tolist()))


def _error(decays: Floats, inverse: Floats, limits: TurnBounds) -> float:
    forward = _coefficients(decays, _scales(decays, inverse), limits.rounds)
    backward = _coefficients(inverse, _scales(inverse, decays), limits.rounds)
    return float(_sensitivities(forward, limits)[-1] * np.sqrt(np.square(backward.cumsum()).sum()))


def _scales(decays: Floats, inverse: Floats) -> Floats:
    """ω_i = Π_j (θ_i − θ̂_j) / Π_{j≠i} (θ_i − θ_j)."""
    apart = decays[:, None] - decays + np.eye(len(decays))
    return np.asarray((decays[:, None] - inverse).prod(1) / apart.prod(1))


def _coefficients(decays: Sequence[float] | Floats, scales: Sequence[float] | Floats, rounds: int) -> Floats:
    coefficients = np.zeros(rounds)
    coefficients[0] = 1
    for decay, scale in zip(decays, scales, strict=True):
        coefficients[1:] += scale * decay ** np.arange(rounds - 1.0)
    return coefficients


def _sensitivities(coefficients: Floats, limits: TurnBounds) -> Floats:
    """The roots of the running sums of v_t², where v_t = Σ_{i<k} c_(t−ib)."""
    rounds, separation = limits.rounds, min(limits.separation, limits.rounds)
    unlimited = np.pad(coefficients, (0, -rounds % separation)).reshape(-1, separation).cumsum(0)
    column = unlimited.copy()
    column[limits.turns :] -= unlimited[: -limits.turns]
    return np.asarray(np.sqrt(np.square(column.ravel()[:rounds]).cumsum()))
