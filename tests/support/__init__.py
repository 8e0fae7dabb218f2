"""What several test modules share."""

import os
import socket
import time
from contextlib import suppress

import pytest

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = iter(range(20_000 + os.getpid() % 100 * 8 + _worker % 8, 32_000, 8))


def require(present, package):
    """Skip for a missing system package on a user's machine, and fail for it in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the system package {package}")
    return present


def free_address():
    """Never the same twice, and below the ports that the system hands to outgoing connections."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise OSError("no free port is left")


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
