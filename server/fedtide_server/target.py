"""Each client's weight in the objective."""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedtide_strategies.round import Floats, Indices, Mask

Target = Literal["uniform", "examples"] | Sequence[float]

TOLERATED_SHARE = 0.05
"""The share of the objective that may be absent without stopping the rounds, or making a run incomplete."""


def target_weights(target: Target, examples: Floats | Indices, excluded: Mask | None = None) -> Floats:
    """p, summing to 1. Under "examples", a client that has not reported yet counts as average."""
    if not isinstance(target, str):
        weights = np.array(target, np.float64)
    elif target == "examples" and examples.any():
        weights = np.where(examples > 0, examples, examples[examples > 0].mean(dtype=np.float64))
    else:
        weights = np.ones(len(examples))
    if excluded is not None:
        weights[excluded] = 0
    return weights / (float(weights.sum()) or 1.0)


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
