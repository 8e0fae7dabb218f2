"""Runs a ClientApp on one request at a time, apart from the thread that listens to the server."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedtide_client.failures import Failures
from fedtide_proto.errors import IncompleteError, listing
from fedtide_proto.messages.privacy import BUDGET_SPENT
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_proto.messages.training import TRAIN


@dataclass
class PendingRequest:
    request: Message | None
    """None once cancelled, so that a slow client keeps no backlog of models."""
    context: Context
    answer: Callable[[Message, float], None]
    received_at: float


class Worker:
    def __init__(self, app: ClientApp) -> None:
        self._has_trained: dict[str, bool] = {}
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

    def check_outcomes(self) -> None:
        """Raise if a client failed in every round, so that the process does not end as if all were well."""
        if failed := sorted(client for client, trained in list(self._has_trained.items()) if not trained):
            raise IncompleteError(
                f"The run is over, but client {listing(failed)} failed in every round that it was asked for, "
                "with an error or a loss that is not finite. Check the log above, and its data."
            )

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
        self._note_outcome(client, request, reply)
        if pending.request is not None:
            pending.answer(reply, time.monotonic() - pending.received_at)

    def _note_outcome(self, client: str, request: Message, reply: Message) -> None:
        if request.metadata.message_type != TRAIN or self._has_trained.get(client):
            return
        if reply.has_content():
            losses = (record.get("loss", 0) for record in reply.content.metric_records.values())
            self._has_trained[client] = all(isinstance(loss, list) or math.isfinite(loss) for loss in losses)
        elif reply.error.code != BUDGET_SPENT:
            self._has_trained[client] = False
