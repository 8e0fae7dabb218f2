"""A Flower Grid that can also be waited on. The round loop needs this of every transport."""

import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedtide_proto import flower_internals
from fedtide_server.transport.spool import Spool


class RoundTrip(NamedTuple):
    """Where the seconds between a request and its reply went."""

    download: float
    train: float
    upload: float


class Hours(NamedTuple):
    """When a client works: (start, length) in seconds on the Grid's clock, repeating with the period."""

    period: float
    spans: tuple[tuple[float, float], ...]


@dataclass
class Traffic:
    """The bytes that a Grid has carried in all, and the round trips since the loop last cleared them."""

    sent: int = 0
    received: int = 0
    trips: list[RoundTrip] = field(default_factory=list)


def failed(message_id: str, node: int, code: int, reason: str) -> Message:
    """The reply to a request that its client will never answer."""
    return flower_internals.rebuild(
        Error(code, reason), id="", reply_to=message_id, node=node, type="system", group=""
    )


class EventGrid(Grid):
    """Subclasses carry the messages, and call `wake` whenever a node comes or goes or a reply arrives."""

    join_seconds = 5.0
    """What running clients need to find a restarted server and be set up."""

    clock: Callable[[], float] = time.monotonic

    def __init__(self) -> None:
        self.traffic = Traffic()
        self.certificates: dict[str, str] = {}
        """What identifies the certificate with which each client last connected. It is never written to."""
        self.hours: dict[str, Hours] = {}
        """Of the clients that work only at certain times. It is replaced, never written to."""
        flower_internals.allow_messages()
        self._run = flower_internals.Run.create_empty(flower_internals.RUN_ID)
        # SimpleQueue, because a signal handler may put into it while this same thread waits on it.
        self._events: SimpleQueue[None] = SimpleQueue()
        self.interruption: BaseException | None = None
        self.idle_clients = 0
        """How many are connected outside their online hours, and so have no node."""
        self.answers: Mapping[str, str] = {}
        """Each site's answer to the offer of the study. Another thread writes to it."""
        self.save_requested = False
        self.on_save_request: Callable[[], None] = lambda: None
        """Called by `check` for as long as `save_requested` is set."""

    def set_run(self, run: flower_internals.Run) -> None:
        self._run = run

    @property
    def run(self) -> flower_internals.Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @abstractmethod
    def get_node_ids(self) -> Sequence[int]:
        """Safe to call from any thread."""

    @abstractmethod
    def cancel(self, message_ids: Iterable[str]) -> None:
        """Give up on these requests. Their replies will never be delivered."""

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        """Tell a node to stop, where the transport can."""

    def release(self, nodes: Collection[int]) -> None:
        """Tell each process that has only such nodes that its part in the run is over."""

    def revoked_clients(self) -> list[str]:
        """The clients whose certificate has been revoked since the last call."""
        return []

    def client_of(self, node: int) -> str | None:
        """The roster id that the transport itself has checked for a node."""
        return None

    def expect_model(self, size_in_bytes: int, spool: Spool) -> None:
        """Set the model's size, which limits a reply's, and the spool in which replies may wait."""

    def remember(self, certificates: dict[str, str]) -> None:
        """Take over the certificates of an earlier server, for the clients that have not connected since."""
        self.certificates = certificates | self.certificates

    def wake(self) -> None:
        if self._events.empty():
            self._events.put(None)

    def interrupt(self, reason: BaseException) -> None:
        """From any thread or a signal handler: make `wait` and `check` raise."""
        self.interruption = self.interruption or reason
        self._events.put(None)

    def check(self) -> None:
        if self.interruption:
            raise self.interruption
        if self.save_requested:
            self.on_save_request()

    def wait(self, seconds: float | None) -> None:
        """Return once something may have changed since the last call, or after `seconds`."""
        self.check()
        with suppress(Empty):
            self._events.get(timeout=None if seconds is None else max(0.0, seconds))
        self.check()

    def gather(
        self, messages: Sequence[Message], timeout: float | None
    ) -> Generator[tuple[int, Message], None, None]:
        """Send, and yield each reply with its request's place, until all are in or `timeout` has passed.

        Closing the generator cancels the rest.
        """
        deadline = None if timeout is None else self.clock() + timeout
        places = {id: place for place, id in enumerate(self.push_messages(messages) if messages else ())}
        try:
            while places:
                arrived = list(self.pull_messages(list(places)))
                for reply in arrived:
                    yield places.pop(reply.metadata.reply_to_message_id), reply
                left = None if deadline is None else deadline - self.clock()
                if left is not None and left <= 0:
                    break
                if not arrived:
                    self.wait(left)
        finally:
            self.cancel(places)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return [reply for _, reply in self.gather(list(messages), timeout)]
