"""Web proxies, slow links and other releases, between a real client and a real server."""

import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

import grpc
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedtide.flower import join, listen
from fedtide_client.transport import connection
from fedtide_client.transport.proxy import Proxy as WebProxy
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Close, Frame
from fedtide_server.transport.grpc.server import SERVICE
from support import bowls, free_address, until
from support.proxy import Proxy, tinyproxy
from support.wire import hello, make_certs, stream

NODE = {"partition-id": 0}


def echo_app():
    app = ClientApp()
    app.train()(lambda message, context: Message(message.content, reply_to=message))
    return app


def joining(address, **arguments):
    future = Future()

    def work():
        try:
            future.set_result(
                join(echo_app(), address, node_config=NODE, **{"give_up_after": 60} | arguments)
            )
        except Exception as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


def request(node, size):
    return Message(RecordDict({"config": ConfigRecord({"data": bytes(size)})}), node, "train")


@pytest.fixture
def certs(tmp_path):
    return make_certs(tmp_path / "certs", "0")


def test_a_client_trains_through_a_web_proxy_with_mutual_tls(fedtide, tmp_path, certs):
    path = bowls.write(tmp_path, [[4.0]], 100)
    with tinyproxy(tmp_path, "BasicAuth site open-sesame") as proxy:
        url = f"http://site:open%2Dsesame@{proxy}"
        client = fedtide.client(path, "0", "--certs", certs / "clients/0", "--proxy", url)
        client.says(f"The proxy at {proxy} answers 5")
        fedtide.server(path, "--certs", certs / "server").succeeds()
        assert f"through the proxy at {proxy}" in client.succeeds()
    assert "sesame" not in client.output
    assert f"CONNECT {fedtide.address}" in (tmp_path / "tinyproxy.log").read_text()
    assert bowls.point(tmp_path / "run") == pytest.approx([4 * (1 - 0.95**200)])


def test_a_named_proxy_is_used_whatever_the_environment_says(tmp_path, certs, monkeypatch):
    address = free_address()
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with tinyproxy(tmp_path) as proxy, Proxy(proxy) as road, listen(address, certs=certs / "server") as grid:
        client = joining(address, certs=certs / "clients/0", proxy=road.address)
        [node] = until(grid.get_node_ids)
        road.cut()
        [node] = until(lambda: set(grid.get_node_ids()) - {node})
        [reply] = grid.send_and_receive([request(node, 5_000_000)])
        assert len(reply.content["config"]["data"]) == 5_000_000
        grid.dismiss(node, "Go home.", bad_input=True)
        assert "Go home." in str(client.exception(60))


@pytest.mark.parametrize(
    ("setting", "login", "words"),
    [
        ("BasicAuth site right", "", "407.*a login"),
        ("BasicAuth site right", "site:wrong@", "40[17].*a login"),
        ("ConnectPort 443", "", "403.*allow CONNECT"),
    ],
)
def test_a_proxys_refusal_is_named(tmp_path, setting, login, words):
    with tinyproxy(tmp_path, setting) as proxy, pytest.raises(InputError, match=words) as refusal:
        joining(free_address(), proxy=f"http://{login}{proxy}").result(60)
    assert "wrong" not in str(refusal.value)


def test_the_servers_name_is_checked_through_a_proxy(tmp_path, certs):
    address = free_address().replace("127.0.0.1", "127.0.0.2")
    with (
        tinyproxy(tmp_path) as proxy,
        listen(address, certs=certs / "server"),
        pytest.raises(InputError, match=r"not for the host name 127\.0\.0\.2"),
    ):
        joining(address, certs=certs / "clients/0", proxy=proxy).result(60)


def test_a_proxy_that_is_down_is_named():
    proxy = free_address()
    with pytest.raises(FedtideError, match=f"The proxy at {proxy} does not answer"):
        joining(free_address(), proxy=proxy, give_up_after=0).result(60)


def test_plain_text_does_not_go_to_a_proxy_on_another_machine(monkeypatch):
    server, proxy = free_address(), free_address()
    monkeypatch.setattr(Address, "is_loopback", property(lambda address: str(address) == server))
    with pytest.raises(InputError, match=f"{proxy} is not a loopback address"):
        joining(server, proxy=proxy).result(60)


