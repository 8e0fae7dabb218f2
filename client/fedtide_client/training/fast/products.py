"""Gives torch's matrix products to oneDNN on processors where that is faster.

Torch multiplies with MKL, which leaves AMD's AVX-512 unused. It calls oneDNN, which is then twice as fast,
only if that may round to bfloat16. oneDNN does so on Intel's AMX alone, and elsewhere stays in float32.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from fedtide_client.model.local_model import LocalModel

BREAK_EVEN = 2**21
"""The multiplications at which a product gains as much from oneDNN as its longer call costs."""
LARGE_KERNEL = 2**13


def gains_from_products(model: LocalModel, rows: int, positions: int = 1) -> bool:
    """Estimate it for batches of so many rows, each a sequence of so many `positions`."""
    if model.device.type != "cpu" or model.input_dtype != torch.float32:
        return False
    saved = 0.0
    for layer in model.module.modules():
        calls = positions if isinstance(layer, nn.RNNBase | nn.RNNCellBase) else 1
        for weight in () if isinstance(layer, nn.LSTM | nn.Embedding) else layer.parameters(recurse=False):
            if weight.ndim == 2:
                saved += weight.numel() * rows * positions - calls * BREAK_EVEN
            elif (
                weight.ndim == 4 and weight.numel() >= LARGE_KERNEL
            ):  # The Fourier transform is all products.
                saved = math.inf
    return saved > 0 and _is_faster()


def fast_products(wanted: bool) -> AbstractContextManager[None]:
    """The setting is the whole process's, so it must not be used beside a thread that computes."""
    return _through_onednn() if wanted else nullcontext()


@contextmanager
def _through_onednn() -> Iterator[None]:
    mkldnn: Any = torch.backends.mkldnn
    before, mkldnn.matmul.fp32_precision = mkldnn.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        mkldnn.matmul.fp32_precision = before


@cache
def _is_faster() -> bool:
    features = torch.cpu.get_capabilities()
    if "AMD" not in str(features.get("cpu_name")) or features.get("amx_bf16"):
        return False
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and keeps_every_digit()


def keeps_every_digit() -> bool:
    """Check, on values that bfloat16 would round, that this oneDNN and this processor still do not."""
    values = torch.full((2, 256, 256), 1 + 2**-20, dtype=torch.float32)
    ones = torch.eye(256, dtype=torch.float32).repeat(2, 1, 1)
    with _through_onednn():
        products = values @ ones, ones.mT @ values, values[0, :16] @ ones[0].T
    return all(bool((product == 1 + 2**-20).all()) for product in products)
