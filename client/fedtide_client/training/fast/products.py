"""Gives torch's matrix products to oneDNN on processors where that is faster.

Torch multiplies with MKL, which leaves AMD's AVX-512 unused. It calls oneDNN, which is then twice as fast,
only if that may round to bfloat16. oneDNN does so on Intel's AMX alone, and elsewhere stays in float32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn

from fedtide_client.model.local_model import LocalModel

LARGE_MATRIX = 2**13
"""With no weight of this size, a model would gain less than oneDNN's longer calls cost."""


def gains_from_products(model: LocalModel) -> bool:
    if model.device.type != "cpu" or model.input_dtype != torch.float32:
        return False
    layers = (layer for layer in model.module.modules() if not isinstance(layer, nn.LSTM | nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return any(weight.ndim > 1 and weight.numel() >= LARGE_MATRIX for weight in weights) and _is_faster()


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
