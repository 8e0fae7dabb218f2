"""The only module that touches Flower's internals, which is why Flower's version is pinned."""

import time
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "RUN_ID",
    "SERVER_NODE",
    "ErrorCode",
    "Run",
    "allow_messages",
    "array",
    "order",
    "rebuild",
    "record",
    "reply",
    "set_id",
]

RUN_ID = 1
SERVER_NODE: int = SUPERLINK_NODE_ID

_Record = TypeVar("_Record", RecordDict, ArrayRecord, ConfigRecord, MetricRecord)
_BLANKS = {kind: vars(kind()) for kind in (RecordDict, ArrayRecord, ConfigRecord, MetricRecord)}
_METADATA = vars(Metadata(RUN_ID, "", 0, 0, "", "", 0.0, DEFAULT_TTL, "train")) | {"_delivered_at": ""}


def allow_messages() -> None:
    """Let `Message(...)` work outside Flower's runtime, which would otherwise have set this identity."""
    if TaskIdentity._run_id is None:
        TaskIdentity.run_id = RUN_ID
        TaskIdentity.node_id = SERVER_NODE
        TaskIdentity.task_id = 1


def set_id(message: Message, message_id: str) -> None:
    """Give a message its id, as every Grid does on sending."""
    message.metadata.__dict__["_message_id"] = message_id


# Flower's constructors check and copy their arguments, at a cost that rivals a small model's training.
# These make the same objects from arguments that are right by construction.


def record(kind: type[_Record], items: dict[str, Any]) -> _Record:
    made = object.__new__(kind)
    made.__dict__.update(_BLANKS[kind], _data=items)
    return made


def array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes | memoryview) -> Array:
    made = object.__new__(Array)
    made.__dict__.update(_is_dirty=True, dtype=dtype, shape=shape, stype=stype, data=data)
    return made


def order(content: RecordDict, node: int, type: str, group: str) -> Message:
    """As `Message(content, node, type, group_id=group)`."""
    sender = {"_run_id": TaskIdentity.run_id, "_src_task_id": TaskIdentity.task_id}
    return _message(content, "", "", TaskIdentity.node_id, node, type, group, sender)


def reply(body: RecordDict | Error, to: Message) -> Message:
    """As `Message(body, reply_to=to)`."""
    asked = to.metadata
    left = asked.created_at + asked.ttl - time.time()
    tasks = {"_src_task_id": asked.dst_task_id, "_dst_task_id": asked.src_task_id}
    ends = asked.dst_node_id, asked.src_node_id
    more = {"_run_id": asked.run_id, "_ttl": left, **tasks}
    return _message(body, "", asked.message_id, *ends, asked.message_type, asked.group_id, more)


def rebuild(body: RecordDict | Error, *, id: str, reply_to: str, node: int, type: str, group: str) -> Message:
    """A received message. `node` is the client's end, whichever way it went."""
    source, destination = (node, SERVER_NODE) if reply_to else (SERVER_NODE, node)
    return _message(body, id, reply_to, source, destination, type, group, {})


def _message(
    body: RecordDict | Error,
    id: str,
    reply_to: str,
    source: int,
    destination: int,
    type: str,
    group: str,
    more: dict[str, Any],
) -> Message:
    metadata, message = object.__new__(Metadata), object.__new__(Message)
    metadata.__dict__.update(
        {
            **_METADATA,
            "_message_id": id,
            "_reply_to_message_id": reply_to,
            "_src_node_id": source,
            "_dst_node_id": destination,
            "_message_type": type,
            "_group_id": group,
            "_created_at": time.time(),
            **more,
        }
    )
    content, error = (None, body) if body.__class__ is Error else (body, None)
    message.__dict__.update(_metadata=metadata, _content=content, _error=error)
    return message
