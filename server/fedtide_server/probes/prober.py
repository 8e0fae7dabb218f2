"""Probe rounds: they measure a random sample of the roster at one model, and change nothing of the run.

Whoever is online is no fair sample. So a probe draws from the whole roster, keeps its model, and asks each
drawn client when it is next connected, until the next probe is due.
"""

import logging
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message, RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.probe import Reading, Request
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed, generator
from fedtide_server.clients.roster import Roster
from fedtide_server.loop import LoopConfig
from fedtide_server.monitoring.record import Record, brief
from fedtide_server.probes.estimates import Given, Sample, periods
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.stages.server_optimizer import HeldWindow

log = logging.getLogger("fedtide")

ROUNDS_KEPT = 2048
WEIGHTS_KEPT = 4_000_000
"""δ² is for the weights of the latest rounds, as many as both limits allow."""


@dataclass(frozen=True)
class Probing:
    every: int
    clients: int
    examples: int
    deadline: float | None


@dataclass
class _Probe:
    round: int
    """The round after which its model was taken."""
    order: RecordDict
    awaited: list[int]
    readings: dict[int, Reading] = field(default_factory=dict)
    missing: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    bytes: int = 0


class Prober:
    """An extra of the round loop. It probes the first model, every `every`-th, and the last."""

    def __init__(
        self, probing: Probing, course: LoopConfig, strategy: RecipeStrategy, grid: EventGrid, roster: Roster
    ) -> None:
        self._probing = probing
        self._course = course
        self._strategy = strategy
        self._grid = grid
        self._roster = roster
        self._given: deque[Given] = deque(
            maxlen=min(ROUNDS_KEPT, 1 + WEIGHTS_KEPT // strategy.algorithm.per_round)
        )
        self._window: tuple[int, int] | None = None
        """The last round and the length of the latest finished window."""
        self._open = None if strategy.state.round else self._begin(0, strategy.state.model)
        self._warned = False

    def __call__(self, record: Record) -> None:
        began, number, every = time.monotonic(), record["round"], self._probing.every
        self._note_weights(record)
        last = self._course.is_over(number, record["time"])
        if self._open is None and (last or number % every == 0):
            self._open = self._begin(number, self._strategy.state.model)
        if (open := self._open) is None:
            return
        present = [client for client in open.awaited if self._roster.connected[client]]
        open.awaited = [client for client in open.awaited if not self._roster.connected[client]]
        done = last or not open.awaited or (number + 1) % every == 0
        if not (present or done):
            return
        self._charge(record)  # Evaluation may have used the grid since the round's bytes were counted.
        self._ask(open, present, number)
        open.bytes += self._charge(record)
        entry = self._estimates(open, number) if done else {}
        record["seconds"]["probe"] = round(time.monotonic() - began, 6)
        open.seconds += record["seconds"]["probe"]
        if done:
            gradients = int(sum(reading.figures.evaluations for reading in open.readings.values()))
            cost = {"seconds": round(open.seconds, 6), "bytes": open.bytes, "gradients": gradients}
            record["probe"], self._open = entry | {"cost": cost}, None

    def _note_weights(self, record: Record) -> None:
        assert self._strategy.report is not None
        weights = self._strategy.report.outcome.weights
        unasked = 1 - len(record["asked"]) / max(1, record["reachable"])
        self._given.append(
            Given(np.fromiter(weights, np.int64), np.fromiter(weights.values(), np.float64), unasked)
        )
        if "window" in record:
            self._window = record["round"], record["window"]["period"]

    def _begin(self, number: int, model: ModelState) -> _Probe:
        algorithm, probing = self._strategy.algorithm, self._probing
        counted = np.flatnonzero(self._roster.target)
        drawn = generator(algorithm.seed, "probed", number).permutation(counted)[: probing.clients]
        request = Request(
            derive_seed(algorithm.seed, "probe", number), probing.examples, probing.deadline or math.inf
        )
        work = report.plan.work if (report := self._strategy.report) else algorithm.work(1)
        order = probe.write_order(self._strategy.dialect.arrays(model), work, request)
        # Left in random order, so that a deadline does not always cut off the end of the roster.
        return _Probe(number, order, drawn.tolist())

    def _ask(self, open: _Probe, clients: list[int], number: int) -> None:
        orders = self._orders(open.order, clients, number)
        replies = {
            r.metadata.reply_to_message_id: r for r in self._grid.gather(orders, self._probing.deadline)
        }
        late = []
        for client, order in zip(clients, orders, strict=True):
            reply = replies.get(order.metadata.message_id)
            if reply is None:
                late.append(client)
                open.missing["late"] += 1
            elif reply.has_error():
                open.missing["failed"] += 1
            elif not reply.content:
                open.missing["too small"] += 1
            else:
                try:
                    parameters = len(self._strategy.state.model.parameters)
                    open.readings[client] = probe.read_reading(reply.content, parameters)
                except MalformedError:
                    open.missing["malformed"] += 1
        # A process answers in order. Waiting until it is free keeps a late probe from causing a miss.
        self._grid.gather(self._orders(RecordDict(), late, number), self._probing.deadline)

    def _orders(self, content: RecordDict, clients: list[int], number: int) -> list[Message]:
        nodes = self._roster.nodes
        return [Message(content, nodes[client], training.PROBE, group_id=str(number)) for client in clients]

    def _charge(self, record: Record) -> int:
        traffic = self._grid.take_traffic()
        record["bytes"]["sent"] += traffic.sent
        record["bytes"]["received"] += traffic.received
        return traffic.sent + traffic.received

    def _estimates(self, open: _Probe, number: int) -> Record:
        missing, roster = (
            dict(open.missing + Counter(absent=len(open.awaited))),
            int(np.count_nonzero(self._roster.target)),
        )
        work, recipe = training.read_work(open.order), self._strategy.algorithm.recipe
        entry: Record = {
            "round": open.round,
            "roster": roster,
            "answered": len(open.readings),
            "missing": missing,
            "lr": work.lr,
            "steps": work.steps,
            "batch_size": work.batch_size,
        }
        if len(open.readings) < min(2, roster):
            if not self._warned:
                log.warning("A probe had too few answers for any estimate. Missing: %s.", missing)
            self._warned = True
            return entry
        sample = Sample(open.readings, self._roster.target)
        entry |= {name: brief(value) for name, value in sample.constants().items()}
        if number > self._strategy.algorithm.warmup:
            entry["method"] = {
                "amplification": recipe.window.amplification,
                "holds": isinstance(recipe.window, HeldWindow),
                "memory": recipe.memory.vectors_per_client > 0,
                "variates": recipe.correction is not None,
            }
        return entry | self._participation(sample, number)

    def _participation(self, sample: Sample, number: int) -> Record:
        """Over whole windows of the strategy if there is one, since that is where its weights balance."""
        rounds, window = list(self._given), None
        if self._window and (whole := len(rounds) - (number - self._window[0])) >= self._window[1]:
            rounds, window = rounds[:whole], self._window[1]
        pace = float(np.mean([given.weights.sum() for given in rounds]))
        if not pace > 0:
            return {}
        found = {period: sample.participation(rounds, period) for period in periods(len(rounds), window)}
        weights = {
            "rounds": len(rounds),
            "window": window,
            "cohort": brief(float(np.mean([len(given.clients) for given in rounds]))),
            "sum": brief(pace),
            "squares": brief(float(np.mean([given.weights @ given.weights for given in rounds]))),
            "drawn": brief(float(np.mean([own.weights @ own.weights * own.unasked for own in rounds]))),
        }
        return {
            "weights": weights,
            "delta_squared": {
                str(period): [brief(value), brief(error)] for period, (value, error) in found.items()
            },
        }
