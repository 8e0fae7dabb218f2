"""What Fedtide's own framing saves over putting each chunk into a protobuf message, in CPU time.

python benchmarks/framing.py
"""

import time

import torch
from flwr.app import Message, RecordDict

from fedtide.runtime.allocator import reuse_memory
from fedtide_proto import flower_internals
from fedtide_proto.messages.training import write_tensors
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Frame
from fedtide_proto.wire.framing import pack, read_frame

TRANSFERS = 20
"""In a round of ten clients."""


def milliseconds(transfer):
    def once():
        began = time.process_time()
        for _ in range(TRANSFERS):
            transfer()
        return 1000 * (time.process_time() - began)

    return min(once() for _ in range(30))


if __name__ == "__main__":
    reuse_memory()
    flower_internals.allow_messages()
    arrays = write_tensors({"parameters": torch.rand(228_586)})
    message = Message(RecordDict({"arrays": arrays}), 2, "train")

    def by_hand():
        return [read_frame(frame, limits.FRAME_BYTES) for frame in pack([message])]

    def by_protobuf():
        frame = Frame(batch=header.batch, chunks=[bytes(arrays["parameters"].data)])
        return Frame.FromString(frame.SerializeToString()).chunks[0]

    header = by_hand()[0][0]
    print(f"By hand {milliseconds(by_hand):.1f} ms a round, by protobuf {milliseconds(by_protobuf):.1f} ms")
