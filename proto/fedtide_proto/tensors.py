"""Tensors as Flower Arrays of raw bytes. Flower's own encoding copies more and has no bfloat16."""

import warnings
from math import prod

import torch
from flwr.app import Array
from torch import Tensor

from fedtide_proto import limits
from fedtide_proto.errors import MalformedError

RAW = "raw"

_DTYPES = {
    name: getattr(torch, name)
    for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}

# Decoded tensors are views of the received bytes, and nothing writes to them.
warnings.filterwarnings("ignore", message="The given buffer is not writable", module=__name__)


def to_array(tensor: Tensor) -> Array:
    flat = tensor.detach().cpu().contiguous()
    # Not view(-1): a single element counts as contiguous whatever its stride.
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().tobytes()
    return Array(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), RAW, data)


def to_tensor(array: Array) -> Tensor:
    """A read-only view of the array's bytes."""
    dtype = _DTYPES.get(array.dtype)
    if array.stype != RAW or dtype is None:
        raise MalformedError(f"unknown tensor encoding {array.stype!r:.40} of {array.dtype!r:.40}")
    if prod(array.shape) * dtype.itemsize != len(array.data):
        raise MalformedError(f"{len(array.data)} bytes are not {array.dtype}{list(array.shape)}")
    if dtype == torch.bool and array.data.translate(None, b"\0\1"):
        raise MalformedError("a bool is neither 0 nor 1")
    if not array.data:
        if prod(filter(None, array.shape)) > limits.PARCEL_BYTES:
            raise MalformedError(f"the empty shape {list(array.shape)} is too large")
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(array.data, dtype=dtype).view(array.shape)
