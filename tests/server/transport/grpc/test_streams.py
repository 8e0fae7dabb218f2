"""The Grid against a client that is scripted frame by frame."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import pytest
import torch
from flwr.app import Message, RecordDict

from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.training import read_tensors, write_tensors
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Cancel, Frame, Hello
from fedtide_proto.wire.framing import Unpacker, pack
from fedtide_server.transport.grpc.server import GrpcServer
from support import until
from support.wire import hello, stream


class Puppet:
    def __init__(self, channel, id):
        self.outbox = SimpleQueue()
        self.outbox.put(Frame(hello=Hello(version=limits.VERSION, clients=[id], instance=id)))
        connect = channel.stream_stream(
            "/fedtide.v1.Fleet/Connect", Frame.SerializeToString, Frame.FromString
        )
        self.call = connect(iter(self.outbox.get, None))
        [self.node] = next(self.call).welcome.nodes

    def request(self):
        frame = next(frame for frame in self.call if frame.HasField("batch"))
        return Unpacker(frame.batch, 0).messages()[0]

    def send(self, frames):
        for frame in frames:
            self.outbox.put(frame)


@contextmanager
def puppet(server, id):
    with grpc.insecure_channel(str(server.address)) as channel:
        client = Puppet(channel, id)
        yield client
        client.outbox.put(None)


@pytest.fixture
def server():
    with GrpcServer(Address("127.0.0.1", 0), ["a", "b"]) as server:
        yield server


def ask(server, client):
    [message_id] = server.grid.push_messages([Message(RecordDict(), client.node, "train")])
    return message_id, client.request()


def answer(request, value, size=1):
    return [
        *map(
            Frame.FromString,
            pack(
                [
                    Message(
                        RecordDict({"x": write_tensors({"x": torch.full([size], value)})}), reply_to=request
                    )
                ]
            ),
        )
    ]


def value_of(server, message_id):
    [reply] = until(lambda: server.grid.pull_messages([message_id]))
    return read_tensors(reply.content, "x")["x"][0]


def test_late_and_repeated_replies_are_never_delivered(server):
    with puppet(server, "a") as client:
        late_id, late = ask(server, client)
        server.grid.cancel([late_id])
        twice_id, twice = ask(server, client)
        last_id, last = ask(server, client)
        client.send(answer(late, 1.0) + answer(twice, 2.0) + answer(twice, 3.0) + answer(last, 4.0))
        assert value_of(server, last_id) == 4
        assert value_of(server, twice_id) == 2
        assert not server.grid.pull_messages([late_id, twice_id, last_id])


def test_a_client_cannot_answer_for_another(server):
    with puppet(server, "a") as first, puppet(server, "b") as second:
        (first_id, first_request), (second_id, second_request) = ask(server, first), ask(server, second)
        second.send(answer(first_request, 9.0) + answer(second_request, 2.0))
        assert value_of(server, second_id) == 2
        first.send(answer(first_request, 1.0))
        assert value_of(server, first_id) == 1


def test_half_an_upload_is_a_disconnection(server):
    with puppet(server, "a") as client:
        message_id, request = ask(server, client)
        frames = answer(request, 1.0, size=limits.CHUNK_BYTES // 4 + 1)
        assert len(frames) == 2
        client.send([frames[0], None])
        [reply] = until(lambda: server.grid.pull_messages([message_id]))
    assert reply.error.code == ErrorCode.NODE_UNAVAILABLE
    assert not server.grid.get_node_ids()


def test_frames_that_a_dying_process_left_in_transit_do_not_keep_its_successor_out(server, monkeypatch):
    monkeypatch.setattr(limits, "PING_SECONDS", 100)
    with stream(server.address) as old, stream(server.address) as new:
        old.send(hello("a", instance="old")).receive()
        new.send(hello("a", instance="new"))
        assert old.receive().HasField("ping")
        received = server.grid.traffic.received
        old.send(Frame(cancel=Cancel(ids=["any"])))
        until(lambda: server.grid.traffic.received > received)
        old.close()
        assert new.receive().HasField("welcome")
