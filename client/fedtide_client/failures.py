"""What the server is told when a client fails, and what stays in the client's own log."""

import logging

from flwr.app import Error

from fedtide_proto.errors import FedtideError, InputError, MismatchError, missing_package
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.privacy import RefusalError
from fedtide_proto.messages.setup import BAD_INPUT
from fedtide_proto.rate_limited_log import RateLimitedLog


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
        if package := missing_package(error):
            return Error(BAD_INPUT, f"it lacks the Python package {package}")
        if isinstance(error, InputError):
            return Error(BAD_INPUT, "it could not use its data or settings, as its log explains")
        reason = f"it raised {type(error).__name__}, as its own log shows"
        return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason)
