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
from fedtide_proto.wire.fleet_pb2 import Frame, Hello
from fedtide_proto.wire.fleet_pb2_grpc import FleetStub
from fedtide_proto.wire.framing import Unpacker, pack
from fedtide_server.transport.grpc.server import GrpcServer
from support import until


class Puppet:
    def __init__(self, channel, id):
        self.outbox = SimpleQueue()
        self.outbox.put(Frame(hello=Hello(version=limits.VERSION, clients=[id], instance=id)))
        self.call = FleetStub(channel).Attend(iter(self.outbox.get, None))
        [self.node] = next(self.call).welcome.nodes

    def order(self):
        frame = next(frame for frame in self.call if frame.HasField("parcel"))
        return Unpacker(frame.parcel, 0).messages()[0]

    def send(self, frames):
        for frame in frames:
            self.outbox.put(frame)


@contextmanager
def puppet(listener, id):
    with grpc.insecure_channel(str(listener.address)) as channel:
        client = Puppet(channel, id)
        yield client
        client.outbox.put(None)


@pytest.fixture
def listener():
    with GrpcServer(Address("127.0.0.1", 0), ["a", "b"]) as listener:
        yield listener


def ask(listener, client):
    [message_id] = listener.grid.push_messages([Message(RecordDict(), client.node, "train")])
    return message_id, client.order()


def answer(order, value, size=1):
    return [
        *map(
            Frame.FromString,
            pack(
                [Message(RecordDict({"x": write_tensors({"x": torch.full([size], value)})}), reply_to=order)]
            ),
        )
    ]


def value_of(listener, message_id):
    [reply] = until(lambda: listener.grid.pull_messages([message_id]))
    return read_tensors(reply.content, "x")["x"][0]


def test_late_and_repeated_replies_are_never_delivered(listener):
    with puppet(listener, "a") as client:
        late_id, late = ask(listener, client)
        listener.grid.withdraw([late_id])
        twice_id, twice = ask(listener, client)
        last_id, last = ask(listener, client)
        client.send(answer(late, 1.0) + answer(twice, 2.0) + answer(twice, 3.0) + answer(last, 4.0))
        assert value_of(listener, last_id) == 4
        assert value_of(listener, twice_id) == 2
        assert not listener.grid.pull_messages([late_id, twice_id, last_id])


def test_a_client_cannot_answer_for_another(listener):
    with puppet(listener, "a") as first, puppet(listener, "b") as second:
        (first_id, first_order), (second_id, second_order) = ask(listener, first), ask(listener, second)
        second.send(answer(first_order, 9.0) + answer(second_order, 2.0))
        assert value_of(listener, second_id) == 2
        first.send(answer(first_order, 1.0))
        assert value_of(listener, first_id) == 1


def test_half_an_upload_is_a_disconnection(listener):
    with puppet(listener, "a") as client:
        message_id, order = ask(listener, client)
        frames = answer(order, 1.0, size=limits.CHUNK_BYTES // 4 + 1)
        assert len(frames) == 2
        client.send([frames[0], None])
        [reply] = until(lambda: listener.grid.pull_messages([message_id]))
    assert reply.error.code == ErrorCode.NODE_UNAVAILABLE
    assert not listener.grid.get_node_ids()
