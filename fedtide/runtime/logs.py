"""What the commands write to the terminal or the log: lines of text or of JSON."""

import io
import json
import logging
import re
import signal
import sys
import traceback
from datetime import datetime
from types import TracebackType
from typing import Any, Literal

log = logging.getLogger("fedtide")

Format = Literal["text", "json"]

_LIBRARY_MODULE = re.compile(
    r"(fedtide(_client|_proto|_server|_strategies)?|flwr|torch|click|typer|concurrent|contextlib|importlib"
    r"|_frozen_importlib(_external)?|__main__)(\.|$)"
)


class _Lines(logging.Handler):
    """In JSON, a record also has the keys that were logged with `extra={"fields": {...}}`."""

    style: Format = "text"

    def emit(self, record: logging.LogRecord) -> None:
        line = _as_json(record) if self.style == "json" else _as_text(record)
        # Looked up each time, because the live display replaces it in order to print above itself.
        sys.stderr.write(line + "\n")


_handler = _Lines()


def set_up(level: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As standard error does. A terminal's encoding may lack ε, or the letters of a client's id.
        sys.stdout.reconfigure(errors="backslashreplace")
    log.addHandler(_handler)
    log.setLevel(level)
    log.propagate = False


def current_format() -> Format:
    return _handler.style


def use_format(style: Format) -> None:
    _handler.style = style
    if style == "json":
        # Python's warnings and other libraries' records would otherwise be lines of text among the JSON.
        logging.captureWarnings(True)
        logging.getLogger().addHandler(_handler)


def outlive_terminal() -> None:
    """Let this process go on when its terminal closes, or when whatever reads its output has gone."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for name in "stdout", "stderr":
            stream = getattr(sys, name)
            if stream is not None and stream is getattr(sys, f"__{name}__"):
                stream.flush()
                file = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
                setattr(
                    sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
                )


def report_failure(error: Exception, status: int, *, expected: bool) -> None:
    """An `expected` error's message says everything, so it has no traceback."""
    if _handler.style == "json":
        log.error(
            "%s", error, exc_info=None if expected else error, extra={"fields": {"exit_status": status}}
        )
    else:
        print(f"Error: {printable(str(error))}" if expected else _with_own_frames(error), file=sys.stderr)


def report_result(text: str, **fields: Any) -> None:
    if _handler.style == "json":
        log.info("%s", text, extra={"fields": fields})
    else:
        print(text, flush=True)


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _as_text(record: logging.LogRecord) -> str:
    text = record.getMessage()
    if record.levelno >= logging.WARNING:
        text = f"{record.levelname.capitalize()}: {text}"
    if record.exc_info and record.exc_info[1]:
        text += f"\n{_with_own_frames(record.exc_info[1])}"
    return f"{datetime.fromtimestamp(record.created):%H:%M:%S} {printable(text)}"


def _as_json(record: logging.LogRecord) -> str:
    line = {
        "time": datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": record.getMessage(),
    }
    if record.exc_info and record.exc_info[1]:
        line["traceback"] = _with_own_frames(record.exc_info[1])
    return json.dumps(line | getattr(record, "fields", {}), default=str)


def printable(text: str) -> str:
    """Escape control characters, since text from another machine could hold terminal commands."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _with_own_frames(error: BaseException) -> str:
    """The traceback from the first frame of the user's code, or all of it if there is none."""
    frames: TracebackType | None = error.__traceback__
    while frames and _LIBRARY_MODULE.match(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()
