"""Weighted values as 64-bit fixed-point words, whose sum is exact whatever the masks and the order.

Nothing is clipped to fit, so no range has to be guessed. The weights of a sum add up to at most 1.
A parameter's change takes one word. Buffers and metrics can be far larger, and take two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.secure_aggregation.summands import Summand

Words = NDArray[np.int64]

UNIT = 2.0**40
LARGEST_DELTA = 2.0**22
LARGEST_VALUE = 2.0**62


class Shape(NamedTuple):
    parameters: int
    buffers: int
    metrics: Sequence[str]

    @property
    def words(self) -> int:
        return self.parameters + 2 * (self.buffers + len(self.metrics)) + 1


def fits(summand: Summand) -> bool:
    """False also if any value is NaN."""
    wide = np.r_[summand.buffers, list(summand.metrics.values())]
    return bool(np.abs(summand.delta).max(initial=0) < LARGEST_DELTA and (np.abs(wide) < LARGEST_VALUE).all())


def encode(summand: Summand, weight: float, metrics: Sequence[str]) -> Words:
    """The delta is rounded toward zero, which keeps it within a clip norm. The last word is always 0."""
    delta = np.multiply(summand.delta, weight * UNIT, dtype=np.float64)
    wide = np.r_[summand.buffers, [summand.metrics[name] for name in metrics]].astype(np.float64)
    fraction, whole = np.modf(wide * weight)
    return np.concatenate([delta, whole, np.rint(fraction * UNIT), [0]], dtype=np.int64, casting="unsafe")


def decode(total: Words, weight: float, shape: Shape) -> Summand:
    """The weighted mean of summands whose weights add up to `weight`."""
    whole, fraction = total[shape.parameters : -1].reshape(2, -1)
    wide = (whole + fraction / UNIT) / weight
    metrics = dict(zip(shape.metrics, wide[shape.buffers :].tolist(), strict=True))
    return Summand(total[: shape.parameters] / (UNIT * weight), wide[: shape.buffers], metrics)
