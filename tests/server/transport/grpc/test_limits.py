"""What a connection can take from the server before, or without, saying who it is."""

import socket
import ssl
from contextlib import ExitStack, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedtide_proto import rate_limited_log
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Batch, Close, Frame, Tensor, WireMessage
from fedtide_server.transport.grpc.server import SERVICE, GrpcServer
from support import until
from support.wire import BareStream, channel, hello, make_certs, stream

HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def serving(**options):
    return GrpcServer(Address("127.0.0.1", 0), ["0", "1"], **options)


def read_until_closed(connection):
    """The bytes that came first. It times out if the server keeps the connection."""
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while data := connection.recv(4096):
            received += data
    return received


@pytest.mark.parametrize("tls", [False, True])
def test_the_standard_health_service_answers(tls, tmp_path):
    certs = make_certs(tmp_path, "0")
    with (
        serving(certs=certs / "server" if tls else None) as server,
        channel(server.address, certs / "clients/0" if tls else None) as line,
    ):
        check = health_pb2_grpc.HealthStub(line).Check
        for service in "", SERVICE:
            answer = check(health_pb2.HealthCheckRequest(service=service), timeout=60)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as failure:
            check(health_pb2.HealthCheckRequest(service="another"), timeout=60)
        assert failure.value.code() == grpc.StatusCode.NOT_FOUND


def test_silent_connections_are_closed_at_every_stage_but_a_silent_client_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HELLO_SECONDS", 1.5)
    own = make_certs(tmp_path, "0") / "clients/0"
    context = ssl.create_default_context(cafile=own / "ca.crt")
    context.load_cert_chain(own / "client.crt", own / "client.key")
    context.set_alpn_protocols(["h2"])
    with serving(certs=tmp_path / "server") as server, ExitStack() as stack:
        client = stack.enter_context(stream(server.address, own))
        assert client.send(hello("0")).receive().HasField("welcome")
        tcp, *secured = [stack.enter_context(socket.create_connection(server.address, 30)) for _ in range(3)]
        tls, http = [
            stack.enter_context(context.wrap_socket(s, server_hostname="localhost")) for s in secured
        ]
        http.sendall(HTTP2_GREETING)
        no_hello = stack.enter_context(stream(server.address, own))

        assert read_until_closed(tcp) == b""
        read_until_closed(tls)
        while b"idle" not in (data := http.recv(4096)):
            assert data
        assert list(no_hello.call) == []
        assert len(server.grid.get_node_ids()) == 1


def test_connections_past_the_limit_are_closed_at_once(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_CONNECTIONS", 3)
    monkeypatch.setattr(limits, "HELLO_SECONDS", 100)
    with serving() as server, ExitStack() as stack:
        for _ in range(2 * 2 + 3):
            assert stack.enter_context(socket.create_connection(server.address, 30)).recv(1)
        assert read_until_closed(stack.enter_context(socket.create_connection(server.address, 30))) == b""
        stack.close()

        def admitted():
            with socket.create_connection(server.address, 30) as connection, suppress(ConnectionError):
                return connection.recv(1)

        until(admitted)


def test_streams_without_a_hello_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "UNIDENTIFIED_STREAMS", 3)
    monkeypatch.setattr(limits, "HELLO_SECONDS", 100)
    with serving() as server, channel(server.address) as line:
        streams = [BareStream(line) for _ in range(5)]
        until(lambda: sum(bare.call.done() for bare in streams) == 2)
        assert {bare.call.code() for bare in streams if bare.call.done()} == {grpc.StatusCode.UNAVAILABLE}
        waiting = next(bare for bare in streams if not bare.call.done())
        assert waiting.send(hello("0")).receive().HasField("welcome")
        for bare in streams:
            bare.close()


