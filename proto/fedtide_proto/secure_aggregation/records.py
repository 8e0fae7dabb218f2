"""How the steps of the protocol are written as Flower records."""

from collections.abc import Sequence
from typing import Any, TypeVar

from flwr.app import ConfigRecord, RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.secure_aggregation.primitives import Member

SHARE = "query.share"
MASK = "query.mask"
UNMASK = "query.unmask"

_RECORD = "secure"
_Item = TypeVar("_Item")


def write(**fields: Any) -> RecordDict:
    return RecordDict({_RECORD: ConfigRecord(fields)})


def read(content: RecordDict, name: str, kind: type[_Item]) -> list[_Item]:
    """Every field is a list."""
    record = content.get(_RECORD)
    values: Any = record.get(name) if isinstance(record, ConfigRecord) else None
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise MalformedError(f"the message lacks the {name} of secure aggregation")
    return values


def write_members(members: Sequence[Member], **fields: Any) -> RecordDict:
    return write(members=[part for member in members for part in member], **fields)


def read_members(content: RecordDict) -> list[Member]:
    parts, size = read(content, "members", bytes), len(Member._fields)
    members = [Member(*parts[start : start + size]) for start in range(0, len(parts) - size + 1, size)]
    if len(parts) % size or any(len(key) != 32 for member in members for key in member[1:3]):
        raise MalformedError("the message's public keys are not X25519 keys")
    return members
