"""A Flower Grid that can also be waited on. The round loop needs this of every carrier."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedtide_proto import flower_internals
from fedtide_proto.messages.training import Code


class RoundTrip(NamedTuple):
    """Where the seconds between an order and its reply went."""

    download: float
    train: float
    upload: float


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    trips: list[RoundTrip] = field(default_factory=list)


def failed(message_id: str, node: int, code: int, reason: str) -> Message:
    """The reply to an order that its client will never answer."""
    return flower_internals.rebuild(
        Error(code, reason), id="", reply_to=message_id, node=node, type="system", group=""
    )


class EventGrid(Grid):
    """Subclasses carry the messages, and call `wake` whenever a node comes or goes or a reply arrives."""

    join_seconds = 5.0
    """What running clients need to find a restarted server and be set up."""

    def __init__(self) -> None:
        flower_internals.allow_messages()
        self._run = flower_internals.Run.create_empty(flower_internals.RUN_ID)
        # SimpleQueue, because a signal handler may put into it while this same thread waits on it.
        self._events: SimpleQueue[None] = SimpleQueue()
        self.interruption: BaseException | None = None
        self.replies_wanted = 1
        """A carrier need not wake the waiting thread before this many are in."""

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
    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Give up on these orders. Their replies will never be delivered."""

    @abstractmethod
    def take_traffic(self) -> Traffic:
        """What was carried since the last call."""

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        """Tell a node to stop, where the carrier can."""

    def client_of(self, node: int) -> str | None:
        """The roster id that the carrier itself has checked for a node."""
        return None

    def expect_model(self, size_in_bytes: int) -> None:
        """Learn how large a reply can honestly be."""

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

    def wait(self, seconds: float | None) -> None:
        """Return once something may have changed since the last call, or after `seconds`."""
        self.check()
        with suppress(Empty):
            self._events.get(timeout=None if seconds is None else max(0.0, seconds))
        self.check()

    def gather(
        self, messages: Sequence[Message], timeout: float | None, enough: int | None = None
    ) -> list[Message]:
        """Send, and collect replies until all are in, `timeout` passes or `enough` came without error."""
        deadline = None if timeout is None else time.monotonic() + timeout
        open_ids = dict(zip(self.push_messages(messages), messages, strict=True)) if messages else {}
        replies: list[Message] = []
        wanted = enough or len(messages)
        try:
            while open_ids and wanted:
                replies_before = len(replies)
                self.replies_wanted = min(wanted, len(open_ids))
                for reply in self.pull_messages(list(open_ids)):
                    if wanted and (order_id := reply.metadata.reply_to_message_id) in open_ids:
                        del open_ids[order_id]
                        replies.append(reply)
                        wanted -= reply.has_content()
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    break
                if len(replies) == replies_before:
                    self.wait(left)
        finally:
            self.replies_wanted = 1
            self.withdraw(open_ids)
        if not wanted:
            for message_id, order in open_ids.items():
                replies.append(
                    failed(message_id, order.metadata.dst_node_id, Code.SURPLUS, "others were first")
                )
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.gather(list(messages), timeout)
