"""The Fleet service: who may join, and the life of a stream. All streams share one event loop."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress

import grpc
from grpc.aio import ServicerContext

from fedtide_proto.errors import InputError, MalformedError, listing
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Farewell, Frame, Hello, Ping, Welcome
from fedtide_proto.wire.framing import Unpacker, read_frame
from fedtide_proto.wire.tls import check_speaks_for
from fedtide_server.monitoring.rate_limited_log import RateLimitedLog
from fedtide_server.transport.grpc.auth import PeerCertificate, RevocationList
from fedtide_server.transport.grpc.grid import GrpcGrid
from fedtide_server.transport.grpc.stream import ClientStream

# Bytes, so that a frame's size is known before it is parsed.
Context = ServicerContext[bytes, bytes]
_REVIEW_SECONDS = 1.0


class FleetServicer:
    def __init__(
        self, grid: GrpcGrid, roster: Collection[str] | None, withdrawals: RevocationList | None = None
    ) -> None:
        """With no roster, any id may join. With `withdrawals`, certificates decide who may claim an id."""
        self._grid = grid
        self._roster = None if roster is None else dict.fromkeys(roster)
        self._links: set[ClientStream] = set()
        self._holders: dict[str, ClientStream] = {}
        self._withdrawals = withdrawals
        self._badges: dict[ClientStream, PeerCertificate] = {}
        self._log = RateLimitedLog()
        self._unidentified = 0
        self._farewell: Farewell | None = None

    async def attend(self, _: AsyncIterator[bytes], context: Context) -> None:
        if self._unidentified >= limits.UNIDENTIFIED_STREAMS:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "too many clients are joining at once")
        self._unidentified += 1
        try:
            link = await self._admit(context)
        except InputError as refusal:
            self._log.warn(f"Refused a client at {context.peer()}. {refusal}")
            farewell = Frame(farewell=Farewell(cause=Farewell.REFUSED, reason=str(refusal)))
            # gRPC would log a traceback for each client that has left without hearing this.
            with suppress(grpc.aio.BaseError, TimeoutError):
                await asyncio.wait_for(context.write(farewell.SerializeToString()), limits.HELLO_SECONDS)
            return
        finally:
            self._unidentified -= 1
        if link is None:
            return

        async def send(data: bytes) -> None:
            self._grid.count(sent=len(data))
            await context.write(data)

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

    async def review_certificates(self) -> None:
        """End the streams whose certificates are withdrawn or expire. TLS looks only when they begin."""
        while self._withdrawals:
            await asyncio.sleep(_REVIEW_SECONDS)
            self._withdrawals.refresh()
            for link, badge in list(self._badges.items()):
                try:
                    self._withdrawals.check(badge)
                except InputError as refusal:
                    del self._badges[link]
                    self._log.warn(f"Dropped a client. {refusal}")
                    self._drop(link, Farewell.REFUSED, str(refusal))

    async def _admit(self, context: Context) -> ClientStream | None:
        badge = None
        if self._withdrawals:
            badge = PeerCertificate.of(next(iter(context.auth_context()["x509_pem_cert"])))
            self._withdrawals.check(badge)
        if (hello := await _read_hello(context)) is None:
            return None
        self._check(hello)
        if badge:
            check_speaks_for(badge.clients, hello.clients)
        self._check_roster(hello)
        link = ClientStream(hello)
        # Ids can change hands while a rival is being pinged, so look again after each.
        while rival := next((self._holders[id] for id in link.clients if id in self._holders), None):
            await self._displace(rival, link)
        self._links.add(link)
        if badge:
            self._badges[link] = badge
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

    def _check_roster(self, hello: Hello) -> None:
        if self._roster is not None and (unknown := [id for id in hello.clients if id not in self._roster]):
            raise InputError(
                f"The server's roster has no client {listing(unknown)}. "
                "Give --id one that is under [clients] in the server's experiment file."
            )

    async def _displace(self, rival: ClientStream, link: ClientStream) -> None:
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

    def _drop(self, link: ClientStream, cause: Farewell.Cause.ValueType, reason: str) -> None:
        """Its clients stop counting now. The stream ends even if nobody reads the farewell."""
        link.farewell(cause, reason)
        self._grid.unseat(link)
        asyncio.get_running_loop().call_later(limits.PING_SECONDS, link.ended.set)

    def _release(self, link: ClientStream) -> None:
        if link in self._links:
            self._links.remove(link)
            self._badges.pop(link, None)
            for client in link.clients:
                del self._holders[client]
            self._grid.unseat(link)
        link.ended.set()
        link.heard.set()

    async def _read(self, link: ClientStream, context: Context) -> None:
        unpacker = None
        try:
            while isinstance(data := await context.read(), bytes):
                link.heard.set()
                self._grid.count(received=len(data))
                unpacker = self._take(link, data, unpacker)
                del data  # An idle stream must not hold its last chunk.
        except MalformedError as error:
            self._log.warn(f"Dropped client {listing(link.clients)}: {error}.")
            self._drop(link, Farewell.FAILED, f"The server dropped this client: {error}.")
        else:
            return
        await link.ended.wait()

    def _take(self, link: ClientStream, data: bytes, unpacker: Unpacker | None) -> Unpacker | None:
        """Add a frame to the reply that is under way, and deliver the reply once it is whole."""
        frame, chunks = read_frame(data)
        if frame.HasField("parcel"):
            if unpacker or len(frame.parcel.letters) != 1:
                raise MalformedError("a parcel must hold one reply, and follow a finished parcel")
            awaited = self._grid.awaits(link, frame.parcel.letters[0])
            unpacker = Unpacker(frame.parcel, self._grid.reply_bytes, keep=awaited)
        if unpacker is None:
            if chunks:
                raise MalformedError("tensor bytes came without a parcel")
            return None
        unpacker.feed(chunks)
        if not unpacker.complete:
            return unpacker
        if unpacker.keep:
            self._grid.deliver(unpacker.messages()[0], unpacker.parcel.letters[0].held_seconds)
        return None


async def _read_hello(context: Context) -> Hello | None:
    data = None
    with suppress(TimeoutError):
        data = await asyncio.wait_for(context.read(), limits.HELLO_SECONDS)
    if not isinstance(data, bytes):
        return None
    if len(data) > limits.HELLO_BYTES:
        raise InputError(
            f"A first frame of {len(data):,} bytes is over the limit of {limits.HELLO_BYTES:,}. "
            "Spread the ids over more processes."
        )
    try:
        frame, _ = read_frame(data)
    except MalformedError:
        frame = Frame()
    if not frame.HasField("hello"):
        raise InputError("The stream did not begin with a Hello. Connect with `fedtide client`.")
    return frame.hello
