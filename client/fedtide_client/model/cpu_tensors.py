"""Lets code that was written on the CPU run on a GPU, although it holds CPU tensors or calls NumPy."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedtide_client.data.batches import move
from fedtide_client.data.nested import tensors_in


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Wrap a model, a loss or a metric. It runs as it is until it first fails, so most pay nothing."""
    if device.type == "cpu":
        return function
    moves = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal moves
        if not moves:
            try:
                return function(*args, **kwargs)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (RuntimeError, TypeError):  # Its text differs by operation. Any other cause comes again.
                pass
        with _Moving():
            result = function(*args, **kwargs)
        moves = True
        return result

    return call


class _Moving(TorchFunctionMode):
    """Repeats a call that has refused tensors on several devices, with all of them on the first GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            args = args[0].cpu(), *args[1:]
        kwargs = kwargs or {}
        devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        if len(set(devices)) < 2:
            return func(*args, **kwargs)
        with suppress(RuntimeError):  # Some arguments belong on the CPU, such as the lengths of sequences.
            return func(*args, **kwargs)
        device = next(device for device in devices if device.type != "cpu")
        written = kwargs.get("out", args[0] if args else None)  # If it writes to anything.
        args, kwargs = tree_map_only(
            Tensor, lambda t: t if t.device == device else move(t, device, None), (args, kwargs)
        )
        result, copy = func(*args, **kwargs), kwargs.get("out", args[0] if args else None)
        if (
            isinstance(written, Tensor)
            and copy is not written
            and (result is copy or func is Tensor.__setitem__)
        ):
            written.copy_(copy)
        return result
