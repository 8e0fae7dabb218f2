"""The loopback port between a site's child process and its server."""

import asyncio
import gc
import socket
import threading

from fedtide_client.transport.tunnel import Tunnel


def test_a_relay_that_still_waits_for_the_server_outlives_the_childs_connection(monkeypatch, caplog):
    closed = threading.Event()

    async def relay(self, reader, writer):
        writer.close()
        await writer.wait_closed()
        asyncio.get_running_loop().call_soon(closed.set)
        await asyncio.Future()

    monkeypatch.setattr(Tunnel, "_relay", relay)
    tunnel = Tunnel(None)
    with socket.create_connection(tunnel.address):
        assert closed.wait(30)
    gc.collect()
    assert "destroyed" not in caplog.text
