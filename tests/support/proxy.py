"""A loopback TCP relay that can be slow, cut or silent, and Debian's web proxy."""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

from support import free_address, require, until


class Proxy:
    def __init__(self, target, bytes_per_second=None):
        self.bytes_per_second = bytes_per_second
        self.connections = 0
        self.refusing = False
        host, port = target.split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._silent = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        for end in self._sockets:
            _shut(end)
            end.close()

    def cut(self):
        for end in list(self._sockets):
            _shut(end)

    def silence(self):
        """The open connections pass nothing more, not even their closing, as when a cable is pulled."""
        self._silent.update(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += near, far
                for pair in (near, far), (far, near):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2048 if self.bytes_per_second else 65536):
                if source not in self._silent:
                    sink.sendall(data)
                if rate := self.bytes_per_second:
                    time.sleep(len(data) / rate)
        if source not in self._silent:
            _shut(sink)


@contextmanager
def tinyproxy(folder, *settings):
    """Gives its address. It logs to tinyproxy.log in the folder."""
    binary, address = require(shutil.which("tinyproxy"), "tinyproxy-bin"), free_address()
    host, port = address.split(":")
    lines = f"Listen {host}", f"Port {port}", f"Allow {host}", "Timeout 600", "LogLevel Connect", *settings
    (folder / "tinyproxy.conf").write_text("\n".join(lines) + "\n")

    def listens():
        with suppress(OSError), socket.create_connection((host, port)):
            return True

    with (
        (folder / "tinyproxy.log").open("w") as log,
        subprocess.Popen([binary, "-d", "-c", folder / "tinyproxy.conf"], stdout=log, stderr=log) as process,
    ):
        try:
            until(lambda: process.poll() is not None or listens())
            assert process.poll() is None
            yield address
        finally:
            process.kill()


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
