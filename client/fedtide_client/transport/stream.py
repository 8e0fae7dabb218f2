"""The client's end of one stream: orders in, replies out."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from queue import SimpleQueue

from flwr.app import Context, Message

from fedtide_client.transport.worker import Job, Worker
from fedtide_proto.errors import MalformedError
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Frame, Hello
from fedtide_proto.wire.framing import Unpacker, pack


class Stream:
    def __init__(self, hello: Hello, desk: Worker, contexts: Mapping[str, Context]) -> None:
        self.hello = hello
        self._desk = desk
        self._contexts = contexts
        self._by_node: dict[int, Context] = {}
        self._jobs: dict[str, Job] = {}
        self._unpacker: Unpacker | None = None
        self._withdrawn: set[str] = set()
        """Letters of the parcel that is still arriving."""
        self._outbox: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()

    def outgoing(self) -> Iterator[bytes]:
        yield Frame(hello=self.hello).SerializeToString()
        while (frames := self._outbox.get()) is not None:
            yield from frames

    def receive(self, frame: Frame, chunks: Sequence[memoryview]) -> None:
        match frame.WhichOneof("kind"):
            case "welcome":
                for node, client in zip(frame.welcome.nodes, self.hello.clients, strict=False):
                    self._by_node[node] = self._contexts[client]
                    self._contexts[client].node_id = node
            case "ping":
                self._outbox.put([frame.SerializeToString()])
            case "withdrawal":
                self._withdraw(frame.withdrawal.ids)
            case "parcel":
                self._unpacker = Unpacker(frame.parcel, limits.PARCEL_BYTES)
        if self._unpacker:
            self._unpacker.feed(chunks)
            if self._unpacker.complete:
                for order in self._unpacker.messages():
                    if order.metadata.message_id not in self._withdrawn:
                        self._accept(order)
                self._unpacker = None
                self._withdrawn.clear()

    def close(self) -> None:
        self._withdraw(list(self._jobs))
        self._outbox.put(None)

    def _accept(self, order: Message) -> None:
        order_id, context = order.metadata.message_id, self._by_node.get(order.metadata.dst_node_id)
        if context is None:
            raise MalformedError("The server sent an order for a client that this process does not host.")

        def answer(reply: Message, held_seconds: float) -> None:
            self._outbox.put(self._upload(order_id, reply, held_seconds))

        self._jobs[order_id] = job = Job(order, context, answer, time.monotonic())
        self._desk.add(job)

    def _upload(self, order_id: str, reply: Message, held_seconds: float) -> Iterator[bytes]:
        """Nothing, if the order has been withdrawn by the time the line is free."""
        if self._jobs.pop(order_id, None):
            yield from pack([reply], held_seconds)

    def _withdraw(self, ids: Iterable[str]) -> None:
        for order_id in ids:
            if job := self._jobs.pop(order_id, None):
                job.order = None
            elif self._unpacker:
                self._withdrawn.add(order_id)
