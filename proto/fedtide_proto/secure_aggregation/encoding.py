"""Weighted values as 64-bit fixed-point words, whose sum is exact whatever the masks and the order.

Nothing is clipped to fit, so no range has to be guessed. The weights of a sum add up to at most 1.
A parameter's change takes one word. Buffers and metrics can be far larger, and take two. A metric takes
a third, for the weight of the clients that have a value for it, so that nobody has to say that it has none.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.secure_aggregation.summands import Summand

Words = NDArray[np.int64]

UNIT = 2.0**40
LARGEST_DELTA = 2.0**22
LARGEST_VALUE = 2.0**62
_ROUNDING = 1e-8
"""More than the error in a sum of weights."""


class Shape(NamedTuple):
    parameters: int
    buffers: int
    metrics: Sequence[str]

    @property
    def words(self) -> int:
        return self.parameters + 2 * self.buffers + 3 * len(self.metrics) + 1


def fits(summand: Summand) -> bool:
    """False also if any value is NaN. Any metric but the loss may be missing."""
    wide = np.r_[summand.buffers, summand.metrics.get("loss", 0.0)]
    return bool(np.abs(summand.delta).max(initial=0) < LARGEST_DELTA and (np.abs(wide) < LARGEST_VALUE).all())


def encode(summand: Summand, weight: float, metrics: Sequence[str]) -> Words:
    """The delta is rounded toward zero, which keeps it within a clip norm. The last word is always 0."""
    delta = np.multiply(summand.delta, weight * UNIT, dtype=np.float64)
    values = np.array([summand.metrics.get(name, math.nan) for name in metrics], np.float64)
    given = np.abs(values) < LARGEST_VALUE
    fraction, whole = np.modf(np.r_[summand.buffers, np.where(given, values, 0)] * weight)
    parts = delta, whole, np.rint(fraction * UNIT), np.rint(given * weight * UNIT), [0]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")


def decode(total: Words, weight: float, shape: Shape, weights: Iterable[float] = ()) -> Summand:
    """The weighted mean of summands whose `weights` add up to `weight`.

    A metric is the mean over those who have a value for it. It is left out if that may be a single client.
    """
    delta, wide, given = np.split(total[:-1], [shape.parameters, shape.words - len(shape.metrics) - 1])
    whole, fraction = wide.reshape(2, -1)
    sums, too_few, metrics = whole + fraction / UNIT, [0.0, *weights], {}
    for name, value, share in zip(shape.metrics, sums[shape.buffers :], given / UNIT, strict=True):
        if abs(share - weight) < _ROUNDING:
            metrics[name] = float(value / weight)
        elif all(abs(share - single) > _ROUNDING for single in too_few):
            metrics[name] = float(value / share)
    return Summand(delta / (UNIT * weight), sums[: shape.buffers] / weight, metrics)
