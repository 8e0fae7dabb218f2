"""Clients in this process: the same messages as over gRPC, answered a cohort at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.runtime.backends import Backend
from fedtide_client.failures import Failures
from fedtide_client.runtime import ClientRuntime
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.flower_internals import SERVER_NODE
from fedtide_proto.messages.setup import Setup, read_json, write_json
from fedtide_proto.messages.training import TRAIN
from fedtide_proto.randomness import generator
from fedtide_server.transport.grid import EventGrid, RoundTrip

FIRST_NODE = SERVER_NODE + 1


class LocalGrid(EventGrid):
    """Every client is always connected and answers at once, so nothing is ever queued."""

    runtime: ClientRuntime

    def __init__(self, ids: Sequence[str], race_seed: int | None) -> None:
        """With `race_seed`, replies come in a random order, which matters if only the first count."""
        super().__init__()
        self._ids = ids
        self._race_seed = race_seed
        self._failures = Failures()

    def get_node_ids(self) -> range:
        return range(FIRST_NODE, FIRST_NODE + len(self._ids))

    def gather(
        self,
        messages: Sequence[Message],
        timeout: float | None,
        enough: Callable[[Message], bool] | None = None,
    ) -> list[Message]:
        if not messages:
            return []
        clients = [self._ids[request.metadata.dst_node_id - FIRST_NODE] for request in messages]
        began, first = self.clock(), messages[0].metadata
        results = self._answer(first.message_type, clients, [request.content for request in messages])
        self.traffic.trips = [RoundTrip(0.0, self.clock() - began, 0.0)]
        replies = []
        for request, client, result in zip(messages, clients, results, strict=True):
            # What the wire would carry if each client had a process of its own.
            self.traffic.sent += _tensor_bytes(request.content)
            if isinstance(result, InputError):
                raise result
            if isinstance(result, Exception):
                replies.append(Message(self._failures.report(client, result), reply_to=request))
            else:
                self.traffic.received += _tensor_bytes(result)
                replies.append(Message(result, reply_to=request))
        if self._race_seed is None:
            return replies
        race = generator(self._race_seed, "race", int(first.group_id))
        return [replies[place] for place in race.permutation(len(replies))]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        raise NotImplementedError("Simulated clients answer through send_and_receive.")

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return []

    def cancel(self, message_ids: Iterable[str]) -> None:
        """There is nothing to cancel."""

    def _answer(
        self, kind: str, clients: list[str], requests: list[RecordDict]
    ) -> list[RecordDict | Exception]:
        if kind == TRAIN:
            for client in clients:  # Data that will not load stops the run, as it would stop a real client.
                self.runtime.trainer.examples(client)
            return self.runtime.train(clients, requests)
        results: list[RecordDict | Exception] = []
        for client, request in zip(clients, requests, strict=True):
            try:
                results.append(getattr(self.runtime, kind.rpartition(".")[2])(client, request))
            except Exception as error:
                results.append(error)
        return results


class SimulatedBackend(Backend):
    grid: LocalGrid

    def __init__(self, prepared: Prepared, device: str, workers: int) -> None:
        experiment = prepared.experiment
        race_seed = experiment.seed if experiment.server.over_select else None
        super().__init__(prepared, LocalGrid(experiment.clients.ids, race_seed))
        self._prepared = prepared
        self._device = device
        self._workers = workers

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]:
        # Through the same JSON as over the wire, so that a summary which could not travel fails here too.
        return {id: read_json(write_json(task.describe(id))) for id in self.roster.ids}

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        self.grid.runtime = ClientRuntime(task, setup, frozen, self._device, self._workers)
        trainer, algorithm = self.grid.runtime.trainer, self._prepared.algorithm
        trainer.prepare(self.roster.ids[0], algorithm.work(algorithm.warmup + 1))
        for client, node in enumerate(self.grid.get_node_ids()):
            self.roster.join(client, node)
            # Otherwise a client's data is loaded only if it is ever asked.
            if self._prepared.experiment.clients.target == "examples":
                self.roster.note_examples(client, trainer.examples(self.roster.ids[client]))
        return {"carrier": "simulation", "engine": trainer.engine}

    def await_round(self) -> None:
        if self.grid.interruption:
            raise self.grid.interruption


def _tensor_bytes(content: RecordDict) -> int:
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())
