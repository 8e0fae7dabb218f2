"""What a worker does: it answers calls with its own clients until it is told to stop."""

import logging
import traceback
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from flwr.app import RecordDict

from fedtide.runtime.executors import Reply
from fedtide.runtime.executors.in_process import InProcess
from fedtide.runtime.executors.link import Link
from fedtide_client.task import Task
from fedtide_proto import rate_limited_log
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.messages.setup import Setup, check_shared
from fedtide_proto.messages.training import read_tensors

log = logging.getLogger("fedtide")


def serve(link: Link, build: Callable[[], InProcess], shared: Mapping[str, Any] | None = None) -> None:
    """`shared` are the settings of a worker that has read the experiment for itself, and so may differ."""
    lines, before = _KeptLines(), (log.handlers, log.propagate)
    log.handlers, log.propagate = [lines], False
    own, call = None, dict[str, Any]()
    try:
        while call.get("name") != "stop":
            call, requests = link.receive()
            try:
                own = own or build()
                answer, replies = _answer(own, call, requests, shared)
            except FedtideError as error:
                answer, replies = {"error": str(error), "input": isinstance(error, InputError)}, []
            except Exception:  # The task's code may raise anything as it loads its data.
                answer, replies = {"error": f"A worker failed.\n{traceback.format_exc()}", "input": False}, []
            link.send(answer | {"log": lines.take()}, replies)
    finally:
        log.handlers, log.propagate = before


def _answer(
    own: InProcess, call: Mapping[str, Any], requests: Sequence[RecordDict], shared: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[Reply]]:
    match call["name"]:
        case "open":
            setup, source = Setup(**call["setup"]), own.source
            if shared is not None:
                check_shared(shared, setup.shared)
            task = source if isinstance(source, Task) else source.build(setup.agreement or {})
            own.open(task, setup, read_tensors(requests[0], "frozen"))
        case "examples":
            return {"examples": own.examples(call["clients"])}, []
        case "run":
            rest = iter(requests)
            done = [own.timed(call["kind"], ids, list(islice(rest, len(ids)))) for ids in call["blocks"]]
            return {"seconds": [took for _, took in done]}, [reply for block, _ in done for reply in block]
        case "stop":
            rate_limited_log.flush()
    return {}, []


class _KeptLines(logging.Handler):
    """Keeps what a worker logs for its next answer, so that the run has one log."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        lines, self._lines = self._lines, []
        return lines
