"""Tensors as Flower Arrays of raw bytes. Flower's own encoding copies more and has no bfloat16."""

import warnings
from math import prod

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

from fedtide_proto import flower, limits
from fedtide_proto.errors import MalformedError

RAW = "raw"

_DTYPES = {
    name: getattr(torch, name)
    for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# Decoded tensors are views of the received bytes, and nothing writes to them.
warnings.filterwarnings("ignore", message="The given buffer is not writable", module=__name__)


def to_array(tensor: Tensor) -> Array:
    """It shares the tensor's memory, so the tensor must not be written to afterwards."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no bfloat16.
    data = plain.numpy(force=True).ravel().view(np.uint8).data
    return flower.array(_NAMES[tensor.dtype], tuple(tensor.shape), RAW, data)


def to_tensor(array: Array) -> Tensor:
    """A read-only view of the array's bytes."""
    dtype = _DTYPES.get(array.dtype)
    if array.stype != RAW or dtype is None:
        raise MalformedError(f"unknown tensor encoding {array.stype!r:.40} of {array.dtype!r:.40}")
    if prod(array.shape) * dtype.itemsize != len(array.data):
        raise MalformedError(f"{len(array.data)} bytes are not {array.dtype}{list(array.shape)}")
    if dtype == torch.bool and bytes(array.data).translate(None, b"\0\1"):
        raise MalformedError("a bool is neither 0 nor 1")
    if not array.data:
        if prod(filter(None, array.shape)) > limits.PARCEL_BYTES:
            raise MalformedError(f"the empty shape {list(array.shape)} is too large")
        return torch.empty(array.shape, dtype=dtype)
    flat = torch.frombuffer(array.data, dtype=dtype)
    return flat if len(array.shape) == 1 else flat.view(array.shape)
