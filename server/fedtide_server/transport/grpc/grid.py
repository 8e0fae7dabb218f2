"""The Grid over gRPC streams: which node is on which stream, and which requests are open.

Flower's methods run on the caller's thread. The methods for streams run on the event loop's.
"""

import asyncio
import itertools
import random
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from flwr.app import Message

from fedtide_proto import flower_internals
from fedtide_proto.wire.fleet_pb2 import Close, Hello, WireMessage
from fedtide_server.transport.grid import EventGrid, Hours, RoundTrip, failed
from fedtide_server.transport.grpc.auth import RevocationList
from fedtide_server.transport.grpc.stream import ClientStream, QueuedBatch
from fedtide_server.transport.spool import Spool

_SLACK_BYTES = 4 * 2**20


class GrpcGrid(EventGrid):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.reply_bytes = _SLACK_BYTES
        """The most tensor bytes that one reply may hold."""
        self.reply_limit_name = ""
        """The setting that changes `reply_bytes`, if there is one."""
        self.revocations: RevocationList | None = None
        self.spool: Spool | None = None
        self._loop = loop
        self._lock = threading.Lock()
        self._nodes: dict[int, tuple[ClientStream, str]] = {}
        self._open: dict[str, tuple[int, QueuedBatch]] = {}
        self._arrived: dict[str, Message] = {}
        self._next_node = itertools.count(flower_internals.SERVER_NODE + 1)
        # The prefix keeps a reply meant for an earlier server from matching a request of this one.
        prefix = secrets.token_hex(6)
        self._next_id = (f"{prefix}-{number}" for number in itertools.count())

    def get_node_ids(self) -> list[int]:
        with self._lock:
            return list(self._nodes)

    def client_of(self, node: int) -> str | None:
        entry = self._nodes.get(node)
        return entry[1] if entry else None

    def expect_model(self, size_in_bytes: int, spool: Spool) -> None:
        self.spool = spool
        self.reply_bytes = 2 * size_in_bytes + _SLACK_BYTES

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        if self.spool:
            self.spool.begin_round()
        ids = []
        by_stream: dict[ClientStream, dict[str, Message]] = defaultdict(dict)
        batches = []
        with self._lock:
            for message in messages:
                ids.append(message_id := next(self._next_id))
                flower_internals.set_id(message, message_id)
                if entry := self._nodes.get(message.metadata.dst_node_id):
                    by_stream[entry[0]][message_id] = message
                else:
                    self._fail(message_id, message.metadata.dst_node_id)
            for stream, requests in by_stream.items():
                # A process works through its requests in turn, so a deadline must not always hit the same.
                queue = random.sample(list(requests.values()), len(requests))
                batches.append(batch := QueuedBatch(stream, queue, set(requests)))
                self._open |= {id: (request.metadata.dst_node_id, batch) for id, request in requests.items()}
        self._loop.call_soon_threadsafe(_enqueue, batches)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that are in, in the order they arrived. Each is delivered once."""
        wanted = set(message_ids)
        with self._lock:
            return [self._arrived.pop(id) for id in list(self._arrived) if id in wanted]

    def cancel(self, message_ids: Iterable[str]) -> None:
        with self._lock:
            for message_id in message_ids:
                self._arrived.pop(message_id, None)
                if batch := self._close(message_id):
                    self._loop.call_soon_threadsafe(batch.stream.cancel, batch, [message_id])

    def dismiss(self, node: int, reason: str, *, bad_input: bool) -> None:
        if entry := self._nodes.get(node):
            cause = Close.REFUSED if bad_input else Close.FAILED
            self._loop.call_soon_threadsafe(entry[0].close, cause, reason)

    def release(self, nodes: Collection[int]) -> None:
        for stream in {entry[0] for node in nodes if (entry := self._nodes.get(node))}:
            if all(node in nodes for node in stream.nodes):
                self._loop.call_soon_threadsafe(
                    stream.close, Close.FINISHED, "This client is no longer on the roster."
                )

    def revoked_clients(self) -> list[str]:
        if not self.revocations:
            return []
        with self._lock:
            revoked = self.revocations.revoked_among(self.certificates)
            if revoked:
                self.certificates = {
                    id: label for id, label in self.certificates.items() if id not in revoked
                }
        return revoked

    def note_hello(self, hello: Hello, certificate: str | None) -> None:
        ids, now = list(hello.clients), self.clock()
        with self._lock:
            if certificate:
                self.certificates = self.certificates | dict.fromkeys(ids, certificate)
            if hello.HasField("hours"):
                starts = (now + start for start in hello.hours.starts)
                hours = Hours(hello.hours.period, tuple(zip(starts, hello.hours.lengths, strict=False)))
                self.hours = self.hours | dict.fromkeys(ids, hours)
            elif any(id in self.hours for id in ids):
                self.hours = {id: hours for id, hours in self.hours.items() if id not in ids}

    def register(self, stream: ClientStream) -> None:
        with self._lock:
            stream.nodes = [next(self._next_node) for _ in stream.clients]
            self._nodes |= {
                node: (stream, client) for node, client in zip(stream.nodes, stream.clients, strict=True)
            }
        self.wake()

    def unregister(self, stream: ClientStream) -> None:
        """The stream is gone, and its open requests fail now rather than at the deadline."""
        with self._lock:
            for node in stream.nodes:
                self._nodes.pop(node, None)
            for message_id, (node, batch) in list(self._open.items()):
                if batch.stream is stream:
                    self._close(message_id)
                    self._fail(message_id, node)
        self.wake()

    def awaits(self, stream: ClientStream, wire: WireMessage) -> bool:
        """Whether a message answers a request that is still open and went to its sender."""
        node, batch = self._open.get(wire.reply_to, (0, None))
        return batch is not None and batch.stream is stream and node == wire.node

    def deliver(self, reply: Message, held_seconds: float) -> None:
        message_id = reply.metadata.reply_to_message_id
        now = time.monotonic()
        with self._lock:
            if not (batch := self._close(message_id)):
                return
            self._arrived[message_id] = reply
            # The clocks of the two ends are never compared. What the client does not account for is transit.
            total = now - batch.queued_at
            train = held_seconds if 0 <= held_seconds <= total else total
            download = min((batch.written_at or now) - batch.queued_at, total - train)
            # Nobody clears these under a stock strategy, so they must not grow without end.
            if len(self.traffic.trips) < len(self._nodes):
                self.traffic.trips.append(RoundTrip(download, train, total - train - download))
        self.wake()

    def _close(self, message_id: str) -> QueuedBatch | None:
        _, batch = self._open.pop(message_id, (0, None))
        if batch:
            batch.open_ids.discard(message_id)
        return batch

    def _fail(self, message_id: str, node: int) -> None:
        self._arrived[message_id] = failed(
            message_id, node, flower_internals.ErrorCode.NODE_UNAVAILABLE, "it disconnected"
        )


def _enqueue(batches: list[QueuedBatch]) -> None:
    for batch in batches:
        batch.stream.enqueue(batch)
