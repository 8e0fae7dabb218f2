"""Messages survive the wire unchanged, and damaged input gives MalformedError and nothing else."""

import tracemalloc
from contextlib import suppress

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.flower_internals import RAW
from fedtide_proto.messages.training import to_array, to_tensor, write_tensors
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Batch, Entry, Failure, Frame, Record, Tensor, WireMessage
from fedtide_proto.wire.framing import Unpacker, pack, read_frame

DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
THOROUGH = settings(max_examples=150)


def request(body, node=7):
    body = RecordDict(body) if isinstance(body, dict) else body
    return flower_internals.rebuild(
        body, id=f"to-{node}", reply_to="", node=node, type="train.local", group="3"
    )


def wire(messages):
    return list(pack(messages))


def receive(frames, most_bytes=2**30):
    """The messages, or None if the batch is not whole yet."""
    parts = list(map(read_frame, frames))
    unpacker = Unpacker(parts[0][0].batch, most_bytes)
    for _, chunks in parts:
        unpacker.feed(chunks)
    return unpacker.messages() if unpacker.complete else None


def decode(frames):
    """All that a receiver does with a batch."""
    for message in receive(frames) or ():
        for record in message.content.array_records.values() if message.has_content() else ():
            for array in record.values():
                assert to_tensor(array).shape == array.shape


def sent_and_received(tensor):
    [message] = receive(wire([request({"model": write_tensors({"w": tensor})})]))
    return to_tensor(message.content["model"]["w"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (5, 4)], ids=str)
def test_every_dtype_and_shape_survives(dtype, shape):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 99).to(getattr(torch, dtype))
    torch.testing.assert_close(sent_and_received(tensor), tensor, rtol=0, atol=0)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).view(3, 4).T,
        torch.arange(12.0)[::2],
        torch.arange(12.0).view(1, 12)[:, 3],
        torch.ones(1).expand(5),
        torch.tensor([torch.nan, -torch.inf, -0.0], requires_grad=True),
        torch.tensor([True, False, True]),
    ],
)
def test_views_and_special_values_survive(tensor):
    torch.testing.assert_close(sent_and_received(tensor), tensor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_large_tensor_travels_in_chunks(extra):
    tensor = torch.randint(256, [2 * limits.CHUNK_BYTES + extra], dtype=torch.uint8)
    encoded = wire([request({"model": write_tensors({"w": tensor})})])
    frames = list(map(Frame.FromString, encoded))
    assert [frame.SerializeToString() for frame in frames] == encoded
    assert len(frames) == 2 + (extra > 0)
    assert all(sum(map(len, frame.chunks)) <= limits.CHUNK_BYTES for frame in frames)
    assert torch.equal(sent_and_received(tensor), tensor)


def holding(array):
    record = ArrayRecord()
    record["w"] = array
    return record


def test_an_array_that_messages_share_travels_once():
    model = to_array(torch.rand(100_000))
    frames = wire(request({"model": holding(model)}, node) for node in range(2, 12))
    assert sum(map(len, frames)) < 1.01 * len(model.data)
    received = receive(frames)
    assert [message.metadata.dst_node_id for message in received] == list(range(2, 12))
    assert all(message.content["model"]["w"].data == model.data for message in received)


def alone_or_listed(*kinds):
    return st.one_of(*kinds, *(st.lists(kind, max_size=3) for kind in kinds))


NAMES = st.text(max_size=4)
NUMBERS = st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)
ARRAYS = st.binary(max_size=9).map(lambda data: Array("uint8", (len(data),), RAW, data))
BLOBS = st.binary() | st.binary(min_size=1, max_size=2).map(lambda start: start * limits.LONG_BLOB_BYTES)
VALUES = alone_or_listed(*NUMBERS, st.booleans(), st.text(), BLOBS)
RECORDS = st.one_of(
    st.dictionaries(NAMES, ARRAYS, max_size=3).map(ArrayRecord),
    st.dictionaries(NAMES, alone_or_listed(*NUMBERS), max_size=3).map(MetricRecord),
    st.dictionaries(NAMES, VALUES, max_size=3).map(ConfigRecord),
)
BODIES = st.dictionaries(NAMES, RECORDS, max_size=3)


def plain(records):
    """With repr, which tells 1 from 1.0 and True."""
    return {
        name: (
            type(record),
            [(key, v.data if isinstance(v, Array) else repr(v)) for key, v in record.items()],
        )
        for name, record in records.items()
    }


@given(BODIES)
def test_every_kind_of_record_survives(body):
    [message] = receive(wire([request(body)]))
    assert plain(message.content) == plain(body)
    metadata = message.metadata
    assert (metadata.message_id, metadata.message_type, metadata.group_id) == ("to-7", "train.local", "3")


