"""What a client tells of its data before a run has a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import RecordDict

from fedtide_client.task import Json, SurveyedTask
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.survey import Detail, read_detail


class Review(NamedTuple):
    description: Json
    """By id."""
    warnings: list[Json]


@dataclass(frozen=True, kw_only=True)
class DescribedTask(SurveyedTask):
    """A task whose clients can tell more than the agreement needs, so that people can compare them."""

    describe_in: Callable[[str, Detail], Json]
    review: Callable[[Mapping[str, Json]], Review]


def summary_for(task: SurveyedTask, client: str, request: RecordDict, terms: Terms) -> Json:
    """In the detail that the server asks for, if the site's own `terms` allow it."""
    if isinstance(task, DescribedTask) and terms.discloses("descriptions"):
        return task.describe_in(client, read_detail(request))
    return task.describe(client)
