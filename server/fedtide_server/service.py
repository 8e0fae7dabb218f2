"""The Fleet service: who may join, and the life of a stream. All streams share one event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import suppress

import grpc
from grpc.aio import ServicerContext

from fedtide_proto import limits
from fedtide_proto.errors import InputError, MalformedError, listing
from fedtide_proto.fleet_pb2 import Farewell, Frame, Hello, Ping, Welcome
from fedtide_proto.parcels import Unpacker
from fedtide_server.grpc_grid import GrpcGrid
from fedtide_server.link import Link

log = logging.getLogger("fedtide")

Context = ServicerContext[Frame, Frame]


class FleetService:
    def __init__(self, grid: GrpcGrid, roster: Collection[str] | None) -> None:
        """With no roster, any id may join."""
        self._grid = grid
        self._roster = None if roster is None else dict.fromkeys(roster)
        self._links: set[Link] = set()
        self._holders: dict[str, Link] = {}
        self._unidentified = 0
        self._farewell: Farewell | None = None

    async def attend(self, _: AsyncIterator[Frame], context: Context) -> None:
        if self._unidentified >= limits.UNIDENTIFIED_STREAMS:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "too many clients are joining at once")
        self._unidentified += 1
        try:
            link = await self._admit(context)
        except InputError as refusal:
            log.warning("Refused a client at %s. %s", context.peer(), refusal)
            await context.write(Frame(farewell=Farewell(cause=Farewell.REFUSED, reason=str(refusal))))
            return
        finally:
            self._unidentified -= 1
        if link is None:
            return

        async def send(frame: Frame) -> None:
            self._grid.count(sent=frame.ByteSize())
            await context.write(frame)

        work = link.write(send), self._read(link, context), link.ended.wait()
        tasks = [asyncio.ensure_future(coroutine) for coroutine in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._release(link)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def close(self, farewell: Farewell | None) -> None:
        """End every stream. Without a farewell, clients keep trying to come back."""
        self._farewell = farewell
        for link in self._links:
            if farewell:
                link.farewell(farewell.cause, farewell.reason)
            else:
                link.ended.set()

    async def _admit(self, context: Context) -> Link | None:
        frame = None
        with suppress(TimeoutError):
            frame = await asyncio.wait_for(context.read(), limits.HELLO_SECONDS)
        if not isinstance(frame, Frame):
            return None
        self._check(frame.hello)
        link = Link(frame.hello)
        # Ids can change hands while a rival is being pinged, so look again after each.
        while rival := next((self._holders[id] for id in link.clients if id in self._holders), None):
            await self._displace(rival, link)
        self._links.add(link)
        self._holders |= dict.fromkeys(link.clients, link)
        self._grid.seat(link)
        link.say(Frame(welcome=Welcome(nodes=link.nodes)))
        if self._farewell:
            link.say(Frame(farewell=self._farewell))
        return link

    def _check(self, hello: Hello) -> None:
        if hello.version != limits.VERSION:
            raise InputError(
                f"The client speaks protocol version {hello.version} and the server {limits.VERSION}. "
                "Install the same release of Fedtide on both."
            )
        ids = hello.clients
        if not 0 < len(ids) <= limits.CLIENTS_PER_STREAM or len(set(ids)) < len(ids):
            raise InputError(f"A process must name from 1 to {limits.CLIENTS_PER_STREAM:,} different ids.")
        if not all(0 < len(id) <= limits.ID_LENGTH and id.isprintable() for id in ids):
            raise InputError(f"A client id must be from 1 to {limits.ID_LENGTH} printable characters.")
        if self._roster is not None and (unknown := [id for id in ids if id not in self._roster]):
            raise InputError(
                f"The server's roster has no client {listing(unknown)}. "
                "Give --id one that is under [clients] in the server's experiment file."
            )

    async def _displace(self, rival: Link, link: Link) -> None:
        """Drop the stream that holds one of the newcomer's ids if it is dead, or else refuse."""
        if not link.instance or rival.instance != link.instance:
            rival.heard.clear()
            rival.say(Frame(ping=Ping()))
            with suppress(TimeoutError):
                await asyncio.wait_for(rival.heard.wait(), limits.PING_SECONDS)
            if rival.heard.is_set() and not rival.ended.is_set():
                taken = [id for id in link.clients if self._holders.get(id) is rival]
                raise InputError(
                    f"Client {listing(taken)} is already connected from another process. "
                    "Stop that process, or give this one another --id."
                )
        self._release(rival)

    def _release(self, link: Link) -> None:
        if link in self._links:
            self._links.remove(link)
            for client in link.clients:
                del self._holders[client]
            self._grid.unseat(link)
        link.ended.set()
        link.heard.set()

    async def _read(self, link: Link, context: Context) -> None:
        unpacker = None
        try:
            while isinstance(frame := await context.read(), Frame):
                link.heard.set()
                self._grid.count(received=frame.ByteSize())
                unpacker = self._take(link, frame, unpacker)
                del frame  # An idle stream must not hold its last chunk.
        except MalformedError as error:
            log.warning("Dropped client %s: %s.", listing(link.clients), error)
            link.farewell(Farewell.FAILED, f"The server dropped this client: {error}.")
            self._grid.unseat(link)
            await asyncio.sleep(limits.PING_SECONDS)  # Time for the farewell to leave.

    def _take(self, link: Link, frame: Frame, unpacker: Unpacker | None) -> Unpacker | None:
        """Add a frame to the reply that is under way, and deliver the reply once it is whole."""
        if frame.HasField("parcel"):
            if unpacker or len(frame.parcel.letters) != 1:
                raise MalformedError("a parcel must hold one reply, and follow a finished parcel")
            awaited = self._grid.awaits(link, frame.parcel.letters[0])
            unpacker = Unpacker(frame.parcel, self._grid.reply_bytes, keep=awaited)
        if unpacker is None:
            if frame.chunks:
                raise MalformedError("tensor bytes came without a parcel")
            return None
        unpacker.feed(frame.chunks)
        if not unpacker.complete:
            return unpacker
        if unpacker.keep:
            self._grid.deliver(unpacker.messages()[0], unpacker.parcel.letters[0].held_seconds)
        return None
