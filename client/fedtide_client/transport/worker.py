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


@dataclass
class Job:
    request: Message | None
    """None once cancelled, so that a slow client keeps no backlog of models."""
    context: Context
    answer: Callable[[Message, float], None]
    received_at: float


class Worker:
    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._failures = Failures()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        # A daemon, so that a process can end while a user's training step is stuck.
        self._thread = threading.Thread(target=self._work, name="fedtide-worker", daemon=True)
        self._thread.start()

    def add(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=1)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._do(job)
            del job

    def _do(self, job: Job) -> None:
        if (request := job.request) is None:
            return
        try:
            reply = self._app(request, job.context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message.")
        except BaseException as error:  # Even sys.exit() in a task must not silence this thread.
            reply = Message(
                self._failures.report(str(job.context.node_config[CLIENT_ID]), error), reply_to=request
            )
        if job.request is not None:
            job.answer(reply, time.monotonic() - job.received_at)
