"""The Grid over gRPC streams: which node is on which stream, and which orders are open.

Flower's methods run on the caller's thread. The methods for streams run on the event loop's.
"""

import asyncio
import itertools
import random
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from flwr.app import Message

from fedtide_proto import flower_internals
from fedtide_proto.wire.fleet_pb2 import Farewell, Letter
from fedtide_server.transport.grid import EventGrid, RoundTrip, Traffic, failed
from fedtide_server.transport.grpc.stream import ClientStream, QueuedBatch

_SLACK_BYTES = 4 * 2**20


class GrpcGrid(EventGrid):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.reply_bytes = _SLACK_BYTES
        """The most tensor bytes that one reply may hold."""
        self._loop = loop
        self._lock = threading.Lock()
        self._seats: dict[int, tuple[ClientStream, str]] = {}
        self._open: dict[str, tuple[int, QueuedBatch]] = {}
        self._arrived: dict[str, Message] = {}
        self._traffic = Traffic()
        self._next_node = itertools.count(flower_internals.SERVER_NODE + 1)
        # The prefix keeps a reply meant for an earlier server from matching an order of this one.
        prefix = secrets.token_hex(6)
        self._next_id = (f"{prefix}-{number}" for number in itertools.count())

    def get_node_ids(self) -> list[int]:
        with self._lock:
            return list(self._seats)

    def client_of(self, node: int) -> str | None:
        seat = self._seats.get(node)
        return seat[1] if seat else None

    def expect_model(self, size_in_bytes: int) -> None:
        self.reply_bytes = 2 * size_in_bytes + _SLACK_BYTES

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        by_link: dict[ClientStream, dict[str, Message]] = defaultdict(dict)
        shipments = []
        with self._lock:
            for message in messages:
                ids.append(message_id := next(self._next_id))
                flower_internals.set_id(message, message_id)
                if seat := self._seats.get(message.metadata.dst_node_id):
                    by_link[seat[0]][message_id] = message
                else:
                    self._fail(message_id, message.metadata.dst_node_id)
            for link, orders in by_link.items():
                # A process works through its orders in turn, and a deadline must not always cut off the same.
                queue = random.sample(list(orders.values()), len(orders))
                shipments.append(shipment := QueuedBatch(link, queue, set(orders)))
                self._open |= {id: (order.metadata.dst_node_id, shipment) for id, order in orders.items()}
        self._loop.call_soon_threadsafe(_ship, shipments)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that are in, in the order they arrived. Each is delivered once."""
        wanted = set(message_ids)
        with self._lock:
            return [self._arrived.pop(id) for id in list(self._arrived) if id in wanted]

    def withdraw(self, message_ids: Iterable[str]) -> None:
        with self._lock:
            for message_id in message_ids:
                self._arrived.pop(message_id, None)
                if shipment := self._close(message_id):
                    self._loop.call_soon_threadsafe(shipment.link.withdraw, shipment, [message_id])

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        if seat := self._seats.get(node):
            cause = Farewell.REFUSED if bad_input else Farewell.FAILED
            self._loop.call_soon_threadsafe(seat[0].farewell, cause, reason)

    def take_traffic(self) -> Traffic:
        with self._lock:
            traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def seat(self, link: ClientStream) -> None:
        with self._lock:
            link.nodes = [next(self._next_node) for _ in link.clients]
            self._seats |= {
                node: (link, client) for node, client in zip(link.nodes, link.clients, strict=True)
            }
        self.wake()

    def unseat(self, link: ClientStream) -> None:
        """The stream is gone, and its open orders fail now rather than at the deadline."""
        with self._lock:
            for node in link.nodes:
                self._seats.pop(node, None)
            for message_id, (node, shipment) in list(self._open.items()):
                if shipment.link is link:
                    self._close(message_id)
                    self._fail(message_id, node)
        self.wake()

    def awaits(self, link: ClientStream, letter: Letter) -> bool:
        """Whether a letter answers an order that is still open and went to its sender."""
        node, shipment = self._open.get(letter.reply_to, (0, None))
        return shipment is not None and shipment.link is link and node == letter.node

    def deliver(self, reply: Message, held_seconds: float) -> None:
        message_id = reply.metadata.reply_to_message_id
        now = time.monotonic()
        with self._lock:
            if not (shipment := self._close(message_id)):
                return
            self._arrived[message_id] = reply
            # The clocks of the two ends are never compared. What the client does not account for is transit.
            total = now - shipment.queued_at
            train = held_seconds if 0 <= held_seconds <= total else total
            download = min((shipment.written_at or now) - shipment.queued_at, total - train)
            # Nobody takes the traffic under a stock strategy, so it must not grow without end.
            if len(self._traffic.trips) < len(self._seats):
                self._traffic.trips.append(RoundTrip(download, train, total - train - download))
        if len(self._arrived) >= self.replies_wanted:
            self.wake()

    def count(self, *, sent: int = 0, received: int = 0) -> None:
        with self._lock:
            self._traffic.sent += sent
            self._traffic.received += received

    def _close(self, message_id: str) -> QueuedBatch | None:
        _, shipment = self._open.pop(message_id, (0, None))
        if shipment:
            shipment.open_ids.discard(message_id)
        return shipment

    def _fail(self, message_id: str, node: int) -> None:
        self._arrived[message_id] = failed(
            message_id, node, flower_internals.ErrorCode.NODE_UNAVAILABLE, "it disconnected"
        )


def _ship(shipments: list[QueuedBatch]) -> None:
    for shipment in shipments:
        shipment.link.ship(shipment)
