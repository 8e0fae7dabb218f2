"""Weighted values as 64-bit fixed-point words, whose sum is exact whatever the masks and the order.

Nothing is clipped to fit, so no range has to be guessed. The weights of a sum add up to at most 1.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int64]
Values = NDArray[np.floating]

UNIT = 2.0**40
LARGEST_DELTA = 2.0**22
LARGEST_VALUE = 2.0**62


class Summand(NamedTuple):
    """What one client adds to a sum, or the weighted mean of several."""

    delta: Values
    """The change of the parameters. Each takes one word."""
    buffers: Values
    """These and the metrics can be far larger, and take two words each."""
    metrics: Mapping[str, float]

    @property
    def fits(self) -> bool:
        """False also if any value is NaN."""
        wide = np.r_[self.buffers, list(self.metrics.values())]
        return bool(
            np.abs(self.delta).max(initial=0) < LARGEST_DELTA and (np.abs(wide) < LARGEST_VALUE).all()
        )


class Weight(NamedTuple):
    delta: float
    rest: float
    """Of the buffers and the metrics."""


class Shape(NamedTuple):
    parameters: int
    buffers: int
    metrics: Sequence[str]

    @property
    def words(self) -> int:
        return self.parameters + 2 * (self.buffers + len(self.metrics)) + 1


def encode(summand: Summand, weight: Weight, metrics: Sequence[str]) -> Words:
    """The delta is rounded toward zero, which keeps it within a clip norm. The last word is always 0."""
    delta = np.multiply(summand.delta, weight.delta * UNIT, dtype=np.float64)
    wide = np.r_[summand.buffers, [summand.metrics[name] for name in metrics]].astype(np.float64)
    fraction, whole = np.modf(wide * weight.rest)
    return np.concatenate([delta, whole, np.rint(fraction * UNIT), [0]], dtype=np.int64, casting="unsafe")


def decode(total: Words, weights: Sequence[Weight], shape: Shape) -> Summand:
    """The weighted mean of the summands that were encoded with these weights."""
    whole, fraction = total[shape.parameters : -1].reshape(2, -1)
    wide = (whole + fraction / UNIT) / sum(weight.rest for weight in weights)
    return Summand(
        total[: shape.parameters] / (UNIT * sum(weight.delta for weight in weights)),
        wide[: shape.buffers],
        dict(zip(shape.metrics, wide[shape.buffers :].tolist(), strict=True)),
    )
