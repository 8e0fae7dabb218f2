"""The server's end of one client process's stream."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from flwr.app import Message

from fedtide_proto.wire.fleet_pb2 import Farewell, Frame, Hello, Withdrawal
from fedtide_proto.wire.framing import pack


@dataclass
class QueuedBatch:
    """The orders that go to one process together."""

    link: "ClientStream"
    messages: Sequence[Message]
    """Emptied once written, so that the model is not kept alive."""
    open_ids: set[str]
    queued_at: float = field(default_factory=time.monotonic)
    written_at: float | None = None


class ClientStream:
    """Used on the event loop's thread only."""

    def __init__(self, hello: Hello) -> None:
        self.instance = hello.instance
        self.clients = [] if hello.resting else list(hello.clients)
        self.nodes: list[int] = []
        self.heard = asyncio.Event()
        self.ended = asyncio.Event()
        self._urgent: deque[Frame] = deque()
        self._shipments: deque[QueuedBatch] = deque()
        self._ready = asyncio.Event()

    def say(self, frame: Frame) -> None:
        """Send a frame ahead of any tensors."""
        self._urgent.append(frame)
        self._ready.set()

    def farewell(self, cause: Farewell.Cause.ValueType, reason: str = "") -> None:
        self.say(Frame(farewell=Farewell(cause=cause, reason=reason)))

    def ship(self, shipment: QueuedBatch) -> None:
        self._shipments.append(shipment)
        self._ready.set()

    def withdraw(self, shipment: QueuedBatch, ids: Iterable[str]) -> None:
        """Orders that have not left yet are dropped here, so a stalled process builds no backlog."""
        if not any(queued is shipment for queued in self._shipments):
            self.say(Frame(withdrawal=Withdrawal(ids=ids)))
        elif not shipment.open_ids:
            self._shipments = deque(queued for queued in self._shipments if queued is not shipment)

    async def write(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Send whatever is queued, until a farewell has gone."""
        frames: Iterable[bytes] = iter(())
        shipment = None
        while True:
            if self._urgent:
                frame = self._urgent.popleft()
                await send(frame.SerializeToString())
                if frame.HasField("farewell"):
                    return
            elif shipment:
                if not await _send_next(frames, send):
                    shipment.written_at, shipment = time.monotonic(), None
            elif self._shipments:
                shipment = self._shipments.popleft()
                frames, shipment.messages = pack(shipment.messages), ()
                # The letters leave at once: a withdrawal must not overtake them.
                await _send_next(frames, send)
            else:
                self._ready.clear()
                await self._ready.wait()


async def _send_next(frames: Iterable[bytes], send: Callable[[bytes], Awaitable[None]]) -> bool:
    for frame in frames:
        await send(frame)
        return True
    return False
