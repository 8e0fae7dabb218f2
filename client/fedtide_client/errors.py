"""Tells the errors by which a user's code rejects its input from those of the machine."""

import errno
import logging
import re
import sys
from typing import Any, Self

import torch

log = logging.getLogger(__name__)

_OF_INPUT = ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
# Torch raises most of these as a plain RuntimeError. An indented line is TorchScript quoting the source.
_OF_THE_DEVICE = re.compile(
    r"^(?!\s).*(out of memory|allocate memory|enough memory|bad_alloc|device-side|"
    r"\b(CUDA|HIP|MPS|XPU|NCCL|cuDNN|cuBLAS|cuFFT|cuSOLVER|cuSPARSE|MIOpen)(\b|_))",
    re.IGNORECASE | re.MULTILINE,
)


class Attempt:
    """A context for running a user's code on input that may not suit it. `error` is set if it did not.

    A failure of the machine always passes through. So does one that no input explains, such as a missing
    file or module, unless the block reads rows, for which `any_error` may be a bad row.
    """

    def __init__(self, *, any_error: bool = False) -> None:
        self._any_error = any_error
        self.error: Exception | None = None

    def __enter__(self) -> Self:
        self._outer = sys.exception()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception) or is_machine_failure(error, self._outer):
            return False
        is_users_own_kind = kind is Exception or kind.__module__ != "builtins"
        if self._any_error or is_users_own_kind or isinstance(error, _OF_INPUT):
            log.debug("The task's code rejected its input", exc_info=error)
            self.error = error
        return self.error is not None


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
