"""Which of a process's clients have failed in every round, so that it does not end as if all were well."""

import math

from flwr.app import Message

from fedtide_proto.errors import IncompleteError, listing
from fedtide_proto.messages.privacy import BUDGET_SPENT
from fedtide_proto.messages.training import TRAIN


class Outcomes:
    def __init__(self) -> None:
        self._has_trained: dict[str, bool] = {}

    def note(self, client: str, request: Message, reply: Message) -> None:
        if request.metadata.message_type != TRAIN or self._has_trained.get(client):
            return
        if reply.has_content():
            losses = (record.get("loss", 0) for record in reply.content.metric_records.values())
            self._has_trained[client] = all(isinstance(loss, list) or math.isfinite(loss) for loss in losses)
        elif reply.error.code != BUDGET_SPENT:
            self._has_trained[client] = False

    def check(self) -> None:
        if failed := sorted(client for client, trained in list(self._has_trained.items()) if not trained):
            raise IncompleteError(
                f"The run is over, but client {listing(failed)} failed in every round that it was asked for, "
                "with an error or a loss that is not finite. Check the log above, and its data."
            )