def test_long_bytes_travel_once_and_are_limited_as_tensors():
    long = bytes(range(256)) * (limits.FRAME_BYTES // 256)
    values = {"one": long, "many": [b"short", long, b""]}
    frames = wire(request({"config": ConfigRecord(values)}, node) for node in (2, 3))
    assert sum(map(len, frames)) < 1.01 * len(long)
    assert [dict(message.content["config"]) == values for message in receive(frames)] == [True, True]
    with pytest.raises(MalformedError, match="bytes of tensors"):
        receive(frames, len(long) - 1)


def test_a_failure_survives_with_its_reason_cut_to_the_limit():
    reply = flower_internals.rebuild(
        Error(2, "é" * 5_000), id="", reply_to="to-7", node=7, type="train", group=""
    )
    [message] = receive(wire([reply]))
    assert (message.error.code, message.error.reason) == (2, "é" * limits.REASON_LENGTH)
    assert (message.metadata.src_node_id, message.metadata.reply_to_message_id) == (7, "to-7")


def test_a_failure_whose_reason_quotes_an_undecodable_file_name_survives():
    reply = flower_internals.rebuild(
        Error(2, "no caf\udce9.csv"), id="", reply_to="to-7", node=7, type="train", group=""
    )
    assert "no caf" in receive(wire([reply]))[0].error.reason


@THOROUGH
@given(BODIES, st.data())
def test_damaged_bytes_are_malformed_or_harmless(body, data):
    [frame] = map(bytearray, wire([request(body)]))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(frame)))
        frame[start : start + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    with suppress(MalformedError):
        decode([bytes(frame)])


@THOROUGH
@given(st.binary(max_size=40))
def test_arbitrary_bytes_are_malformed_or_harmless(data):
    with suppress(MalformedError):
        decode([data])


def few(strategy, least=0):
    return st.lists(strategy, min_size=least, max_size=3)


SIZES = st.sampled_from([0, 1, 2, 4, 2**31, 2**62, 2**63, 2**64 - 1])
ENTRIES = st.builds(
    Entry,
    key=NAMES,
    is_list=st.booleans(),
    reals=few(st.floats()),
    integers=few(NUMBERS[0]),
    texts=few(NAMES),
    tensor=st.integers(0, 2),
    blobs=few(st.binary(max_size=1)),
    long_blobs=st.dictionaries(st.integers(0, 2), st.integers(0, 2)),
)
LETTERS = st.builds(
    WireMessage,
    reply_to=NAMES,
    node=SIZES,
    type=st.sampled_from(["train", "train", "query.x", "", "a.b.c"]),
    records=few(st.builds(Record, name=NAMES, kind=st.integers(0, 4), entries=few(ENTRIES))),
    failure=st.none() | st.builds(Failure, code=st.integers(0, 2**32 - 1)),
)
TENSORS = st.builds(
    Tensor,
    dtype=st.sampled_from([*DTYPES, "object", ""]),
    shape=few(SIZES),
    stype=st.sampled_from([RAW, "numpy.ndarray", "bytes"]),
    size=SIZES,
)


@THOROUGH
@given(few(LETTERS, 1), few(TENSORS), few(st.binary(max_size=4)))
def test_well_formed_nonsense_is_malformed_or_harmless(messages, tensors, chunks):
    with suppress(MalformedError):
        decode([Frame(batch=Batch(messages=messages, tensors=tensors), chunks=chunks).SerializeToString()])


@THOROUGH
@given(st.sampled_from(DTYPES), few(SIZES), st.sampled_from([0, 1, 2, 4, 8]))
def test_bytes_become_a_tensor_only_if_they_fit_its_shape(dtype, shape, size):
    with suppress(MalformedError):
        tensor = to_tensor(Array(dtype, tuple(shape), RAW, bytes(size)))
        assert (list(tensor.shape), tensor.nbytes) == (shape, size)


def test_a_bool_that_is_neither_true_nor_false_is_malformed():
    with pytest.raises(MalformedError):
        to_tensor(Array("bool", (2,), RAW, b"\x01\x02"))


@pytest.mark.parametrize(
    ("tensors", "chunks", "words"),
    [
        ([Tensor()] * (limits.TENSORS + 1), [], "tensors are over the limit"),
        ([Tensor(shape=[1] * (limits.DIMENSIONS + 1))], [], "dimensions"),
        ([Tensor(size=2**63)] * 2, [], "bytes of tensors"),
        ([Tensor(size=4)], [b"ab", b"cd"], "does not fit"),
        ([Tensor(size=4)], [b"abcd", b"e"], "does not fit"),
        ([Tensor(size=4)], [b""], "does not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_named(tensors, chunks, words):
    with pytest.raises(MalformedError, match=words):
        receive([Frame(batch=Batch(tensors=tensors), chunks=chunks).SerializeToString()])


def test_an_announced_size_takes_no_memory_until_the_bytes_come():
    frame = Frame(batch=Batch(tensors=[Tensor(size=2**30)])).SerializeToString()
    tracemalloc.start()
    try:
        assert receive([frame]) is None
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_messages_hidden_behind_the_chunks_count_against_the_limit():
    chunk, messages = Frame(chunks=[b"x" * 500]), Frame(batch=Batch(messages=[WireMessage(id="x" * 200)]))
    assert read_frame(messages.SerializeToString() + chunk.SerializeToString(), 300)[1] == list(chunk.chunks)
    with pytest.raises(MalformedError, match="over the limit"):
        read_frame(chunk.SerializeToString() + 2 * messages.SerializeToString(), 300)
