"""Describes each reply for the site's record, before it leaves."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedtide_proto.flower_internals import entries
from fedtide_proto.messages.privacy import read_epsilon
from fedtide_proto.messages.probe import PROBE
from fedtide_proto.messages.setup import CLIENT_ID, SETUP, SURVEY, read_json
from fedtide_proto.messages.training import EVALUATE, EXAMPLES, TRAIN
from fedtide_proto.secure_aggregation.summands import RECORDS

_KINDS = {TRAIN: "updates", EVALUATE: "evaluations", SURVEY: "summaries", PROBE: "probes", SETUP: "setups"}


class Witness:
    """A Flower mod. If `tell` raises, the reply is not sent."""

    def __init__(self, tell: Callable[[Mapping[str, Any]], None]) -> None:
        self._tell = tell

    def __call__(self, request: Message, context: Context, handle: ClientAppCallable) -> Message:
        reply, kind = handle(request, context), request.metadata.message_type.removesuffix(".default")
        if reply.has_error():
            reason = reply.error.reason or ""
            self._tell({"kind": "errors", "bytes": len(reason), "error": reason})
            return reply
        content = reply.content
        facts = {"kind": _KINDS.get(kind, kind.removeprefix("query.")), "bytes": _size(content)}
        if "json" in content:
            facts |= {"client": context.node_config[CLIENT_ID], "summary": read_json(content)}
        if kind == TRAIN:
            work = dict(entries(request.content["config"]))
            facts["round"], _ = work.pop("round"), work.pop("lr")
            facts["settings"] = work
            if loss := _metrics(content, context).get("loss"):  # It is 0 if [privacy] withholds it.
                facts["train_loss"] = loss
        elif kind == EVALUATE:
            facts["metrics"] = _metrics(content, context)
        if epsilon := read_epsilon(content):
            facts["epsilon"] = epsilon
        self._tell(facts)
        return reply


def _metrics(reply: RecordDict, context: Context) -> dict[str, float]:
    """Under secure aggregation they wait in the node's state, to be masked."""
    record: Mapping[str, Any] = reply.get("metrics") or context.state.get(RECORDS[1]) or {}
    return {
        name: value
        for name, value in record.items()
        if isinstance(value, float)
        and math.isfinite(value)
        and name != EXAMPLES
        and not name.startswith("averaged_")
    }


def _size(content: RecordDict) -> int:
    """The bytes of its values, without their names and the framing."""
    values = [value for record in entries(content).values() for value in entries(record).values()]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return sum(8 if isinstance(item, int | float) else len(getattr(item, "data", item)) for item in items)
