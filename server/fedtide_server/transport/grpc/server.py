"""Starts and stops the gRPC server, which runs on a thread of its own."""

import asyncio
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedtide_proto.errors import DivergenceError, IncompleteError, InputError, UnresumableError
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import DESCRIPTOR, Close
from fedtide_proto.wire.tls import Identity
from fedtide_server.transport.grpc.auth import RevocationList
from fedtide_server.transport.grpc.grid import GrpcGrid
from fedtide_server.transport.grpc.servicer import FleetServicer, Sites

SERVICE = DESCRIPTOR.services_by_name["Fleet"].full_name
_GRACE_SECONDS = 3
_OWN_FILES = 128


def _most_connections(clients: int) -> int:
    """Fewer than the process can open, or idle connections could keep it from writing a checkpoint."""
    wanted = 2 * clients + limits.SPARE_CONNECTIONS
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted + _OWN_FILES:
        soft = wanted + _OWN_FILES if hard == resource.RLIM_INFINITY else min(wanted + _OWN_FILES, hard)
        with suppress(ValueError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_FILES
    return wanted


class GrpcServer:
    """A context in which `grid` is served at `address`.

    Leaving it normally tells the clients that the run is over, and so does an error that ends the run for
    good. After an interruption or any other error, they wait for the server to come back.
    """

    def __init__(
        self,
        address: Address,
        roster: Collection[str] | None,
        *,
        certs: Path | None = None,
        insecure: bool = False,
        resumable: Callable[[], bool] = lambda: True,
        sites: Sites | None = None,
    ) -> None:
        """`certs` is the server's folder from `fedtide certs`.

        Without them, only this user's processes may join, unless the server is `insecure`.
        """
        credentials = revocations = None
        if certs:
            identity = Identity.load(certs, "server")
            identity.warn_of_expiry()
            authority, key, certificate = identity.pems()
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
            revocations = RevocationList(identity)
        if not (credentials or insecure or address.is_loopback):
            raise InputError(
                f"Other machines can reach {address}, so the server requires TLS. Make certificates with "
                "`fedtide certs init` and add --certs certs/server, or add --insecure on a network you "
                'trust. In Python, those are certs="certs/server" and insecure=True.'
            )
        self.address = address
        self._clients = limits.CLIENTS_PER_STREAM if roster is None else len(roster)
        self._credentials = credentials
        self._own_user_only = not (credentials or insecure)
        self._resumable = resumable
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fedtide-grpc", daemon=True)
        self.grid = GrpcGrid(self._loop)
        self._service = FleetServicer(self.grid, roster, revocations, sites)

    def __enter__(self) -> Self:
        self.address.check_free("--listen")
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def finish(self) -> None:
        """Tell the clients that the run is over, and from now on tell everyone who joins."""
        self._loop.call_soon_threadsafe(self._service.close, Close(cause=Close.FINISHED))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(self._closing(error)), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _closing(self, error: BaseException | None) -> Close | None:
        if error is None or isinstance(error, IncompleteError):
            return Close(cause=Close.FINISHED)
        if not isinstance(error, Exception):
            return None
        if isinstance(error, DivergenceError):
            return Close(cause=Close.FAILED, reason=f"The server stopped. {error}")
        # The error's own text can describe the data of the server or of another site.
        reason = "The server stopped on an error, which its own log explains."
        if isinstance(error, UnresumableError) or not self._resumable():
            return Close(cause=Close.FAILED, reason=f"{reason} The run is over. Ask whoever runs the server.")
        return Close(cause=Close.SUSPENDED, reason=reason)

    async def _start(self) -> None:
        connections, milliseconds = _most_connections(self._clients), int(limits.HELLO_SECONDS * 1000)
        options = (
            *limits.channel_options(),
            # Without this a second server could share the port and take half the clients.
            ("grpc.so_reuseport", 0),
            ("grpc.max_allowed_incoming_connections", connections),
            ("grpc.server_handshake_timeout_ms", milliseconds),
            # Idle means without a stream, so a client that is waiting or training is never idle.
            ("grpc.max_connection_idle_ms", milliseconds),
            # A compressed frame would be inflated before its size could be checked.
            ("grpc.compression_enabled_algorithms_bitset", 1),
        )
        self._server = grpc.aio.server(options=options, maximum_concurrent_rpcs=connections)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Connect": grpc.stream_stream_rpc_method_handler(self._service.connect),
            "Poll": grpc.unary_unary_rpc_method_handler(self._service.poll),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        status = health.aio.HealthServicer()
        await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, self._server)
        if self._credentials:
            port = self._server.add_secure_port(str(self.address), self._credentials)
        else:
            port = self._server.add_insecure_port(str(self.address))
        self.address = self.address._replace(port=port)
        self._service.private_port = port if self._own_user_only else None
        await self._server.start()
        self._review = asyncio.create_task(self._service.review_certificates())

    async def _stop(self, closing: Close | None) -> None:
        self._review.cancel()
        self._service.close(closing)
        await self._server.stop(_GRACE_SECONDS)
