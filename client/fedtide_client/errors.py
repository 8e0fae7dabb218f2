"""Tells the errors by which a user's code rejects its input from those of the machine."""

import errno
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from fedtide_proto.errors import InputError

log = logging.getLogger(__name__)

_OF_INPUT = ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
# Torch raises most of these as a plain RuntimeError. An indented line is TorchScript quoting the source,
# and "cuda:0" or "torch.cuda.FloatTensor" says only where a tensor is.
_OF_THE_DEVICE = re.compile(
    r"^(?!\s).*(out of memory|allocate memory|enough memory|bad_alloc|device-side|"
    r"\b(CUDA|HIP|MPS|XPU|NCCL|cuDNN|cuBLAS|cuFFT|cuSOLVER|cuSPARSE|MIOpen)(?![:.]\w)(\b|_))",
    re.IGNORECASE | re.MULTILINE,
)

_CHECK_THEIR_FLOATS = (
    *("binary_cross_entropy", "multinomial", "poisson", "_assert_async"),
    *("bernoulli.", "bernoulli_.Tensor", "normal."),
)


class DeviceError(InputError):
    """A GPU failure, such as a device-side assert, that only a new process can recover from."""

    @classmethod
    def during(cls, activity: str, error: BaseException) -> Self:
        cause = describe(error.__cause__ or error).partition("\n")[0].rstrip(".")
        return cls(
            f"{activity} left the GPU unusable until this process ends ({cause}). The usual cause is a label "
            "or an index out of range in that data. With --device cpu, the error shows where."
        )


class Attempt:
    """A context for running a user's code on input that may not suit it. `error` is set if it did not.

    A failure of the machine always passes through. So does one that no input explains, such as a missing
    file or module, unless the block reads rows, for which `any_error` may be a bad row.

    Give `made_up_on` if the block computes on a device with values that are not the user's own.
    """

    def __init__(self, *, any_error: bool = False, made_up_on: torch.device | None = None) -> None:
        self._guard = without_asserts(made_up_on) if made_up_on else nullcontext()
        self._any_error = any_error
        self.error: Exception | None = None

    def __enter__(self) -> Self:
        self._outer = sys.exception()
        self._guard.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._guard.__exit__(None, None, None)
        if not isinstance(error, Exception) or is_machine_failure(error, self._outer):
            return False
        is_users_own_kind = kind is Exception or kind.__module__ != "builtins"
        if self._any_error or is_users_own_kind or isinstance(error, _OF_INPUT):
            log.debug("The task's code rejected its input", exc_info=error)
            self.error = error
        return self.error is not None


def without_asserts(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which a bad index or probability raises as on the CPU. On a GPU it would be fatal."""
    return nullcontext() if device.type == "cpu" else _CpuFirst()  # type: ignore[no-untyped-call]


class _CpuFirst(TorchDispatchMode):
    """Tries each operation that checks its values on the CPU, before the device gets it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
        checks = has_indices or func.__name__.startswith(_CHECK_THEIR_FLOATS)
        if checks and func.namespace == "aten" and not func.is_view:
            copies = tree_map(_for_the_cpu, (args, kwargs))
            with suppress(NotImplementedError):
                func(*copies[0], **copies[1])
        return func(*args, **kwargs)


def _for_the_cpu(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.to("cpu", copy=True)
    return None if isinstance(argument, torch.Generator) else argument


def is_lost(device: torch.device, error: BaseException) -> bool:
    """Whether the device refuses all work after this error. It may have reported the cause late, or not."""
    if device.type == "cpu":
        return False
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as refusal:
        return "out of memory" not in str(refusal)
    return "device-side assert" in str(error)  # On another GPU of a `device_map`.


@contextmanager
def stopping_if_lost(device: torch.device, activity: str) -> Iterator[None]:
    """Turn an error that has left the device unusable into a DeviceError which names the activity."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DeviceError) or not is_lost(device, error):
            raise
        raise DeviceError.during(activity, error) from error


def is_machine_failure(error: BaseException | None, outer: BaseException | None) -> bool:
    """Whether this error, or one behind it, is a lack of memory or a fault of the device.

    `outer` was already being handled before, as when a program tries again after running out of memory.
    """
    if error is None or error is outer:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError | torch.AcceleratorError)
        or (isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EIO))
        or (isinstance(error, RuntimeError) and bool(_OF_THE_DEVICE.search(str(error))))
        or is_machine_failure(error.__cause__ or error.__context__, outer)
    )


def describe(error: BaseException) -> str:
    """The error's type and text, to stand inside a sentence."""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
