"""An EventGrid over Flower's own Grid, which has no events and so must be polled."""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedtide_proto import flower_internals
from fedtide_proto.errors import FedtideError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_server.transport.grid import EventGrid, RoundTrip, failed

POLL_SECONDS = 0.5
LATE_SECONDS = 600.0
"""How long after its deadline a reply is still fetched, so that it does not fill the SuperLink's memory."""
_SKEW_SECONDS = 600.0
"""A node judges by its own clock whether a request has expired."""
_BATCH = 200

_Item = TypeVar("_Item")


@dataclass
class _Request:
    node: int
    sent_at: float
    wanted: bool = True


class PollingGrid(EventGrid):
    join_seconds = 60.0

    def __init__(self, grid: Grid, deadline: float) -> None:
        """`deadline` is the longest that anybody will wait for a reply."""
        super().__init__()
        self._grid = grid
        self._lifetime = deadline + LATE_SECONDS
        self._owner = threading.current_thread()
        self._nodes: list[int] = []
        self._dismissed: set[int] = set()
        self._lapsed: set[int] = set()
        self._open: dict[str, _Request] = {}
        self._arrived: dict[str, Message] = {}
        self._unsent = (f"unsent-{number}" for number in itertools.count())

    def get_node_ids(self) -> list[int]:
        """Other threads get the last answer, so that a scrape never waits for the SuperLink."""
        if threading.current_thread() is self._owner:
            # A node can restart under its old id, unseen. Leaving it out once has it set up anew.
            hidden, self._lapsed = self._dismissed | self._lapsed, set()
            self._nodes = [node for node in self._grid.get_node_ids() if node not in hidden]
        return self._nodes

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        self._dismissed.add(node)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for batch in _batches(list(messages)):
            for request in batch:
                # Flower cannot take a request back, but a slow node skips those that have expired.
                request.metadata.ttl = self._lifetime + _SKEW_SECONDS
            if len(given := list(self._grid.push_messages(batch))) != len(batch):
                raise FedtideError("The SuperLink refused the messages as too large. Its log says more.")
            ids += [self._note(request, id) for request, id in zip(batch, given, strict=True)]
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._fetch()
        return [self._arrived.pop(id) for id in message_ids if id in self._arrived]

    def cancel(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            self._arrived.pop(message_id, None)
            if request := self._open.get(message_id):
                request.wanted = False

    def wait(self, seconds: float | None) -> None:
        super().wait(POLL_SECONDS if seconds is None else min(seconds, POLL_SECONDS))

    def _note(self, request: Message, message_id: str) -> str:
        """The request's id. The SuperLink gives none to a request for a node that has just gone."""
        node = request.metadata.dst_node_id
        if message_id:
            self._open[message_id] = _Request(node, time.monotonic())
            self.traffic.sent += _size(request)
        else:
            message_id = next(self._unsent)
            flower_internals.set_id(request, message_id)
            self._arrived[message_id] = failed(message_id, node, ErrorCode.NODE_UNAVAILABLE, "it has gone")
        return message_id

    def _fetch(self) -> None:
        # The SuperLink fails a whole request that asks after an expired request.
        for message_id, request in list(self._open.items()):
            if time.monotonic() - request.sent_at > self._lifetime:
                self._close(failed(message_id, request.node, ErrorCode.NODE_UNAVAILABLE, "it never answered"))
        for batch in _batches(list(self._open)):
            for reply in self._grid.pull_messages(batch):
                self._close(reply)

    def _close(self, reply: Message) -> None:
        message_id = reply.metadata.reply_to_message_id
        request = self._open.pop(message_id, None)
        self.traffic.received += _size(reply)
        if request is None or not request.wanted:
            return
        self._arrived[message_id] = reply
        if reply.has_content():
            # Flower does not say how much of a trip was spent in transit.
            self.traffic.trips.append(RoundTrip(0.0, time.monotonic() - request.sent_at, 0.0))
        elif reply.error.code == ErrorCode.NODE_UNAVAILABLE:
            self._lapsed.add(request.node)


def _batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """The SuperLink limits the size of a request, and refuses an empty one."""
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def _size(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())
