"""The one place where failures become messages and exit statuses, and where logging is set up."""

import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from fedtide.runtime.allocator import reuse_memory
from fedtide_proto.errors import FedtideError, IncompleteError, InputError

_MACHINERY = re.compile(
    r"(fedtide(_client|_proto|_server|_strategies)?|flwr|torch|click|typer|concurrent|contextlib|importlib"
    r"|_frozen_importlib(_external)?|__main__)(\.|$)"
)


def guarded(command: Callable[[], object], level: int = logging.INFO) -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Nothing here forks once gRPC has started, and its support for that costs time in every call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    reuse_memory()
    log = logging.getLogger("fedtide")
    log.addHandler(_Lines())
    log.setLevel(level)
    log.propagate = False
    status = _status_of(command)
    if any(thread.name == "fedtide-worker" for thread in threading.enumerate()):
        # A training step is still running, and torch aborts if the interpreter shuts down under it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _status_of(command: Callable[[], object]) -> int:
    try:
        command()
    except SystemExit as ending:
        if isinstance(ending.code, str):
            raise
        # Typer turns an interruption into an exit, which would hide which signal it was.
        number = getattr(ending.__context__ and ending.__context__.__context__, "signal", None)
        return (ending.code or 0) if number is None else 128 + int(number) if number else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except FedtideError as error:
        print(f"Error: {_printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3 if isinstance(error, IncompleteError) else 1
    except Exception as error:
        print(_with_own_frames(error), file=sys.stderr)
        return 1
    return 0


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.capitalize()}: {text}"
        if record.exc_info and record.exc_info[1]:
            text += f"\n{_with_own_frames(record.exc_info[1])}"
        # Looked up each time, because the live display replaces it in order to print above itself.
        sys.stderr.write(f"{logging.Formatter().formatTime(record, '%H:%M:%S')} {_printable(text)}\n")


def _printable(text: str) -> str:
    """Text from another machine must not steer this terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _with_own_frames(error: BaseException) -> str:
    """The traceback from the first frame of the user's code, or all of it if there is none."""
    frames: TracebackType | None = error.__traceback__
    while frames and _MACHINERY.match(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()