def test_idle_streams_are_limited_too(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_CONNECTIONS", 0)
    with serving() as server, channel(server.address) as line:
        streams = []
        for _ in range(2 * 2):
            streams.append(BareStream(line))
            assert streams[-1].send(hello("0", idle=True)).receive().HasField("welcome")
        streams.append(BareStream(line).send(hello("0", idle=True)))
        assert streams[-1].call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        for bare in streams:
            bare.close()


@pytest.mark.parametrize(
    ("first", "words"),
    [
        (hello("0", version=limits.VERSION + 1), "Upgrade the server"),
        (hello(), "from 1 to 20,000"),
        (hello("0", "0"), "different ids"),
        (hello(*map(str, range(limits.CLIENTS_PER_STREAM + 1))), "from 1 to 20,000"),
        (hello("x" * (limits.ID_LENGTH + 1)), "1 to 128 printable"),
        (hello("\x1b[2J"), "printable"),
        (hello("7"), "roster has no client 7"),
        (hello("0", instance="x" * limits.HELLO_BYTES), "first frame"),
        (Frame(batch=Batch()), "did not begin with a Hello"),
        (b"\xff\xff\xff", "did not begin with a Hello"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_first_frame_is_refused_with_its_reason(first, words):
    with serving() as server, stream(server.address) as bare:
        closing = bare.send(first).receive().close
        assert closing.cause == Close.REFUSED
        assert words in closing.reason
        assert server.grid.get_node_ids() == []


def test_an_oversized_frame_is_refused_on_its_announced_length():
    """Only the five bytes of gRPC's own header are sent, so nothing can have been buffered."""

    def http2(kind, flags, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + (1).to_bytes(4) + payload

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/{SERVICE}/Connect",
        ":authority": "localhost",
        "te": "trailers",
        "content-type": "application/grpc",
    }
    block = b"".join(bytes([0, len(k), *k.encode(), len(v), *v.encode()]) for k, v in headers.items())
    announcement = b"\0" + (limits.FRAME_BYTES + 1).to_bytes(4)
    with serving() as server, socket.create_connection(server.address, 30) as connection:
        connection.sendall(HTTP2_GREETING + http2(1, 4, block) + http2(0, 0, announcement))
        received = b""
        while b"larger than max" not in received:
            received += (data := connection.recv(4096))
            assert data


def test_a_compressed_frame_is_not_inflated():
    with serving() as server, stream(server.address, compression=grpc.Compression.Gzip) as bare:
        bare.send(hello("0", instance="x" * 1000))
        assert bare.call.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (Frame(batch=Batch(messages=[WireMessage()], tensors=[Tensor(size=2**50)])), "bytes of tensors"),
        (
            Frame(batch=Batch(messages=[WireMessage()], tensors=[Tensor()] * (limits.TENSORS + 1))),
            "50,001 tensors",
        ),
        (
            Frame(batch=Batch(messages=[WireMessage(id="x" * limits.HEADER_BYTES)])),
            "beside a frame's tensors",
        ),
        (Frame(chunks=[b""] * (limits.TENSORS + 1)), "chunks"),
        (Frame(chunks=[b"x"]), "without a batch"),
        (b"\x1a\x02\xff\xff", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_client_that_breaks_a_limit_is_dropped_alone(frame, words):
    with serving() as server, stream(server.address) as other, stream(server.address) as bare:
        nodes = other.send(hello("1")).receive().welcome.nodes
        bare.send(hello("0")).receive()
        closing = bare.send(frame).receive().close
        assert closing.cause == Close.FAILED
        assert words in closing.reason
        assert server.grid.get_node_ids() == list(nodes)


def test_refusals_cannot_flood_the_log(caplog):
    with serving() as server, channel(server.address) as line:
        for number in range(200):
            bare = BareStream(line).send(hello("stranger"))
            if number % 2:  # The others leave without waiting for the answer.
                assert "stranger" in bare.receive().close.reason
            bare.close()
    rate_limited_log.flush()
    shown = [message for message in caplog.messages if "stranger" in message]
    assert len(shown) == rate_limited_log.SHOWN + 1
    assert int(shown[-1].split()[0]) >= 100 - rate_limited_log.SHOWN