def test_a_proxy_in_the_environment_is_mentioned_and_not_used(monkeypatch, caplog):
    with Proxy(free_address()) as decoy:
        monkeypatch.setenv("https_proxy", f"http://site:secret@{decoy.address}")
        with pytest.raises(FedtideError, match=r"https_proxy is set.*`proxy`") as failure:
            joining(free_address(), give_up_after=0).result(60)
        assert not decoy.connections
    assert "secret" not in str(failure.value) + caplog.text


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("proxy:3128", "proxy:3128"),
        (" HTTP://a:b@c@proxy:8080/\n", "proxy:8080"),
        ("http://[::1]", "[::1]:80"),
    ],
)
def test_a_proxy_is_read_as_users_write_it(text, address):
    assert str(WebProxy.parse(text).address) == address


@pytest.mark.parametrize(
    "text", ["socks5://a:secret@h:1", "https://h:1", "http://a:secret/x@h:1", "h:port", ":1"]
)
def test_a_bad_proxy_is_refused_without_its_password(text):
    with pytest.raises(InputError, match="http://HOST:PORT") as refusal:
        WebProxy.parse(text)
    assert "secret" not in str(refusal.value)


def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 3)


def test_a_slow_link_keeps_its_connection_and_a_cut_one_is_noticed_at_both_ends(monkeypatch):
    """Each direction takes twice as long as a connection may be silent."""
    shorten_timeouts(monkeypatch)
    address = free_address()
    with Proxy(address, bytes_per_second=400_000) as link:
        with listen(address) as grid:
            client = joining(link.address)
            [node] = until(grid.get_node_ids)
            [reply] = grid.send_and_receive([request(node, 2_500_000)])
            assert reply.has_content(), reply.error
            assert link.connections == 1

            link.refusing = True
            link.silence()
            until(lambda: not grid.get_node_ids())
            link.refusing = False
            until(grid.get_node_ids)
        client.result(60)


BUSY_CLIENT = """
import ctypes, sys
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from fedtide.flower import join
from fedtide_proto.wire import limits

def train(message, context):
    ctypes.PyDLL(None).sleep(5)  # A call into C that keeps the global interpreter lock.
    return Message(RecordDict(), reply_to=message)

limits.HEARTBEAT_SECONDS, limits.SILENCE_SECONDS = 0.3, 3
app = ClientApp()
app.train()(train)
join(app, sys.argv[1], node_config={"partition-id": 0})
"""


def test_a_busy_client_stays_and_a_frozen_one_is_dropped_even_in_a_download(monkeypatch):
    shorten_timeouts(monkeypatch)
    address = free_address()
    with listen(address) as grid, subprocess.Popen([sys.executable, "-c", BUSY_CLIENT, address]) as client:
        try:
            [node] = until(grid.get_node_ids)
            [reply] = grid.send_and_receive([request(node, 1)])
            assert reply.has_content(), reply.error
            client.send_signal(signal.SIGSTOP)
            [reply] = grid.send_and_receive([request(node, 50_000_000)], timeout=100)
            assert reply.error.reason == "it disconnected"
        finally:
            client.kill()


def test_a_client_of_another_protocol_is_told_to_upgrade(caplog):
    address = free_address()
    with listen(address), stream(address) as bare:
        closing = bare.send(hello("0", version=2)).receive().close
    assert closing.cause == Close.REFUSED
    assert "Upgrade the client" in closing.reason
    assert closing.reason in caplog.text


@contextmanager
def other_server(**methods):
    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {
        name: grpc.stream_stream_rpc_method_handler(method, Frame.FromString, Frame.SerializeToString)
        for name, method in methods.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_insecure_port(address := free_address())
    server.start()
    try:
        yield address
    finally:
        server.stop(0)


def test_another_grpc_service_is_told_from_a_fedtide_server():
    with (
        other_server(Other=lambda *_: iter(())) as address,
        pytest.raises(InputError, match="not a Fedtide server"),
    ):
        joining(address).result(60)


def test_two_releases_of_one_protocol_work_together_and_both_say_so(monkeypatch, caplog):
    monkeypatch.setattr(connection, "release", lambda: "9.9")
    address = free_address()
    with listen(address) as grid:
        client = joining(address)
        until(grid.get_node_ids)
    client.result(60)
    assert "Client 0 runs Fedtide 9.9, and this server" in caplog.text
    assert "and this client 9.9" in caplog.text
