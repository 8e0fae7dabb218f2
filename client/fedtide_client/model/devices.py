"""Chooses the device on which a model computes."""

import torch
from torch import nn

from fedtide_client.seeding import CPU
from fedtide_proto.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, colon, index = name.lower().partition(":")
    if kind == "cpu" and not colon:
        return CPU
    if kind == "mps" and not colon:
        if not torch.backends.mps.is_available():
            raise InputError("Device 'mps' is missing: torch sees no Apple GPU here. Use 'auto' or 'cpu'.")
        return torch.device("mps")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InputError(
            f"Unknown device {name!r}. Use 'auto', 'cpu', 'mps', 'cuda' or a numbered GPU such as 'cuda:1'."
        )
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"Device {name!r} is missing: torch sees {count} CUDA devices here. Use 'auto' or 'cpu'."
        )
    torch.cuda.init()
    # Otherwise cuDNN picks kernels that sum in a varying order, and a resumed run would differ.
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", int(index) if colon else torch.cuda.current_device())


def device_for(model: nn.Module, device: torch.device) -> torch.device:
    """Apple's GPU has no float64 and few sparse operations, so a model with such tensors stays on the CPU."""
    tensors = (*model.parameters(), *model.buffers())
    unsupported = any(tensor.dtype == torch.float64 or tensor.layout != torch.strided for tensor in tensors)
    return CPU if device.type == "mps" and unsupported else device
