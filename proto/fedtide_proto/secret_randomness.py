"""Random numbers that no seed decides, for privacy noise and DP-SGD's batches.

Floating-point noise takes only some values. Whoever sees a noisy number can test whether it is one of them,
and so whether anything was added to it (Mironov, 2012). `normal` and `rounded` together prevent that.
"""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 2**13
"""Noise is made a block at a time, which stays in the processor's cache."""
_GPU_BLOCK = 2**20
_CPU = torch.device("cpu")
_KEPT_BITS = 30
"""Below the noise's deviation. The noise is a million times finer than that."""


def uniform(count: int, device: torch.device = _CPU) -> Tensor:
    """Float64 values that lie strictly between 0 and 1, and symmetrically about a half.

    The bits come from AES on the CPU, since a GPU's own generator can be predicted.
    """
    # The operating system gives the key. Asking it for all the bytes would take five times as long.
    stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    bits = np.frombuffer(stream.update(bytes(8 * count)), np.uint64) >> np.uint64(12)
    whole = torch.from_numpy(bits.view(np.int64))
    whole = (whole.pin_memory() if device.type == "cuda" else whole).to(device, non_blocking=True)
    return whole.double().add_(0.5).mul_(2.0**-52)


def normal(count: int, deviation: float) -> Tensor:
    """Float64 values from a normal distribution with mean 0, on torch's default device.

    Each is the sum of four draws, which cannot be traced back to their bits (Holohan and Braghin, 2021).
    """
    values = torch.empty(count, dtype=torch.float64)
    for block in values.split(_BLOCK if values.is_cpu else _GPU_BLOCK):
        draws = (
            uniform(4 * len(block), values.device).mul_(2).sub_(1).erfinv_()
        )  # Each has a variance of a half.
        torch.sum(draws.view(4, len(block)), 0, out=block)
    return values.mul_(deviation / math.sqrt(2))


def rounded(noisy: Tensor, deviation: float) -> Tensor:
    """Round a noisy sum in place, so that its last bits do not show what it holds (Haney et al., 2022)."""
    unit = 2.0 ** (math.frexp(deviation)[1] - _KEPT_BITS)
    return noisy.div_(unit).round_().mul_(unit)
