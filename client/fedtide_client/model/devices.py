"""Chooses the device on which a model computes, and puts the model there."""

import logging

import torch
from torch import nn

from fedtide_client.seeding import CPU
from fedtide_proto.errors import InputError

log = logging.getLogger("fedtide")


def choose_device(name: str) -> torch.device:
    """It also becomes current, so that a plain "cuda" in the task's code means this one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, colon, index = name.lower().partition(":")
    if kind == "cpu" and not colon:
        return CPU
    if kind == "mps" and not colon:
        if not torch.backends.mps.is_available():
            raise InputError("Device 'mps' is missing: torch sees no Apple GPU here. Use 'auto' or 'cpu'.")
        return torch.device("mps", 0)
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
    device = torch.device("cuda", int(index) if colon else torch.cuda.current_device())
    torch.cuda.set_device(device)
    return device


def announce_device(name: str) -> torch.device:
    """Choose the device and log it, with the reason if `auto` has fallen back to the CPU."""
    device, detail = choose_device(name), ""
    if device.type == "cuda":
        detail = f" ({torch.cuda.get_device_name(device)})"
    elif device == CPU and name == "auto":
        detail = ", since torch sees no GPU" if torch.backends.cuda.is_built() else ", since torch lacks CUDA"
    log.info("Computing on %s%s.", device, detail)
    return device


def place(model: nn.Module, device: torch.device) -> torch.device:
    """Move the model to `device`, unless a `device_map` has placed it. Return where its inputs go."""
    tensors = (*model.parameters(), *model.buffers())
    if any(tensor.is_meta for tensor in tensors):
        raise InputError(
            "Some of the model's tensors are on the meta device, as when a `device_map` offloads them to the "
            "CPU or the disk. Give it enough GPU memory, for example by loading it in 4 bits."
        )
    gpus = [*dict.fromkeys(tensor.device for tensor in tensors if tensor.device != CPU)]
    if len(gpus) > 1 or (gpus and any(hasattr(part, "hf_device_map") for part in model.modules())):
        return gpus[0]
    # Hugging Face leaves no mark of a `device_map` that has only one device.
    if gpus and any(hasattr(part, "from_pretrained") for part in model.modules()):
        device = gpus[0]
    # Apple's GPU has no float64 and few sparse operations.
    if device.type == "mps" and any(t.dtype == torch.float64 or t.layout != torch.strided for t in tensors):
        device = CPU
    if any(tensor.device != device for tensor in tensors):
        model.to(device)
    return device
