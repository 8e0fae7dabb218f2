"""Whether the other end of a connection within this machine belongs to this user.

The operating system knows who owns each socket, so there is no secret to set up, and none to steal.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import psutil

from fedtide_proto.wire.address import Address

_Socket = tuple[Address, Address]
"""Its own address, and that of the other end."""

_HAS_TABLES = sys.platform == "linux"
_ESTABLISHED = "01"
_ATTEMPTS = 3
"""A table that changes while it is read can lack a row, and a socket has no owner until it is accepted."""
_PAUSE_SECONDS = 0.05


def is_own_client(peer: Address, port: int) -> bool:
    """Whether this user owns the socket at `peer` that is connected to this `port`."""
    peer = _plain(*peer)
    return _is_seen(lambda: any(near == peer and far.port == port for near, far in _users_sockets(peer.port)))


def is_own_server(port: int) -> bool:
    """Whether this process is connected to this `port` of the machine, and this user owns the other ends."""

    def owned() -> bool:
        ends = {
            (far, near) for near, far in _sockets_of(psutil.Process()) if far.port == port and far.is_loopback
        }
        return bool(ends) and ends <= set(_users_sockets(port))

    return _is_seen(owned)


def _is_seen(condition: Callable[[], bool]) -> bool:
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _PAUSE_SECONDS)
        if condition():
            return True
    return False


def _users_sockets(port: int) -> Iterator[_Socket]:
    """The connected sockets of this user that have this port at their own end."""
    if not _HAS_TABLES:
        user = psutil.Process().username()
        for pid in psutil.pids():
            with suppress(psutil.Error):  # It has ended, or is another user's.
                if (process := psutil.Process(pid)).username() == user:
                    yield from (own for own in _sockets_of(process) if own[0].port == port)
        return
    # Linux names each socket's owner, also for a process that may not be inspected, such as an SSH tunnel's.
    wanted = f":{port:04X}"
    for name in "tcp6", "tcp":
        with suppress(FileNotFoundError), Path("/proc/net", name).open(encoding="utf-8") as table:
            for _, near, far, state, _, _, _, owner, *_ in (row.split() for row in table if wanted in row):
                if near.endswith(wanted) and state == _ESTABLISHED and int(owner) == os.geteuid():
                    yield _from_table(near), _from_table(far)


def _sockets_of(process: psutil.Process) -> list[_Socket]:
    connected = (own for own in process.net_connections("tcp") if own.status == psutil.CONN_ESTABLISHED)
    return [(_plain(*own.laddr), _plain(*own.raddr)) for own in connected]


def _from_table(text: str) -> Address:
    """The host is written as 32-bit numbers in the machine's byte order, and in hexadecimal like the port."""
    host, port = text.split(":")
    words = (int(host[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(host), 8))
    return _plain(b"".join(words), int(port, 16))


def _plain(host: str | bytes, port: int) -> Address:
    """A socket for both families shows 127.0.0.1 as ::ffff:127.0.0.1."""
    address = ip_address(host)
    return Address(str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address), port)
