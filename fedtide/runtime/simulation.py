"""Clients in this process: the same messages as over gRPC, answered a cohort at a time."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import site_policy
from fedtide.experiment.schedule import round_times
from fedtide.runtime.backends import Backend
from fedtide_client.failures import Failures
from fedtide_client.runtime import ClientRuntime
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.flower_internals import SERVER_NODE, set_id
from fedtide_proto.messages.setup import Setup, read_json, write_json
from fedtide_proto.messages.training import TRAIN, LocalReply
from fedtide_proto.randomness import derive_seed, generator
from fedtide_server.transport.grid import EventGrid, RoundTrip
from fedtide_strategies.round import Floats

log = logging.getLogger("fedtide")

FIRST_NODE = SERVER_NODE + 1
LOADED_AT_ONCE = 1_000


class LocalGrid(EventGrid):
    """Every client is always connected, and answers at once."""

    runtime: ClientRuntime
    ids: Sequence[str]

    def __init__(self, race_seed: int | None) -> None:
        """With `race_seed`, replies come in a random order, which matters if only the first count."""
        super().__init__()
        self._race_seed = race_seed
        self._failures = Failures()

    def get_node_ids(self) -> range:
        return range(FIRST_NODE, FIRST_NODE + len(self.ids))

    def gather(
        self,
        messages: Sequence[Message],
        timeout: float | None,
        enough: Callable[[Message], bool] | None = None,
    ) -> list[Message]:
        if not messages:
            return []
        clients = [self.ids[request.metadata.dst_node_id - FIRST_NODE] for request in messages]
        began, first = self.clock(), messages[0].metadata
        results = self._answer(first.message_type, clients, [request.content for request in messages])
        self.traffic.trips = [RoundTrip(0.0, self.clock() - began, 0.0)]
        replies, contents = [], {id(request.content): request.content for request in messages}
        sizes = {key: _tensor_bytes(content) for key, content in contents.items()}
        for request, client, result in zip(messages, clients, results, strict=True):
            # What the wire would carry if each client had a process of its own.
            self.traffic.sent += sizes[id(request.content)]
            if isinstance(result, InputError) and self.runtime.trainer.examples(client):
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
                self.runtime.examples(client)
            return self.runtime.train(clients, requests)
        results: list[RecordDict | Exception] = []
        for client, request in zip(clients, requests, strict=True):
            try:
                results.append(getattr(self.runtime, kind.rpartition(".")[2])(client, request))
            except Exception as error:
                results.append(error)
        return results


class TimedGrid(LocalGrid):
    """Training takes each client its own time on a simulated clock that moves while the server waits."""

    def __init__(self, seconds: Floats) -> None:
        super().__init__(None)
        self.clock = lambda: self._now
        self._now = 0.0
        self._seconds = seconds
        self._numbers = itertools.count()
        self._in_flight: dict[str, tuple[float, float, Message]] = {}
        """By message id: when the reply arrives, how long it took, and the reply."""

    def gather(
        self,
        messages: Sequence[Message],
        timeout: float | None,
        enough: Callable[[Message], bool] | None = None,
    ) -> list[Message]:
        training = messages and messages[0].metadata.message_type == TRAIN
        return (EventGrid if training else LocalGrid).gather(self, messages, timeout, enough)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        requests, trips = list(messages), self.traffic.trips
        for request in requests:
            set_id(request, str(next(self._numbers)))
        for request, reply in zip(requests, super().gather(requests, None), strict=True):
            client = request.metadata.dst_node_id - FIRST_NODE
            seconds = float(self._seconds[client] if client < len(self._seconds) else self._seconds.mean())
            self._in_flight[request.metadata.message_id] = self._now + seconds, seconds, reply
        self.traffic.trips = trips
        return [request.metadata.message_id for request in requests]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        due = [id for id in message_ids if self._in_flight.get(id, (math.inf,))[0] <= self._now]
        # Ties go by a hash, so that no position on the roster is always first.
        due.sort(key=lambda id: (self._in_flight[id][0], derive_seed(0, "tie", int(id))))
        arrivals = [self._in_flight.pop(id) for id in due]
        self.traffic.trips += [RoundTrip(0.0, seconds, 0.0) for _, seconds, _ in arrivals]
        return [reply for _, _, reply in arrivals]

    def cancel(self, message_ids: Iterable[str]) -> None:
        for id in message_ids:
            self._in_flight.pop(id, None)

    def wait(self, seconds: float | None) -> None:
        self.check()
        limit = math.inf if seconds is None else max(self._now + seconds, math.nextafter(self._now, math.inf))
        self._now = min(limit, *(arrival for arrival, _, _ in self._in_flight.values()), math.inf)


class SimulatedBackend(Backend):
    grid: LocalGrid

    def __init__(self, prepared: Prepared, device: str, workers: int, run: Path) -> None:
        experiment = prepared.experiment
        race_seed = experiment.seed if experiment.server.over_select else None
        seconds = round_times(experiment)
        super().__init__(prepared, LocalGrid(race_seed) if seconds is None else TimedGrid(seconds))
        self.grid.ids, self.has_clock = self.roster.ids, seconds is not None
        self._prepared = prepared
        self._device = device
        self._workers = workers
        self._policy = site_policy(experiment, run)

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]:
        # Through the same JSON as over the wire, so that a summary which could not travel fails here too.
        return {id: read_json(write_json(task.describe(id))) for id in self.roster.ids}

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        self.grid.runtime = ClientRuntime(task, setup, frozen, self._device, self._workers, self._policy)
        trainer, algorithm, roster = self.grid.runtime.trainer, self._prepared.algorithm, self.roster
        self._admit()
        if not roster.connected.any():
            raise InputError("No client has any training examples. Check the task's data.")
        first = next(id for id in roster.names(roster.connected) if trainer.examples(id))
        trainer.prepare(first, algorithm.work(algorithm.warmup + 1))
        return {"carrier": "simulation", "engine": trainer.engine}

    def await_round(self, number: int) -> None:
        if self.grid.interruption:
            raise self.grid.interruption
        self.refresh()

    def refresh(self) -> None:
        if self.poll():
            self._admit()

    def _admit(self) -> None:
        roster, experiment = self.roster, self._prepared.experiment
        # On a roster so large that most clients are never asked, data is loaded only for those that are.
        load = experiment.clients.target == "examples" or len(roster.ids) <= LOADED_AT_ONCE
        for client in np.flatnonzero(roster.absent).tolist():
            roster.join(client, FIRST_NODE + client)
            if not load:
                continue
            if not (examples := self.grid.runtime.examples(roster.ids[client])):
                log.warning("Client %s has no training examples, and is left out.", roster.ids[client])
                roster.exclude(client, empty=True)
            else:
                roster.note_examples(client, examples, joining=True)


def _tensor_bytes(content: RecordDict) -> int:
    if isinstance(content, LocalReply):
        return content.held.delta.nbytes + content.held.float_buffers.nbytes + content.held.int_buffers.nbytes
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())
