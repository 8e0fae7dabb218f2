"""The one place where failures become messages and exit statuses."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from fedtide.runtime import logs
from fedtide.runtime.allocator import reuse_memory
from fedtide_proto import rate_limited_log
from fedtide_proto.errors import FedtideError, IncompleteError, InputError


def guarded(command: Callable[[], object], level: int = logging.INFO) -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Nothing here forks once gRPC has started, and its support for that costs time in every call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    reuse_memory()
    logs.set_up(level)
    status = _status_of(command)
    if any(thread.name == "fedtide-worker" for thread in threading.enumerate()):
        # A training step is still running, and torch aborts if the interpreter shuts down under it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _status_of(command: Callable[[], object]) -> int:
    try:
        try:
            command()
        finally:
            rate_limited_log.flush()  # Before the error, which should be the log's last line.
    except SystemExit as ending:
        if isinstance(ending.code, str):
            raise
        # Typer turns an interruption into an exit, which would hide which signal it was.
        number = getattr(ending.__context__ and ending.__context__.__context__, "signal", None)
        return (ending.code or 0) if number is None else 128 + int(number) if number else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        status = 2 if isinstance(error, InputError) else 3 if isinstance(error, IncompleteError) else 1
        logs.report_failure(error, status, expected=isinstance(error, FedtideError))
        return status
    return 0
