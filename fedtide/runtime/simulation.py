"""A fleet in this process: the same messages as over gRPC, answered a cohort at a time."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.runtime.backends import new_roster
from fedtide_client.failures import Failures
from fedtide_client.runtime import Site
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto import flower_internals
from fedtide_proto.errors import InputError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import Setup
from fedtide_proto.randomness import generator
from fedtide_server.transport.grid import EventGrid, RoundTrip, Traffic

FIRST_NODE = flower_internals.SERVER_NODE + 1


class LocalGrid(EventGrid):
    """Every client is always connected, and has answered by the time `push_messages` returns."""

    def __init__(self, ids: Sequence[str], race_seed: int | None) -> None:
        """With `race_seed`, replies come in a random order, which matters if only the first count."""
        super().__init__()
        self.site: Site | None = None
        self._ids = ids
        self._race_seed = race_seed
        self._next_id = map(str, itertools.count())
        self._replies: list[Message] = []
        self._failures = Failures()
        self._traffic = Traffic()

    def get_node_ids(self) -> range:
        return range(FIRST_NODE, FIRST_NODE + len(self._ids))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        orders = list(messages)
        for order in orders:
            flower_internals.set_id(order, next(self._next_id))
        clients = [self._ids[order.metadata.dst_node_id - FIRST_NODE] for order in orders]
        began = time.monotonic()
        results = self._answer(orders[0].metadata.message_type, clients, [order.content for order in orders])
        self._traffic.trips = [RoundTrip(0.0, time.monotonic() - began, 0.0)]

        for order, client, result in zip(orders, clients, results, strict=True):
            # What the wire would carry if each client had a process of its own.
            self._traffic.sent += _tensor_bytes(order.content)
            if isinstance(result, InputError):
                raise result
            if isinstance(result, Exception):
                self._replies.append(flower_internals.reply(self._failures.report(client, result), order))
            else:
                self._traffic.received += _tensor_bytes(result)
                self._replies.append(flower_internals.reply(result, order))
        if self._race_seed is not None:
            race = generator(self._race_seed, "race", int(orders[0].metadata.group_id))
            self._replies = [self._replies[place] for place in race.permutation(len(self._replies))]
        return [order.metadata.message_id for order in orders]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies, self._replies = self._replies, []
        return replies

    def withdraw(self, message_ids: Iterable[str]) -> None:
        self._replies = []

    def take_traffic(self) -> Traffic:
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def _answer(
        self, kind: str, clients: list[str], orders: list[RecordDict]
    ) -> list[RecordDict | Exception]:
        assert self.site is not None, "the fleet is opened first"
        if kind == training.TRAIN:
            for client in clients:  # Data that will not load stops the run, as it would stop a real client.
                self.site.trainer.examples(client)
            return self.site.train(clients, orders)
        answer = getattr(self.site, kind.rpartition(".")[2])
        return [_attempt(answer, client, order) for client, order in zip(clients, orders, strict=True)]


class SimulatedFleet:
    in_process = True
    awaited = 0

    def __init__(self, prepared: Prepared, device: str, workers: int) -> None:
        experiment = prepared.experiment
        self.roster = new_roster(prepared)
        self.grid = LocalGrid(self.roster.ids, experiment.seed if experiment.server.over_select else None)
        self._prepared = prepared
        self._device = device
        self._workers = workers

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]:
        # Through the same JSON as over the wire, so that a summary which could not travel fails here too.
        return {id: training.read_json(training.write_json(task.describe(id))) for id in self.roster.ids}

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        self.grid.site = Site(task, setup, frozen, self._device, self._workers)
        trainer, algorithm = self.grid.site.trainer, self._prepared.algorithm
        trainer.prepare(self.roster.ids[0], algorithm.work(algorithm.warmup + 1))
        for client, node in enumerate(self.grid.get_node_ids()):
            self.roster.join(client, node)
            # Otherwise a client's data is loaded only if it is ever asked.
            if self._prepared.experiment.clients.target == "examples":
                self.roster.note_examples(client, trainer.examples(self.roster.ids[client]))
        return {"carrier": "simulation", "engine": trainer.engine}

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        """Everybody is here already."""

    def await_round(self) -> None:
        self.grid.check()


def _attempt(
    answer: Callable[[str, RecordDict], RecordDict], client: str, order: RecordDict
) -> RecordDict | Exception:
    try:
        return answer(client, order)
    except Exception as error:
        return error


def _tensor_bytes(content: RecordDict) -> int:
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())
