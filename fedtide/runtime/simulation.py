"""Simulated clients: the same messages as over gRPC, answered a cohort at a time."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.schedule import round_times
from fedtide.runtime.backends import Backend, Poll
from fedtide.runtime.executors import Executor, WorkerLostError
from fedtide.runtime.executors.keeping import Keeping
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_proto.flower_internals import SERVER_NODE, set_id
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import TRAIN, LocalReply
from fedtide_proto.randomness import derive_seed, generator
from fedtide_server.exchange import Exchange
from fedtide_server.exchange.deadline import DeadlineExchange
from fedtide_server.transport.grid import EventGrid, RoundTrip
from fedtide_strategies.round import Floats

FIRST_NODE = SERVER_NODE + 1
LOADED_AT_ONCE = 1_000


class LocalGrid(EventGrid):
    """Every client is always connected, and has answered by the time that its request is pushed."""

    def __init__(self, ids: Sequence[str], executor: Executor, race_seed: int | None = None) -> None:
        """With `race_seed`, replies come in a random order, which matters if only the first count."""
        super().__init__()
        self._ids = ids
        self._executor = executor
        self._race_seed = race_seed
        self._numbers = map("local-{}".format, itertools.count())
        self._arrived: dict[str, Message] = {}

    def get_node_ids(self) -> range:
        return range(FIRST_NODE, FIRST_NODE + len(self._ids))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for (kind, group), alike in itertools.groupby(messages, _kind_and_group):
            ids += self._send(kind, group, list(alike))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = set(message_ids)
        return [self._arrived.pop(id) for id in list(self._arrived) if id in wanted]

    def cancel(self, message_ids: Iterable[str]) -> None:
        for id in message_ids:
            self._arrived.pop(id, None)

    def _send(self, kind: str, group: str, requests: Sequence[Message]) -> list[str]:
        began, ids = self.clock(), list(itertools.islice(self._numbers, len(requests)))
        replies = list(zip(ids, self._answer(kind, requests, ids), strict=True))
        self.traffic.trips[:] = [RoundTrip(0.0, self.clock() - began, 0.0)]
        if self._race_seed is not None and kind == TRAIN:
            replies = [
                replies[n] for n in generator(self._race_seed, "race", int(group)).permutation(len(ids))
            ]
        self._arrived.update(replies)
        return ids

    def _answer(self, kind: str, requests: Sequence[Message], ids: Sequence[str]) -> list[Message]:
        for request, message_id in zip(requests, ids, strict=True):
            set_id(request, message_id)
        clients = [self._ids[request.metadata.dst_node_id - FIRST_NODE] for request in requests]
        contents = [request.content for request in requests]
        try:
            replies = self._executor.run(kind, clients, contents)
        except WorkerLostError as error:
            self.interrupt(error)  # The loop then saves the last round.
            raise self.interruption or error from None
        # What the wire would carry if each client had a process of its own.
        sizes = {key: _tensor_bytes(own) for key, own in {id(own): own for own in contents}.items()}
        self.traffic.sent += sum(sizes[id(content)] for content in contents)
        self.traffic.received += sum(_tensor_bytes(own) for own in replies if isinstance(own, RecordDict))
        return [Message(own, reply_to=request) for own, request in zip(replies, requests, strict=True)]


class TimedGrid(LocalGrid):
    """Training takes each client its own time on a simulated clock that moves while the server waits."""

    def __init__(self, ids: Sequence[str], executor: Executor, seconds: Floats) -> None:
        super().__init__(ids, executor)
        self.clock = lambda: self._now
        self._now = 0.0
        self._seconds = seconds
        self._turns = map(str, itertools.count())
        self._in_flight: dict[str, tuple[float, float, Message]] = {}
        """By message id: when the reply arrives, how long it took, and the reply."""

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ids = list(message_ids)
        due = [id for id in ids if self._in_flight.get(id, (math.inf,))[0] <= self._now]
        # Ties go by a hash, so that no position on the roster is always first.
        due.sort(key=lambda id: (self._in_flight[id][0], derive_seed(0, "tie", int(id))))
        arrivals = [self._in_flight.pop(id) for id in due]
        self.traffic.trips += [RoundTrip(0.0, seconds, 0.0) for _, seconds, _ in arrivals]
        return super().pull_messages(ids) + [reply for _, _, reply in arrivals]

    def cancel(self, message_ids: Iterable[str]) -> None:
        for id in message_ids:
            self._arrived.pop(id, None)
            self._in_flight.pop(id, None)

    def wait(self, seconds: float | None) -> None:
        self.check()
        limit = math.inf if seconds is None else max(self._now + seconds, math.nextafter(self._now, math.inf))
        self._now = min(limit, *(arrival for arrival, _, _ in self._in_flight.values()), math.inf)

    def _send(self, kind: str, group: str, requests: Sequence[Message]) -> list[str]:
        if kind != TRAIN:
            return super()._send(kind, group, requests)
        ids = list(itertools.islice(self._turns, len(requests)))
        for id, reply in zip(ids, self._answer(kind, requests, ids), strict=True):
            client = reply.metadata.src_node_id - FIRST_NODE
            seconds = float(self._seconds[client] if client < len(self._seconds) else self._seconds.mean())
            self._in_flight[id] = self._now + seconds, seconds, reply
        return ids


class SimulatedBackend(Backend):
    def __init__(self, prepared: Prepared, executor: Keeping) -> None:
        experiment, seconds = prepared.experiment, round_times(prepared.experiment)
        roster, race_seed = prepared.new_roster(), experiment.seed if experiment.server.over_select else None
        if seconds is None:
            super().__init__(roster, LocalGrid(roster.ids, executor, race_seed))
        else:
            super().__init__(roster, TimedGrid(roster.ids, executor, seconds))
        self.has_clock = seconds is not None
        self.personal = executor.personal
        self._prepared = prepared
        self._executor = executor

    def joining(self) -> Exchange:
        return DeadlineExchange(self.grid, self.grid.get_node_ids(), None)

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor], poll: Poll) -> dict[str, Any]:
        self._poll, algorithm, roster = poll, self._prepared.algorithm, self.roster
        self._executor.open(task, setup, frozen)
        self._admit()
        if not roster.connected.any():
            raise InputError("No client has any training examples. Check the task's data.")
        facts = self._executor.prepare(roster.names(roster.connected), algorithm.work(algorithm.warmup + 1))
        return {"carrier": "simulation", **facts}

    def await_round(self, number: int) -> None:
        if self.grid.interruption:
            raise self.grid.interruption
        self.refresh()

    def refresh(self) -> None:
        if self._poll():
            self._admit()

    def _admit(self) -> None:
        roster, new = self.roster, np.flatnonzero(self.roster.absent).tolist()
        for client in new:
            roster.join(client, FIRST_NODE + client)
        # On a roster so large that most clients are never asked, data is loaded only for those that are.
        if self._prepared.experiment.clients.target == "examples" or len(roster.ids) <= LOADED_AT_ONCE:
            for client, count in zip(new, self._executor.examples([roster.ids[n] for n in new]), strict=True):
                roster.admit_examples(client, count)


def _kind_and_group(message: Message) -> tuple[str, str]:
    return message.metadata.message_type, message.metadata.group_id


def _tensor_bytes(content: RecordDict) -> int:
    if isinstance(content, LocalReply):
        return content.held.delta.nbytes + content.held.float_buffers.nbytes + content.held.int_buffers.nbytes
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())
