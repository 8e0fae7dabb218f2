"""Runs a ClientApp on one request at a time, apart from the thread that listens to the server."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedtide_client.app import CLIENT_ID
from fedtide_client.failures import Failures
from fedtide_client.transport.outcomes import Outcomes


@dataclass
class PendingRequest:
    request: Message | None
    """None once cancelled, so that a slow client keeps no backlog of models."""
    context: Context
    answer: Callable[[Message, float], None]
    received_at: float


class Worker:
    def __init__(self, app: ClientApp) -> None:
        self.outcomes = Outcomes()
        self._app = app
        self._failures = Failures()
        self._pending: SimpleQueue[PendingRequest | None] = SimpleQueue()
        # A daemon, so that a process can end while a user's training step is stuck.
        self._thread = threading.Thread(target=self._work, name="fedtide-worker", daemon=True)
        self._thread.start()

    def add(self, pending: PendingRequest) -> None:
        self._pending.put(pending)

    def close(self) -> None:
        self._pending.put(None)
        self._thread.join(timeout=1)

    def _work(self) -> None:
        while pending := self._pending.get():
            self._answer(pending)
            del pending

    def _answer(self, pending: PendingRequest) -> None:
        if (request := pending.request) is None:
            return
        client = str(pending.context.node_config[CLIENT_ID])
        try:
            reply = self._app(request, pending.context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message.")
        except BaseException as error:  # Even sys.exit() in a task must not silence this thread.
            reply = Message(self._failures.report(client, error), reply_to=request)
        self.outcomes.note(client, request, reply)
        if pending.request is not None:
            pending.answer(reply, time.monotonic() - pending.received_at)
