"""The only module that touches Flower's internals, which is why Flower's version is pinned."""

import time
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["ErrorCode", "Run"]

RUN_ID = 1
RAW = "raw"
"""The `stype` of an Array whose data is a tensor's own bytes."""
SERVER_NODE: int = SUPERLINK_NODE_ID

_Record = TypeVar("_Record", RecordDict, ArrayRecord, ConfigRecord, MetricRecord)
_BLANKS = {kind: vars(kind()) for kind in (RecordDict, ArrayRecord, ConfigRecord, MetricRecord)}


class Spooled(ABC):
    """The bytes of one tensor, kept outside memory. It stands in for an Array's `data`."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def write(self, start: int, chunk: memoryview) -> None: ...

    @abstractmethod
    def read(self) -> memoryview: ...


def allow_messages() -> None:
    """Let `Message(...)` work outside Flower's runtime, which would otherwise have set this identity."""
    if TaskIdentity._run_id is None:
        TaskIdentity.run_id = RUN_ID
        TaskIdentity.node_id = SERVER_NODE
        TaskIdentity.task_id = 1


def set_id(message: Message, message_id: str) -> None:
    """Give a message its id, as every Grid does on sending."""
    message.metadata.__dict__["_message_id"] = message_id


def rebuild(body: RecordDict | Error, *, id: str, reply_to: str, node: int, type: str, group: str) -> Message:
    """A received message. `node` is the client's end, whichever way it went."""
    source, destination = (node, SERVER_NODE) if reply_to else (SERVER_NODE, node)
    metadata = Metadata(RUN_ID, id, source, destination, reply_to, group, time.time(), DEFAULT_TTL, type)
    return Message(body, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def record(kind: type[_Record], items: dict[str, Any]) -> _Record:
    """A record of items that are valid already.

    This, `entries` and `array` skip Flower's checks and copies, which took 6% of an empty networked round.
    """
    made = object.__new__(kind)
    made.__dict__.update(_BLANKS[kind], _data=items)
    return made


def entries(record: RecordDict | ArrayRecord | ConfigRecord | MetricRecord) -> dict[str, Any]:
    return record.__dict__["_data"]  # type: ignore[no-any-return]


def array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes | memoryview | Spooled) -> Array:
    """An Array that shares `data`. Its constructor takes only `bytes`."""
    made = object.__new__(Array)
    made.__dict__.update(_is_dirty=True, dtype=dtype, shape=shape, stype=stype, data=data)
    return made
