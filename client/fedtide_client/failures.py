"""What the server is told when a client fails, and what stays in the client's own log."""

import errno
import logging
import re

import torch
from flwr.app import Error

from fedtide_proto.errors import FedtideError, InputError, MismatchError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.privacy import RefusalError
from fedtide_proto.messages.setup import BAD_INPUT
from fedtide_proto.rate_limited_log import RateLimitedLog

# Torch raises most of these as a plain RuntimeError.
_OF_THE_DEVICE = re.compile(
    r"out of memory|allocate memory|enough memory|bad_alloc|device-side|"
    r"\b(CUDA|HIP|MPS|XPU|NCCL|cuDNN|cuBLAS|cuFFT|cuSOLVER|cuSPARSE|MIOpen)(\b|_)",
    re.IGNORECASE,
)


class DeviceError(InputError):
    """The machine failed, and not an example. Each new try would spend a turn, so the site stops."""


def raise_if_device_failed(error: BaseException) -> None:
    """Raise DeviceError if this error, or one behind it, is a lack of memory or a fault of the device."""
    if isinstance(error, DeviceError):
        raise error
    if (
        isinstance(error, MemoryError | torch.OutOfMemoryError | torch.AcceleratorError)
        or (isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EIO))
        or (isinstance(error, RuntimeError) and _OF_THE_DEVICE.search(str(error)))
    ):
        raise DeviceError(
            f"DP-SGD ran out of memory or its device failed, so this site stops. {type(error).__name__}: "
            f'{str(error).strip().rstrip(".")}. With local.engine = "single" it needs less memory.'
        ) from error
    if cause := error.__cause__ or error.__context__:
        raise_if_device_failed(cause)


class Failures:
    """An exception's text can quote the data, so the server learns only its type."""

    def __init__(self) -> None:
        self._log = RateLimitedLog("failure", logging.ERROR)

    def report(self, client: str, error: BaseException) -> Error:
        if isinstance(error, RefusalError):
            return Error(error.code, str(error))
        if isinstance(error, MismatchError):
            return Error(BAD_INPUT, str(error))
        if isinstance(error, FedtideError):
            self._log.warn(f"Client {client}: {error}", key=hash(repr(error)))
        else:
            self._log.warn(f"Client {client} failed:", key=hash(repr(error)), error=error)
        if isinstance(error, InputError):
            return Error(BAD_INPUT, "it could not use its data or settings, as its log explains")
        reason = f"it raised {type(error).__name__}, as its own log shows"
        return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason)
