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
_BLOB = "bytes"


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
    for name, record in flower_internals.entries(message.content).items():
        if isinstance(record, ArrayRecord):
            entries = wire.records.add(name=name, kind=Record.ARRAYS).entries
            for key, array in flower_internals.entries(record).items():
                entries.add(key=key, tensor=index_of(array))
        else:
            kind = Record.METRICS if isinstance(record, MetricRecord) else Record.CONFIG
            entries = wire.records.add(name=name, kind=kind).entries
            for key, value in flower_internals.entries(record).items():
                fields = _entry_fields(value)
                if "blobs" in fields:
                    fields |= _blob_fields(fields["blobs"], index_of)
                entries.add(key=key, **fields)


def read_message(wire: WireMessage, arrays: Sequence[Array]) -> Message:
    try:
        body: RecordDict | Error
        if wire.HasField("failure"):
            body = Error(wire.failure.code, wire.failure.reason[: limits.REASON_LENGTH])
        else:
            records = {record.name: _read_record(record, arrays) for record in wire.records}
            body = flower_internals.record(RecordDict, records)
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


def _blob_fields(blobs: Sequence[bytes], index_of: Callable[[Array], int]) -> dict[str, Any]:
    """Bytes in a ConfigRecord can be a whole model, as under Flower's SecAgg+."""
    long = {
        place: index_of(Array("uint8", (len(blob),), _BLOB, blob))
        for place, blob in enumerate(blobs)
        if len(blob) >= limits.LONG_BLOB_BYTES
    }
    return {"blobs": [b"" if place in long else blob for place, blob in enumerate(blobs)], "long_blobs": long}


def _read_record(record: Record, arrays: Sequence[Array]) -> ArrayRecord | MetricRecord | ConfigRecord:
    if record.kind == Record.ARRAYS:
        return flower_internals.record(
            ArrayRecord, {entry.key: arrays[entry.tensor] for entry in record.entries}
        )
    if record.kind in (Record.METRICS, Record.CONFIG):
        values = {entry.key: _read_value(entry, arrays) for entry in record.entries}
        if record.kind == Record.METRICS:
            return MetricRecord(values)  # It checks that they are numbers.
        return flower_internals.record(ConfigRecord, values)
    raise ValueError(f"unknown record kind {record.kind}")


def _read_value(entry: Entry, arrays: Sequence[Array]) -> Any:
    values: list[Any] = list(entry.reals or entry.integers or entry.texts or entry.flags or entry.blobs)
    if entry.blobs:
        for place, index in entry.long_blobs.items():
            if arrays[index].stype != _BLOB:
                raise ValueError("a blob names a tensor that is not one")
            values[place] = arrays[index].data
    return values if entry.is_list else values[0]
