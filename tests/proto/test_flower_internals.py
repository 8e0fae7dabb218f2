"""The quick constructors make what Flower's own would."""

import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedtide_proto import flower_internals

ARRAY = "uint8", (2,), "raw", b"ab"


def fields(message):
    times = {key: pytest.approx(vars(message.metadata)[key], abs=60) for key in ("_created_at", "_ttl")}
    return vars(message) | {"_metadata": vars(message.metadata) | times}


@pytest.mark.parametrize(
    ("kind", "items"),
    [
        (ArrayRecord, {"w": Array(*ARRAY)}),
        (ConfigRecord, {"name": "a"}),
        (MetricRecord, {"loss": 0.5}),
        (RecordDict, {"metrics": MetricRecord()}),
    ],
)
def test_records(kind, items):
    quick, usual = flower_internals.record(kind, dict(items)), kind(dict(items))
    assert vars(quick).items() <= vars(usual).items()
    assert quick == usual
    assert quick.object_id == usual.object_id


def test_arrays():
    assert vars(flower_internals.array(*ARRAY)) == vars(Array(*ARRAY))
    assert flower_internals.array(*ARRAY[:3], memoryview(ARRAY[3])).object_id == Array(*ARRAY).object_id


@pytest.mark.parametrize("body", [RecordDict(), Error(3, "why")])
def test_orders_and_replies(body):
    flower_internals.allow_messages()
    content = RecordDict()
    order, usual = (
        flower_internals.order(content, 7, "train", "3"),
        Message(content, 7, "train", group_id="3"),
    )
    assert vars(order) | {"_metadata": vars(order.metadata)} == fields(usual)
    flower_internals.set_id(order, "first")
    reply = flower_internals.reply(body, order)
    assert vars(reply) | {"_metadata": vars(reply.metadata)} == fields(Message(body, reply_to=order))
