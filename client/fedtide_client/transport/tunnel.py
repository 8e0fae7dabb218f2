"""A loopback port that leads to the server, so that a site's child process needs no key and no proxy."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from fedtide_client.transport.handshake import tls_context
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.errors import InputError
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.local_peers import is_own_client

_BUFFER_BYTES = 2**20


class Tunnel:
    """It adds TLS to the bytes of this user's processes, and passes them on unread."""

    def __init__(self, options: Callable[[], ClientOptions]) -> None:
        """`options` is called for each connection, which so has the latest certificate."""
        self._options = options
        self._relays: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._accept, "127.0.0.1", 0, limit=_BUFFER_BYTES)
        )
        self.address = Address(*self._server.sockets[0].getsockname())
        threading.Thread(target=self._loop.run_forever, name="fedtide-tunnel", daemon=True).start()
        self.is_open = False
        """While it is not, every connection is turned away."""

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Once the child has gone, nothing else refers to the task, which still has the server to close."""
        self._relays.add(task := asyncio.create_task(self._relay(reader, writer)))
        task.add_done_callback(self._relays.discard)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The child tries again, and the supervisor's own calls report what is wrong.
        with closing(writer), suppress(OSError, InputError):
            peer = Address(*writer.get_extra_info("peername"))
            if not (self.is_open and await asyncio.to_thread(is_own_client, peer, self.address.port)):
                return
            options = self._options()
            connect = options.proxy.open_tunnel if options.proxy else socket.create_connection
            from_server, to_server = await asyncio.open_connection(
                ssl=tls_context(options.identity),
                sock=await asyncio.to_thread(connect, options.server, limits.HELLO_SECONDS),
                server_hostname=options.server.host,
                limit=_BUFFER_BYTES,
            )
            await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with closing(target), suppress(OSError):
        while data := await source.read(_BUFFER_BYTES):
            target.write(data)
            await target.drain()
