"""The server's end of one client process's stream."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from flwr.app import Message

from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Cancel, Close, Frame, Hello
from fedtide_proto.wire.framing import pack


@dataclass
class QueuedBatch:
    """The requests that go to one process together."""

    stream: "ClientStream"
    messages: Sequence[Message]
    """Emptied once written, so that the model is not kept alive."""
    open_ids: set[str]
    queued_at: float = field(default_factory=time.monotonic)
    written_at: float | None = None


class ClientStream:
    """Used on the event loop's thread only."""

    def __init__(self, hello: Hello) -> None:
        self.instance = hello.instance
        self.clients = [] if hello.idle else list(hello.clients)
        self.idle_clients = len(hello.clients) if hello.idle else 0
        self.nodes: list[int] = []
        self.heard = False
        self.answered = asyncio.Event()
        """Set when a Ping has come back, or never will."""
        self.ended = asyncio.Event()
        self._urgent: deque[Frame] = deque()
        self._batches: deque[QueuedBatch] = deque()
        self._ready = asyncio.Event()

    def say(self, frame: Frame) -> None:
        """Send a frame ahead of any tensors."""
        self._urgent.append(frame)
        self._ready.set()

    def close(self, cause: Close.Cause.ValueType, reason: str = "") -> None:
        self.say(Frame(close=Close(cause=cause, reason=reason)))

    def enqueue(self, batch: QueuedBatch) -> None:
        self._batches.append(batch)
        self._ready.set()

    def cancel(self, batch: QueuedBatch, ids: Iterable[str]) -> None:
        """Requests that have not left yet are dropped here, so a stalled process builds no backlog."""
        if not any(queued is batch for queued in self._batches):
            self.say(Frame(cancel=Cancel(ids=ids)))
        elif not batch.open_ids:
            self._batches = deque(queued for queued in self._batches if queued is not batch)

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            if not self._urgent:
                self.say(Frame())

    async def write(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Send whatever is queued, until a Close frame has gone."""
        frames: Iterable[bytes] = iter(())
        batch = None
        while True:
            if self._urgent:
                frame = self._urgent.popleft()
                await send(frame.SerializeToString())
                if frame.HasField("close"):
                    return
            elif batch:
                if not await _send_next(frames, send):
                    batch.written_at, batch = time.monotonic(), None
            elif self._batches:
                batch = self._batches.popleft()
                frames, batch.messages = pack(batch.messages), ()
                # The messages leave at once: a Cancel frame must not overtake them.
                await _send_next(frames, send)
            else:
                self._ready.clear()
                await self._ready.wait()


async def _send_next(frames: Iterable[bytes], send: Callable[[bytes], Awaitable[None]]) -> bool:
    for frame in frames:
        await send(frame)
        return True
    return False
