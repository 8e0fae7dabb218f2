"""A Flower message as a protobuf Letter, whose tensors stand apart in the parcel."""

from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Entry, Letter, Record

# bool comes before int because it is one.
_FIELDS = {bool: "flags", int: "integers", float: "reals", str: "texts", bytes: "blobs"}


def write_letter(letter: Letter, message: Message, index_of: Callable[[Array], int]) -> None:
    metadata = message.metadata
    letter.id = metadata.message_id
    letter.reply_to = metadata.reply_to_message_id
    letter.node = metadata.src_node_id if letter.reply_to else metadata.dst_node_id
    letter.type = metadata.message_type
    letter.group = metadata.group_id
    if message.has_error():
        letter.failure.code = message.error.code
        # An error can quote a file name that is not UTF-8, which protobuf refuses.
        reason = (message.error.reason or "")[: limits.REASON_LENGTH]
        letter.failure.reason = reason.encode(errors="replace").decode()
        return
    for name, record in message.content.items():
        if isinstance(record, ArrayRecord):
            entries = letter.records.add(name=name, kind=Record.ARRAYS).entries
            for key, array in record.items():
                entries.add(key=key, tensor=index_of(array))
        else:
            kind = Record.METRICS if isinstance(record, MetricRecord) else Record.CONFIG
            entries = letter.records.add(name=name, kind=kind).entries
            for key, value in record.items():
                entries.add(key=key, **_entry_fields(value))


def read_letter(letter: Letter, arrays: Sequence[Array]) -> Message:
    try:
        body: RecordDict | Error
        if letter.HasField("failure"):
            body = Error(letter.failure.code, letter.failure.reason[: limits.REASON_LENGTH])
        else:
            records = {record.name: _read_record(record, arrays) for record in letter.records}
            body = flower_internals.record(RecordDict, records)
        return flower_internals.rebuild(
            body,
            id=letter.id,
            reply_to=letter.reply_to,
            node=letter.node,
            type=letter.type,
            group=letter.group,
        )
    except (IndexError, ValueError) as error:
        raise MalformedError(f"a letter is not a Flower message: {error!s:.200}") from error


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
        return flower_internals.record(
            ArrayRecord, {entry.key: arrays[entry.tensor] for entry in record.entries}
        )
    values = {entry.key: _read_value(entry) for entry in record.entries}
    if record.kind == Record.METRICS:
        if any(entry.texts or entry.flags or entry.blobs for entry in record.entries):
            raise ValueError("a metric is not a number")
        return flower_internals.record(MetricRecord, values)
    if record.kind == Record.CONFIG:
        return flower_internals.record(ConfigRecord, values)
    raise ValueError(f"unknown record kind {record.kind}")


def _read_value(entry: Entry) -> Any:
    values = entry.reals or entry.integers or entry.texts or entry.flags or entry.blobs
    return list(values) if entry.is_list else values[0]
