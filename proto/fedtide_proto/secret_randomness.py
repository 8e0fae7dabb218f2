"""Random numbers from the operating system, for privacy noise and DP-SGD's batches. No seed decides them."""

import os

import numpy as np
import torch
from torch import Tensor


def uniform(count: int) -> Tensor:
    """Float64 values that lie strictly between 0 and 1, and symmetrically about a half."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy(bits.astype(np.float64)).add_(0.5).mul_(2.0**-52)


def normal(count: int, deviation: float) -> Tensor:
    """Float64 values from a normal distribution with mean 0."""
    values = uniform(count)
    return torch.special.ndtri(values, out=values).mul_(deviation)  # type: ignore[no-any-return]
