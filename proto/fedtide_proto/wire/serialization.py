"""A Flower message as a protobuf WireMessage, whose tensors stand apart in the batch."""

from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Entry, Record, WireMessage

# bool comes before int because it is one.
_FIELDS = {bool: "flags", int: "integers", float: "reals", str: "texts", bytes: "blobs"}


def write_message(wire: WireMessage, message: Message, index_of: Callable[[Array], int]) -> None:
    metadata = message.metadata
    wire.id = metadata.message_id
    wire.reply_to = metadata.reply_to_message_id
    wire.node = metadata.src_node_id if wire.reply_to else metadata.dst_node_id
    wire.type = metadata.message_type
    wire.group = metadata.group_id
    if message.has_error():
        wire.failure.code = message.error.code
        # An error can quote a file name that is not UTF-8, which protobuf refuses.
        reason = (message.error.reason or "")[: limits.REASON_LENGTH]
        wire.failure.reason = reason.encode(errors="replace").decode()
        return
    for name, record in message.content.items():
        if isinstance(record, ArrayRecord):
            entries = wire.records.add(name=name, kind=Record.ARRAYS).entries
            for key, array in record.items():
                entries.add(key=key, tensor=index_of(array))
        else:
            kind = Record.METRICS if isinstance(record, MetricRecord) else Record.CONFIG
            entries = wire.records.add(name=name, kind=kind).entries
            for key, value in record.items():
                entries.add(key=key, **_entry_fields(value))


def read_message(wire: WireMessage, arrays: Sequence[Array]) -> Message:
    try:
        body: RecordDict | Error
        if wire.HasField("failure"):
            body = Error(wire.failure.code, wire.failure.reason[: limits.REASON_LENGTH])
        else:
            records = {record.name: _read_record(record, arrays) for record in wire.records}
            body = RecordDict(records)
        return flower_internals.rebuild(
            body,
            id=wire.id,
            reply_to=wire.reply_to,
            node=wire.node,
            type=wire.type,
            group=wire.group,
        )
    except (IndexError, TypeError, ValueError) as error:
        raise MalformedError(f"it sent something that is not a Flower message: {error!s:.200}") from error


def _entry_fields(value: object) -> dict[str, Any]:
    if field := _FIELDS.get(type(value)):
        return {field: (value,)}
    values = value if isinstance(value, list) else [value]
    fields: dict[str, Any] = {"is_list": isinstance(value, list)}
    if values:
        fields[next(field for kind, field in _FIELDS.items() if isinstance(values[0], kind))] = values
    return fields


def _read_record(record: Record, arrays: Sequence[Array]) -> ArrayRecord | MetricRecord | ConfigRecord:
    if record.kind == Record.ARRAYS:
        named = ArrayRecord()  # Its constructor would copy the bytes.
        named.update({entry.key: arrays[entry.tensor] for entry in record.entries})
        return named
    if record.kind in (Record.METRICS, Record.CONFIG):
        values = {entry.key: _read_value(entry) for entry in record.entries}
        return MetricRecord(values) if record.kind == Record.METRICS else ConfigRecord(values)
    raise ValueError(f"unknown record kind {record.kind}")


def _read_value(entry: Entry) -> Any:
    values = entry.reals or entry.integers or entry.texts or entry.flags or entry.blobs
    return list(values) if entry.is_list else values[0]
