"""The mean of a column over all rows of all clients. Clients load it as their task."""

from flwr.app import RecordDict

from fedtide_client.handlers.runtime import answers
from fedtide_proto.secure_aggregation.summands import Summand, read_summand
from fedtide_server.jobs import Job
from fedtide_strategies.flower.requests import Requests, Summing
from support.bowls import make_task

__all__ = ["ColumnMean", "make_task"]

KIND = "query.column_mean"


@answers(KIND, disclosed_as="summaries")
def sum_and_count(runtime, client, request):
    column = [float(target[-1]) for _, target in runtime.task.client_data(client)]
    return Summand(metrics={"sum": sum(column), "rows": len(column)})


class ColumnMean(Job):
    name = "column mean"

    def plan(self, state, context):
        if not context.is_last:
            return None
        return Requests(
            KIND,
            context.record.round,
            dict.fromkeys(context.roster.connected.nonzero()[0].tolist(), RecordDict()),
            read=lambda client, reply: read_summand(reply).metrics,
            summing=Summing(weigh=lambda clients: dict.fromkeys(clients, 1), read=lambda mean: mean.metrics),
        )

    def commit(self, state, context, replies):
        parts = replies.by_client().values()
        rows = sum(part["rows"] for part in parts)
        context.record.column_mean = sum(part["sum"] for part in parts) / rows if rows else None
        return {
            "mean": context.record.column_mean,
            "sums": len(replies.sums),
            "singles": len(replies.singles),
        }
