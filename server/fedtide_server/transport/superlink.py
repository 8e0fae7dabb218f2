"""An EventGrid over Flower's own Grid, which tells of nothing unless it is asked."""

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
from fedtide_server.transport.grid import EventGrid, RoundTrip, Traffic, failed

POLL_SECONDS = 0.5
LATE_SECONDS = 600.0
"""How long after its deadline a reply is still fetched, so that it does not fill the SuperLink's memory."""
_SKEW_SECONDS = 600.0
"""A node judges by its own clock whether an order has expired."""
_BATCH = 200

_Item = TypeVar("_Item")


@dataclass
class _Order:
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
        self._open: dict[str, _Order] = {}
        self._arrived: dict[str, Message] = {}
        self._traffic = Traffic()
        self._unsent = (f"unsent-{number}" for number in itertools.count())

    def get_node_ids(self) -> list[int]:
        """Other threads get the last answer, so that a scrape never waits for the SuperLink."""
        if threading.current_thread() is self._owner:
            # A node can restart under its old id, unseen. Leaving it out once has it greeted anew.
            hidden, self._lapsed = self._dismissed | self._lapsed, set()
            self._nodes = [node for node in self._grid.get_node_ids() if node not in hidden]
        return self._nodes

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        self._dismissed.add(node)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for batch in _batches(list(messages)):
            for order in batch:
                # Flower cannot take an order back, but a slow node skips those that have expired.
                order.metadata.ttl = self._lifetime + _SKEW_SECONDS
            if len(given := list(self._grid.push_messages(batch))) != len(batch):
                raise FedtideError("The SuperLink refused the messages as too large. Its log says more.")
            ids += [self._note(order, id) for order, id in zip(batch, given, strict=True)]
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._fetch()
        return [self._arrived.pop(id) for id in message_ids if id in self._arrived]

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            self._arrived.pop(message_id, None)
            if order := self._open.get(message_id):
                order.wanted = False

    def take_traffic(self) -> Traffic:
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def wait(self, seconds: float | None) -> None:
        super().wait(POLL_SECONDS if seconds is None else min(seconds, POLL_SECONDS))

    def _note(self, order: Message, message_id: str) -> str:
        """The order's id. The SuperLink gives none to an order for a node that has just gone."""
        node = order.metadata.dst_node_id
        if message_id:
            self._open[message_id] = _Order(node, time.monotonic())
            self._traffic.sent += _size(order)
        else:
            flower_internals.set_id(order, message_id := next(self._unsent))
            self._arrived[message_id] = failed(message_id, node, ErrorCode.NODE_UNAVAILABLE, "it has gone")
        return message_id

    def _fetch(self) -> None:
        # The SuperLink fails a whole request that asks after an expired order.
        for message_id, order in list(self._open.items()):
            if time.monotonic() - order.sent_at > self._lifetime:
                self._close(failed(message_id, order.node, ErrorCode.NODE_UNAVAILABLE, "it never answered"))
        for batch in _batches(list(self._open)):
            for reply in self._grid.pull_messages(batch):
                self._close(reply)

    def _close(self, reply: Message) -> None:
        message_id = reply.metadata.reply_to_message_id
        order = self._open.pop(message_id, None)
        self._traffic.received += _size(reply)
        if order is None or not order.wanted:
            return
        self._arrived[message_id] = reply
        if reply.has_content():
            # Flower does not say how much of a trip was spent in transit.
            self._traffic.trips.append(RoundTrip(0.0, time.monotonic() - order.sent_at, 0.0))
        elif reply.error.code == ErrorCode.NODE_UNAVAILABLE:
            self._lapsed.add(order.node)


def _batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """The SuperLink limits the size of a request, and refuses an empty one."""
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def _size(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())
