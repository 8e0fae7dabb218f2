"""Both ways of finding a socket's owner: Linux's tables, and the processes' own lists used elsewhere."""

import os
import socket

import psutil
import pytest

from fedtide_proto.wire import local_peers
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.local_peers import is_own_client, is_own_server


@pytest.fixture(params=[True, False], ids=["tables", "processes"], autouse=True)
def _either_way(request, monkeypatch):
    monkeypatch.setattr(local_peers, "_HAS_TABLES", request.param and local_peers._HAS_TABLES)
    monkeypatch.setattr(local_peers, "_PAUSE_SECONDS", 0)


@pytest.fixture(params=["127.0.0.1", "::ffff:127.0.0.1"] if socket.has_dualstack_ipv6() else ["127.0.0.1"])
def ends(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection((request.param, port)) as near, listener.accept()[0] as far:
            yield near, far, Address(*far.getpeername()), port


def test_each_end_of_ones_own_connection_is_recognised_until_it_is_closed(ends):
    near, far, peer, port = ends
    assert is_own_client(peer, port)
    assert is_own_server(port)
    assert not is_own_client(peer, port + 1)
    assert not is_own_client(peer._replace(host="127.0.0.2"), port)
    near.close()
    far.close()
    assert not is_own_client(peer, port)
    assert not is_own_server(port)


def test_another_users_connection_is_not(ends, monkeypatch):
    *_, peer, port = ends
    names, own = iter(range(10**9)), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: own + 1)
    monkeypatch.setattr(psutil.Process, "username", lambda process: next(names))
    assert not is_own_client(peer, port)
    assert not is_own_server(port)
