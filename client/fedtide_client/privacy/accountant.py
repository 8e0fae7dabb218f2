"""The ε of DP-SGD's steps, by Opacus's Rényi accountant and by its tighter PRV one (Gopi et al., 2021).

Each gives an upper bound, so the smaller of the two holds. The PRV accountant is put together from its parts
here, since most of its work can then be kept from one round to the next.
"""

import math
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from opacus.accountants.analysis import prv
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent

from fedtide_proto.errors import InputError

ORDERS = [1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512]

_MOST_NOISE = 1e6
_MOST_POINTS = 2**19
"""Of the PRV accountant's grid. Its time and memory grow with them."""
_SMALLEST_DELTA = 1e-10
_LARGEST_LOSS = 300
"""Beyond these two, rounding and overflow would spoil the PRV accountant's bound."""


class Mechanism(NamedTuple):
    noise_multiplier: float
    sample_rate: float


History = Mapping[Mechanism, int]
"""How often each kind of step was taken."""


def renyi_epsilon(history: History, delta: float) -> float:
    if not history:
        return 0.0
    divergences = sum(_divergence(step) * times for step, times in history.items())
    with warnings.catch_warnings(action="ignore"):  # The bound also holds at the first or the last order.
        return max(0.0, float(get_privacy_spent(orders=ORDERS, rdp=divergences, delta=delta)[0]))


def tight_epsilon(history: History, delta: float) -> float:
    return min(renyi_epsilon(history, delta), _prv_epsilon(tuple(sorted(history.items())), delta))


def quick_epsilon(history: History, delta: float) -> float:
    """Like `tight_epsilon`, but it counts up to an eighth more steps, and so is seldom computed anew."""
    more = tuple((step, _rounded_up(times, bits=4)) for step, times in sorted(history.items()))
    return min(renyi_epsilon(history, delta), _prv_epsilon(more, delta))


@lru_cache(4096)
def noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int, *, renyi: bool) -> float:
    """Find the noise with which these steps spend just under the budget."""
    accountant = renyi_epsilon if renyi else tight_epsilon

    def spent(noise: float) -> float:
        return accountant({Mechanism(noise, sample_rate): steps}, delta)

    low, high = 0.0, 20.0 if renyi else noise_multiplier(epsilon, delta, sample_rate, steps, renyi=True)
    while (found := spent(high)) > (budget := epsilon * (1 - 1e-9)):
        if (high := 2 * high) > _MOST_NOISE:
            raise InputError(f"No noise gives so small an ε. Raise privacy.epsilon = {epsilon:g}.")
    while budget - found > epsilon / 500 and high - low > 1e-6 * high:
        # The PRV accountant is slower, and its answer is near the Rényi one.
        middle = (low + high) / 2 if renyi or low else 0.9 * high
        if (there := spent(middle)) < budget:
            high, found = middle, there
        else:
            low = middle
    return high


@lru_cache(4096)
def _divergence(step: Mechanism) -> NDArray[np.float64]:
    noise, rate = step
    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS))


@lru_cache(2**14)
def _prv_epsilon(history: tuple[tuple[Mechanism, int], ...], delta: float) -> float:
    """Infinity where it cannot be computed."""
    if not history or delta < _SMALLEST_DELTA:
        return math.inf
    # A grid that is fine enough for more steps is fine enough for these.
    most = tuple((step, _rounded_up(times, bits=1)) for step, times in history)
    try:
        with warnings.catch_warnings(action="ignore"):
            variables, error = _discretised(most, delta)
            composed = prv.compose_heterogeneous(variables, [times for _, times in history])
            epsilon = float(composed.compute_epsilon(delta, delta / 1000, error)[2])
    except (OverflowError, RuntimeError, ValueError):  # Opacus's checks of its arithmetic raise the last two.
        return math.inf
    return epsilon if epsilon > 0 else math.inf


@lru_cache(32)
def _discretised(history: tuple[tuple[Mechanism, int], ...], delta: float) -> tuple[list[Any], float]:
    """Each step's privacy loss on the grid that PRVAccountant would choose, and the grid's error in ε."""
    steps, slack = sum(times for _, times in history), delta / 1000
    singly = (renyi_epsilon({step: 1}, slack / (8 * steps)) for step, _ in history)
    edge = 3 + max(renyi_epsilon(dict(history), slack / 4), *singly)
    if edge > _LARGEST_LOSS:
        raise OverflowError
    growth = math.sqrt(steps * math.log(12 / slack) / 2)
    error = max(0.01, renyi_epsilon(dict(history), delta) / 200, 2 * edge * growth / _MOST_POINTS)
    if error >= 1:  # The edge is safe only below that.
        raise OverflowError
    domain = prv.Domain.create_aligned(-edge, edge, error / growth)
    losses = (prv.PoissonSubsampledGaussianPRV(rate, noise) for (noise, rate), _ in history)
    cut = (prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max) for loss in losses)
    return [prv.discretize(loss, domain) for loss in cut], error


def _rounded_up(number: int, bits: int) -> int:
    """The next number that has at most this many significant bits."""
    unit = 1 << max(0, number.bit_length() - bits)
    return -(-number // unit) * unit
