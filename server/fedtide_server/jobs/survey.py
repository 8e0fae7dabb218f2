"""The survey: each client summarises its data, so that all can agree on a task before there is a model."""

from collections.abc import Mapping
from typing import Any

from flwr.app import RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages.setup import SURVEY, read_json, seal, write_json
from fedtide_proto.messages.survey import Detail, with_detail
from fedtide_server.jobs import Context, Job
from fedtide_strategies.flower.requests import Replies, Requests

Json = dict[str, Any]


class Survey(Job[Json, Json]):
    """Its state has the summaries by id, in roster order."""

    name = "survey"

    def __init__(self, shared: Mapping[str, Any], detail: Detail = "summary") -> None:
        """`shared` are the settings on which a client must agree with the server."""
        self._shared = shared
        self._detail = detail

    def plan(self, state: Json, context: Context) -> Requests[Json]:
        everybody = range(len(context.roster.ids))
        content = with_detail(write_json(seal(self._shared)), self._detail)
        return Requests(SURVEY, 0, dict.fromkeys(everybody, content), _read_summary)

    def commit(self, state: Json, context: Context, replies: Replies[Json]) -> Json:
        return state | {context.roster.ids[client]: own for client, own in replies.by_client().items()}


def _read_summary(client: int, reply: RecordDict) -> Json:
    if not isinstance(summary := read_json(reply).get("summary"), dict):
        raise MalformedError("It sent no summary of its data.")
    return summary
