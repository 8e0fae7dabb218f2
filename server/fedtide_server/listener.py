"""Starts and stops the gRPC server, which runs on a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Collection
from types import TracebackType
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedtide_proto import limits
from fedtide_proto.address import Address
from fedtide_proto.errors import DivergenceError, InputError
from fedtide_proto.fleet_pb2 import DESCRIPTOR, Farewell, Frame
from fedtide_server.grpc_grid import GrpcGrid
from fedtide_server.service import FleetService

SERVICE = DESCRIPTOR.services_by_name["Fleet"].full_name
_GRACE_SECONDS = 3


def check_free(address: Address, flag: str) -> None:
    """Fail with the system's own reason, which gRPC would hide."""
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {address}: {cause}. Free that port, or give {flag} another address."
        ) from error


class Listener:
    """A context in which `grid` is served at `address`.

    Leaving it normally tells the clients that the run is over. After an interruption or a fault that
    a resume can mend they are told nothing, and so wait for the server to come back.
    """

    def __init__(
        self,
        address: Address,
        roster: Collection[str] | None,
        credentials: grpc.ServerCredentials | None = None,
    ) -> None:
        self.address = address
        self._credentials = credentials
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fedtide-grpc", daemon=True)
        self.grid = GrpcGrid(self._loop)
        self._service = FleetService(self.grid, roster)

    def __enter__(self) -> Self:
        check_free(self.address, "--listen")
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        farewell = None
        if error is None:
            farewell = Farewell(cause=Farewell.FINISHED)
        elif isinstance(error, DivergenceError):
            farewell = Farewell(cause=Farewell.FAILED, reason=f"The server stopped. {error}")
        asyncio.run_coroutine_threadsafe(self._stop(farewell), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _start(self) -> None:
        # Without this option a second server could share the port and take half the clients.
        self._server = grpc.aio.server(options=(*limits.CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)))
        attend = grpc.stream_stream_rpc_method_handler(
            self._service.attend, Frame.FromString, Frame.SerializeToString
        )
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, {"Attend": attend})]
        )
        status = health.aio.HealthServicer()
        await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, self._server)
        if self._credentials:
            port = self._server.add_secure_port(str(self.address), self._credentials)
        else:
            port = self._server.add_insecure_port(str(self.address))
        self.address = self.address._replace(port=port)
        await self._server.start()

    async def _stop(self, farewell: Farewell | None) -> None:
        self._service.close(farewell)
        await self._server.stop(_GRACE_SECONDS)
