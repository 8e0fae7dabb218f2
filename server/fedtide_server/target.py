"""Each client's weight in the objective."""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedtide_strategies.round import Floats, Indices, Mask
from fedtide_strategies.stages.robust.bounds import top_share, winsorised

Target = Literal["uniform", "examples"] | Sequence[float]

TOLERATED_SHARE = 0.05
"""The share of the objective that may be absent without stopping the rounds, or making a run incomplete."""
CLAIMABLE = 0.25
"""By their numbers of examples, attackers can get this part of the way from equal shares to a half."""


def target_weights(
    target: Target, examples: Floats | Indices, excluded: Mask | None = None, attackers: int = 0
) -> Floats:
    """p, summing to 1. Under "examples", a client that has not reported yet counts as average."""
    if not isinstance(target, str):
        weights = np.array(target, np.float64)
    elif target == "examples" and examples.any():
        known = winsorised(examples[examples > 0].astype(np.float64), attackers)
        weights = np.where(examples > 0, examples, known.mean())
    else:
        weights = np.ones(len(examples))
    if excluded is not None:
        weights[excluded] = 0
    if attackers and isinstance(target, str) and weights.any():
        weights = _capped(weights, attackers)
    return weights / (float(weights.sum()) or 1.0)


def _capped(counts: Floats, attackers: int) -> Floats:
    """With the highest cap under which no f clients can claim much more than f equal shares."""
    equal = attackers / np.count_nonzero(counts)
    most, low, high = equal + max(0.0, 0.5 - equal) * CLAIMABLE, counts[counts > 0].min(), counts.max()
    if top_share(counts, attackers) <= most:
        return counts
    while high > 1.000001 * low:
        cap = np.sqrt(low * high)
        low, high = (cap, high) if top_share(counts.clip(max=cap), attackers) <= most else (low, cap)
    return counts.clip(max=low)


def with_added(target: Target, weight: float | None, count: int = 1) -> Target:
    """The target with more clients. A weight is for a target that is a list, and by default its mean."""
    if isinstance(target, str):
        return target
    return [*target, *[float(np.mean(target)) if weight is None else weight] * count]


def digest_of(target: Floats, clients: Sequence[int]) -> str:
    """Of these clients and their weights relative to each other."""
    weights = target[clients]
    shares = (weights / weights.sum()).astype(np.float32)  # A client outside them changes the last bits.
    return hashlib.sha256(np.array(clients, np.int64).tobytes() + shares.tobytes()).hexdigest()[:16]
