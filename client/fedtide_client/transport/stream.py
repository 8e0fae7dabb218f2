"""The client's end of one stream: requests in, replies out."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from queue import Empty, SimpleQueue

from flwr.app import Context, Message

from fedtide_client.transport.worker import PendingRequest, Worker
from fedtide_proto.errors import MalformedError
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Frame, Hello
from fedtide_proto.wire.framing import Unpacker, pack


class Stream:
    def __init__(self, hello: Hello, worker: Worker, contexts: Mapping[str, Context]) -> None:
        self.hello = hello
        self._worker = worker
        self._contexts = contexts
        self._by_node: dict[int, Context] = {}
        self._pending: dict[str, PendingRequest] = {}
        self._unpacker: Unpacker | None = None
        self._cancelled: set[str] = set()
        """Requests of the batch that is still arriving."""
        self._outbox: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()

    def outgoing(self) -> Iterator[bytes]:
        yield Frame(hello=self.hello).SerializeToString()
        while (frames := self._next_frames()) is not None:
            yield from frames

    def _next_frames(self) -> Iterable[bytes] | None:
        try:
            return self._outbox.get(timeout=limits.HEARTBEAT_SECONDS)
        except Empty:
            return [Frame().SerializeToString()]

    def receive(self, frame: Frame, chunks: Sequence[memoryview]) -> None:
        match frame.WhichOneof("kind"):
            case "welcome":
                for node, client in zip(frame.welcome.nodes, self.hello.clients, strict=False):
                    self._by_node[node] = self._contexts[client]
                    self._contexts[client].node_id = node
            case "ping":
                self._outbox.put([frame.SerializeToString()])
            case "cancel":
                self._cancel(frame.cancel.ids)
            case "batch":
                self._unpacker = Unpacker(frame.batch, limits.BATCH_BYTES)
        if self._unpacker:
            self._unpacker.feed(chunks)
            if self._unpacker.complete:
                for request in self._unpacker.messages():
                    if request.metadata.message_id not in self._cancelled:
                        self._accept(request)
                self._unpacker = None
                self._cancelled.clear()

    def close(self) -> None:
        self._cancel(list(self._pending))
        self._outbox.put(None)

    def _accept(self, request: Message) -> None:
        request_id, context = request.metadata.message_id, self._by_node.get(request.metadata.dst_node_id)
        if context is None:
            raise MalformedError("The server sent a request for a client that this process does not host.")

        def answer(reply: Message, held_seconds: float) -> None:
            self._outbox.put(self._upload(request_id, reply, held_seconds))

        self._pending[request_id] = pending = PendingRequest(request, context, answer, time.monotonic())
        self._worker.add(pending)

    def _upload(self, request_id: str, reply: Message, held_seconds: float) -> Iterator[bytes]:
        """Yield the reply's frames, unless the request was cancelled while the reply waited to be sent."""
        if self._pending.pop(request_id, None):
            yield from pack([reply], held_seconds)

    def _cancel(self, ids: Iterable[str]) -> None:
        for request_id in ids:
            if pending := self._pending.pop(request_id, None):
                pending.request = None
            elif self._unpacker:
                self._cancelled.add(request_id)
