"""The Fleet service: who may join, and the life of a stream. All streams share one event loop."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from fedtide_proto.errors import InputError, MalformedError, listing
from fedtide_proto.rate_limited_log import RateLimitedLog
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Close, Frame, Hello, Offer, Ping, SiteState, Welcome
from fedtide_proto.wire.framing import Unpacker, read_frame
from fedtide_proto.wire.tls import check_speaks_for
from fedtide_proto.wire.versions import describe_release, release
from fedtide_server.transport.grpc.auth import PeerCertificate, RevocationList, check_own_user
from fedtide_server.transport.grpc.grid import GrpcGrid
from fedtide_server.transport.grpc.stream import ClientStream

# Bytes, so that a frame's size is known before it is parsed.
Context = ServicerContext[bytes, bytes]
_REVIEW_SECONDS = 1.0


class Sites(Protocol):
    """Offers a study, and keeps the answers."""

    study: str

    @property
    def answers(self) -> Mapping[str, str]: ...

    def poll(self, state: SiteState) -> Offer: ...

    def note_clients(self, ids: Sequence[str]) -> None: ...


class FleetServicer:
    def __init__(
        self,
        grid: GrpcGrid,
        roster: Collection[str] | None,
        revocations: RevocationList | None = None,
        sites: Sites | None = None,
    ) -> None:
        """With no roster, any id may join. With `revocations`, certificates decide who may claim an id."""
        self.private_port: int | None = None
        """The server's port, if only this user's processes may join."""
        self._grid = grid
        self._roster = roster
        self._streams: set[ClientStream] = set()
        self._holders: dict[str, ClientStream] = {}
        self._revocations = revocations
        self._sites = sites
        grid.revocations, grid.answers = revocations, sites.answers if sites else {}
        self._certificates: dict[ClientStream, PeerCertificate] = {}
        self._log = RateLimitedLog("refusal")
        self._release_log = RateLimitedLog()
        self._warn_once = lru_cache(1_000)(RateLimitedLog("refusal").warn)
        self._unidentified = 0
        self._closing: Close | None = None

    async def connect(self, _: AsyncIterator[bytes], context: Context) -> None:
        if self._unidentified >= limits.UNIDENTIFIED_STREAMS:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "too many clients are joining at once")
        self._unidentified += 1
        try:
            stream = await self._admit(context)
        except InputError as refusal:
            self._log.warn(f"Refused a client at {context.peer()}. {refusal}")
            closing = Frame(close=Close(cause=Close.REFUSED, reason=str(refusal)))
            # gRPC would log a traceback for each client that has left without hearing this.
            with suppress(grpc.aio.BaseError, TimeoutError):
                await asyncio.wait_for(context.write(closing.SerializeToString()), limits.HELLO_SECONDS)
            return
        finally:
            self._unidentified -= 1
        if stream is None:
            return

        async def send(data: bytes) -> None:
            self._grid.traffic.sent += len(data)
            await context.write(data)

        work = stream.write(send), stream.send_heartbeats(), self._read(stream, context), stream.ended.wait()
        tasks = [asyncio.ensure_future(coroutine) for coroutine in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._release(stream)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def poll(self, request: bytes, context: Context) -> bytes:
        try:
            certificate = await self._authenticate(context)
            state = _read_site_state(request)
            self._check(state.hello, certificate)
            if not (self._sites and certificate):
                raise InputError("Only `fedtide server` with --certs offers a study.")
        except InputError as refusal:
            # A site that this study does not need keeps asking, which is worth one line.
            self._warn_once(f"Offered a site nothing. {refusal}")
            return Offer(refusal=str(refusal)).SerializeToString()
        offer = self._sites.poll(state)
        offer.finished |= self._closing is not None
        return offer.SerializeToString()

    def close(self, closing: Close | None) -> None:
        """End every stream. Without a Close frame, clients keep trying to come back."""
        self._closing = closing
        for stream in self._streams:
            if closing:
                stream.close(closing.cause, closing.reason)
            else:
                stream.ended.set()

    async def review_certificates(self) -> None:
        """End the streams whose certificates are revoked or expire. TLS looks only when they begin."""
        while self._revocations:
            await asyncio.sleep(_REVIEW_SECONDS)
            self._revocations.refresh()
            for stream, certificate in list(self._certificates.items()):
                try:
                    self._revocations.check(certificate)
                except InputError as refusal:
                    del self._certificates[stream]
                    self._log.warn(f"Dropped a client. {refusal}")
                    self._drop(stream, Close.REFUSED, str(refusal))

    async def _authenticate(self, context: Context) -> PeerCertificate | None:
        if self.private_port:
            await asyncio.to_thread(check_own_user, context.peer(), self.private_port)
        if not self._revocations:
            return None
        certificate = PeerCertificate.of(next(iter(context.auth_context()["x509_pem_cert"])))
        self._revocations.check(certificate)
        return certificate

    async def _admit(self, context: Context) -> ClientStream | None:
        certificate = await self._authenticate(context)
        if (hello := await _read_hello(context)) is None:
            return None
        self._check(hello, certificate)
        stream = ClientStream(hello)
        # Ids can change hands while a holder is being pinged, so look again after each.
        while holder := next((self._holders[id] for id in stream.clients if id in self._holders), None):
            await self._displace(holder, stream)
        self._streams.add(stream)
        self._grid.idle_clients += stream.idle_clients
        if certificate:
            self._certificates[stream] = certificate
        self._holders |= dict.fromkeys(stream.clients, stream)
        self._grid.note_hello(hello, certificate.label if certificate else None)
        self._grid.register(stream)
        if self._sites:
            self._sites.note_clients(hello.clients)
        study = self._sites.study if self._sites else ""
        stream.say(Frame(welcome=Welcome(nodes=stream.nodes, release=release(), study=study)))
        if hello.release not in ("", release()):
            self._release_log.warn(
                f"Client {listing(hello.clients)} runs {describe_release(hello.release)}, and this server "
                f"{release()}. They share a protocol, but may not train alike.",
                key=(hello.clients[0], hello.release[:40]),
            )
        if self._closing:
            stream.say(Frame(close=self._closing))
        return stream

    def _check(self, hello: Hello, certificate: PeerCertificate | None) -> None:
        if hello.version != limits.VERSION:
            older = "client" if hello.version < limits.VERSION else "server"
            raise InputError(
                f"The client runs {describe_release(hello.release)}, with protocol version "
                f"{hello.version}. The server runs Fedtide {release()}, with version {limits.VERSION}. "
                f"Upgrade the {older}."
            )
        ids = hello.clients
        if not 0 < len(ids) <= limits.CLIENTS_PER_STREAM or len(set(ids)) < len(ids):
            raise InputError(f"A process must name from 1 to {limits.CLIENTS_PER_STREAM:,} different ids.")
        if not all(0 < len(id) <= limits.ID_LENGTH and id.isprintable() for id in ids):
            raise InputError(f"A client id must be from 1 to {limits.ID_LENGTH} printable characters.")
        hours = hello.hours
        numbers = [hours.period, *hours.starts, *hours.lengths]
        if hello.HasField("hours") and not (
            hours.period > 0 and len(numbers) < 200 and all(0 <= n < 1e9 for n in numbers)
        ):
            raise InputError(
                "A client's --online hours must be at most 99 spans, in a period of under 30 years."
            )
        if certificate:
            check_speaks_for(certificate.clients, ids)
        if self._roster is not None and (unknown := [id for id in hello.clients if id not in self._roster]):
            raise InputError(
                f"The server's roster has no client {listing(unknown)}. Whoever runs the server can add it "
                "with `fedtide roster add`." + ("" if certificate else " Or give --id one that it has.")
            )

    async def _displace(self, holder: ClientStream, stream: ClientStream) -> None:
        """Drop the stream that holds one of the newcomer's ids if it is dead, or else refuse."""
        if not stream.instance or holder.instance != stream.instance:
            holder.heard = False
            holder.answered.clear()
            holder.say(Frame(ping=Ping()))
            # Wait even if other frames arrive, since a killed process leaves some in transit.
            with suppress(TimeoutError):
                await asyncio.wait_for(holder.answered.wait(), limits.PING_SECONDS)
            if holder.heard and not holder.ended.is_set():
                taken = [id for id in stream.clients if self._holders.get(id) is holder]
                raise InputError(
                    f"Client {listing(taken)} is already connected from another process. "
                    "Stop that process, or give this one another --id."
                )
        self._release(holder)

    def _drop(self, stream: ClientStream, cause: Close.Cause.ValueType, reason: str) -> None:
        """Its clients stop counting now. The stream ends even if nobody reads the Close frame."""
        stream.close(cause, reason)
        self._grid.unregister(stream)
        asyncio.get_running_loop().call_later(limits.PING_SECONDS, stream.ended.set)

    def _release(self, stream: ClientStream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
            self._grid.idle_clients -= stream.idle_clients
            self._certificates.pop(stream, None)
            for client in stream.clients:
                del self._holders[client]
            self._grid.unregister(stream)
        stream.ended.set()
        stream.answered.set()

    async def _read(self, stream: ClientStream, context: Context) -> None:
        unpacker = None
        try:
            while isinstance(data := await context.read(), bytes):
                stream.heard = True
                self._grid.traffic.received += len(data)
                unpacker = self._take(stream, data, unpacker)
                del data  # An idle stream must not hold its last chunk.
        except MalformedError as error:
            self._log.warn(f"Dropped client {listing(stream.clients)}: {error}.")
            self._drop(stream, Close.FAILED, f"The server dropped this client: {error}.")
        else:
            return
        await stream.ended.wait()

    def _take(self, stream: ClientStream, data: bytes, unpacker: Unpacker | None) -> Unpacker | None:
        """Add a frame to the reply that is under way, and deliver the reply once it is whole."""
        frame, chunks = read_frame(data)
        if frame.HasField("ping"):
            stream.answered.set()
        if frame.HasField("batch"):
            if unpacker or len(frame.batch.messages) != 1:
                raise MalformedError("a batch must hold one reply, and follow a finished batch")
            awaited = self._grid.awaits(stream, frame.batch.messages[0])
            grid = self._grid
            unpacker = Unpacker(
                frame.batch,
                grid.reply_bytes,
                keep=awaited,
                spool=grid.spool.place if grid.spool else None,
                setting=grid.reply_limit_name,
            )
        if unpacker is None:
            if chunks:
                raise MalformedError("tensor bytes came without a batch")
            return None
        unpacker.feed(chunks)
        if not unpacker.complete:
            return unpacker
        if unpacker.keep:
            self._grid.deliver(unpacker.messages()[0], unpacker.batch.messages[0].held_seconds)
        return None


def _read_site_state(data: bytes) -> SiteState:
    if len(data) <= limits.HELLO_BYTES:
        with suppress(DecodeError):
            return SiteState.FromString(data)
    raise InputError(f"A site's poll is damaged, or over the limit of {limits.HELLO_BYTES:,} bytes.")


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
