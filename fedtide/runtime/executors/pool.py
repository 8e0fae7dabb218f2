"""Spreads each cohort over this process and its workers."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from flwr.app import RecordDict
from torch import Tensor

from fedtide.runtime.executors import Executor, Reply, WorkerLostError
from fedtide.runtime.executors.balance import Pace, assign
from fedtide.runtime.executors.in_process import InProcess
from fedtide.runtime.executors.link import Link
from fedtide_client.task import Task
from fedtide_client.training.trainer import split_blocks
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import EVALUATE, TRAIN, LocalWork, read_work, write_tensors
from fedtide_proto.model_layout import Layout

log = logging.getLogger("fedtide")

CALL_SECONDS, REPLY_SECONDS, BYTES_A_SECOND = 3e-3, 3e-4, 1e9
"""A call is spread if it takes longer than this. It is about three times what spreading it costs."""

Answer = tuple[Mapping[str, Any], Sequence[Any]]


class Starter(Protocol):
    def start(self, seconds: float, blocks: int) -> list[Link]:
        """Start workers if they pay, with `seconds` of work to come in calls of so many `blocks`."""


class Pool(Executor):
    """This process is worker 0, and the only one until others pay.

    A cohort is cut into the same blocks for any number of workers, so that timing decides only where a
    block is trained, and never its bits.
    """

    def __init__(
        self, own: InProcess, rounds: int, links: Sequence[Link] = (), starter: Starter | None = None
    ) -> None:
        """It always uses the `links` that it is given, and those that the `starter` gives before round 1."""
        self._own, self._rounds, self._starter = own, rounds, starter
        self._links, self._always = list(links), bool(links)
        self._paces: dict[str, Pace] = defaultdict(Pace)
        self._examples: dict[str, int] = {}
        self._holders: dict[str, int] = defaultdict(int)
        self._block_size = 1
        self._model_bytes = 0

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        layout = Layout.parse(setup.layout)
        self._model_bytes = layout.size("parameters") * layout.dtype.itemsize
        for link in self._links:
            link.send(*opening(setup, frozen))
        self._own.open(task, setup, frozen)
        answers(self._links)

    def examples(self, clients: Sequence[str]) -> list[int]:
        if new := [client for client in clients if client not in self._examples]:
            shares = self._shares([[client] for client in new], [1.0] * len(new))
            ids = {place: [new[n] for n in share] for place, share in shares.items()}
            calls = {place: ({"name": "examples", "clients": own}, ()) for place, own in ids.items()}
            found = self._call(calls, lambda: ({"examples": self._own.examples(ids[0])}, ()))
            for place, (answer, _) in found.items():
                self._examples.update(zip(ids[place], answer["examples"], strict=True))
        return [self._examples[client] for client in clients]

    def prepare(self, clients: Sequence[str], work: LocalWork) -> dict[str, Any]:
        facts = self._own.prepare(clients, work)
        self._block_size = self._own.block_size
        if self._starter:
            self._links = self._starter.start(0.0, len(clients))
            self._always = bool(self._links)
        return facts | {"workers": 1 + len(self._links)}

    def run(self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[Reply]:
        if len(clients) <= (self._block_size if kind == TRAIN else 1):
            return self._own.run(kind, clients, requests)
        work = read_work(requests[0]) if kind == TRAIN else None
        sizes, pace = self._sizes(kind, clients, work), self._paces[kind]
        blocks = split_blocks(sizes, self._block_size if work else 1)
        ids = [[clients[n] for n in block] for block in blocks]
        asked = [[requests[n] for n in block] for block in blocks]
        costs = [sum(sizes[n] for n in block) for block in blocks]
        replies: dict[int, Reply] = {}

        def run_here(numbers: Sequence[int]) -> Answer:
            done = [self._own.timed(kind, ids[n], asked[n]) for n in numbers]
            return {"seconds": [took for _, took in done]}, [reply for block, _ in done for reply in block]

        def keep(numbers: Sequence[int], answer: Answer) -> None:
            replies.update(zip((n for number in numbers for n in blocks[number]), answer[1], strict=True))
            for number, seconds in zip(numbers, answer[0]["seconds"], strict=True):
                pace.note(ids[number], costs[number], seconds)

        first, total = 0, sum(costs)
        while first < len(blocks) and not self._spreads(pace.usual * total, len(clients), len(blocks), work):
            keep([first], run_here([first]))
            first += 1
        factors = pace.factors([own[0] for own in ids[first:]])
        weighed = [cost * factor for cost, factor in zip(costs[first:], factors, strict=True)]
        shares = {at: [first + n for n in own] for at, own in self._shares(ids[first:], weighed).items()}
        calls = {
            place: (
                {"name": "run", "kind": kind, "blocks": [ids[n] for n in share]},
                [request for n in share for request in asked[n]],
            )
            for place, share in shares.items()
        }
        for place, answer in self._call(calls, lambda: run_here(shares[0])).items():
            keep(shares[place], answer)
        return [replies[n] for n in range(len(clients))]

    def stop(self) -> None:
        for link in self._links:
            with suppress(WorkerLostError):  # The run is whole without it.
                link.send({"name": "stop"})
                answers([link])

    def _sizes(self, kind: str, clients: Sequence[str], work: LocalWork | None) -> list[int]:
        """What each client's time is expected to be in proportion to."""
        if work and (not work.steps or work.batch_size == "full"):
            return [max(1, count) for count in self.examples(clients)]
        return [self._examples.get(client) or 1 if kind == EVALUATE else 1 for client in clients]

    def _spreads(self, seconds: float, clients: int, blocks: int, work: LocalWork | None) -> bool:
        if self._always:
            return True
        if seconds < CALL_SECONDS + clients * (
            REPLY_SECONDS + bool(work) * self._model_bytes / BYTES_A_SECOND
        ):
            return False
        if self._starter and self._own.opened and not self._links:
            calls = self._rounds - work.round + 1 if work else 1
            self._links = self._starter.start(seconds * calls, blocks)
        return bool(self._links)

    def _shares(self, blocks: Sequence[Sequence[str]], costs: Sequence[float]) -> Mapping[int, list[int]]:
        if not self._links:
            return {0: list(range(len(blocks)))}
        shares = assign(costs, [self._holders[ids[0]] for ids in blocks], 1 + len(self._links))
        for place, share in shares.items():
            for client in (client for n in share for client in blocks[n]):
                self._holders[client] |= 1 << place
        return shares

    def _call(self, calls: Mapping[int, Answer], here: Callable[[], Answer]) -> dict[int, Answer]:
        """Have each worker answer its call, while this process does what `here` does."""
        links = {place: self._links[place - 1] for place in calls if place}
        for place, link in links.items():
            link.send(*calls[place])
        own = {0: here()} if 0 in calls else {}
        return own | dict(zip(links, answers(list(links.values())), strict=True))


def opening(setup: Setup, frozen: Mapping[str, Tensor]) -> Answer:
    """The call that sets a worker's clients up."""
    return {"name": "open", "setup": vars(setup)}, [RecordDict({"frozen": write_tensors(frozen)})]


def answers(links: Sequence[Link]) -> list[Answer]:
    """Wait for each worker's answer, log what they have logged, and raise what has stopped one."""
    found: list[Answer] = [link.receive() for link in links]
    for level, text in dict.fromkeys(tuple(line) for answer, _ in found for line in answer["log"]):
        log.log(level, "%s", text)
    for answer, _ in found:
        if "error" in answer:
            raise (InputError if answer["input"] else FedtideError)(answer["error"])
    return found
