"""Probe rounds: they measure a random sample of the roster at one model, and change nothing of the run.

The clients that are online are a biased sample. So a probe draws from the whole roster, keeps its model,
and asks each drawn client when it is next connected, until the next probe is due.
"""

import logging
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.probe import Reading, Request
from fedtide_proto.messages.training import LocalWork, reply_key, request_key
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed, generator
from fedtide_server.clients.roster import Roster
from fedtide_server.loop import LoopConfig
from fedtide_server.monitoring.record import RoundRecord, brief
from fedtide_server.probes.estimates import RoundWeights, Sample, periods
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Need

log = logging.getLogger("fedtide")

ROUNDS_KEPT = 2048
WEIGHTS_KEPT = 4_000_000
"""δ² is for the weights of the latest rounds, as many as both limits allow."""


@dataclass(frozen=True)
class ProbeConfig:
    every: int
    clients: int
    examples: int
    deadline: float | None


@dataclass
class _Probe:
    round: int
    """The round after which its model was taken."""
    request: RecordDict
    awaited: list[int]
    readings: dict[int, Reading] = field(default_factory=dict)
    missing: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    bytes: int = 0


class Prober:
    """A callback of the round loop. It probes the first model, every `every`-th, and the last."""

    def __init__(
        self, config: ProbeConfig, loop: LoopConfig, strategy: RecipeStrategy, grid: EventGrid, roster: Roster
    ) -> None:
        self._config = config
        self._loop = loop
        self._strategy = strategy
        self._grid = grid
        self._roster = roster
        self._weights: deque[RoundWeights] = deque(
            maxlen=min(ROUNDS_KEPT, 1 + WEIGHTS_KEPT // strategy.algorithm.per_round)
        )
        self._window: tuple[int, int] | None = None
        """The last round and the length of the latest finished window."""
        self._current = (
            None if strategy.state.round else self._begin(0, strategy.state.model, strategy.algorithm.work(1))
        )
        self._warned = False

    def __call__(self, result: RoundResult, record: RoundRecord) -> None:
        began, number, every = time.monotonic(), record.round, self._config.every
        self._note_weights(result, record)
        last = self._loop.is_over(number, record.time)
        if self._current is None and (last or number % every == 0):
            self._current = self._begin(number, result.state.model, result.plan.work)
        current = self._current
        if current is None:
            return
        present = [client for client in current.awaited if self._roster.connected[client]]
        current.awaited = [client for client in current.awaited if not self._roster.connected[client]]
        done = last or not current.awaited or (number + 1) % every == 0
        if not (present or done):
            return
        traffic = self._grid.traffic
        before = traffic.sent + traffic.received
        self._ask(current, present, number)
        current.bytes += traffic.sent + traffic.received - before
        entry = self._estimates(current, number) if done else {}
        record.seconds["probe"] = round(time.monotonic() - began, 6)
        current.seconds += record.seconds["probe"]
        if done:
            gradients = int(sum(reading.metrics.evaluations for reading in current.readings.values()))
            cost = {"seconds": round(current.seconds, 6), "bytes": current.bytes, "gradients": gradients}
            record.probe, self._current = entry | {"cost": cost}, None

    def _note_weights(self, result: RoundResult, record: RoundRecord) -> None:
        weights = result.weights
        unasked = 1 - len(record.asked) / max(1, record.reachable)
        self._weights.append(
            RoundWeights(np.fromiter(weights, np.int64), np.fromiter(weights.values(), np.float64), unasked)
        )
        if record.window:
            self._window = record.round, record.window["period"]

    def _begin(self, number: int, model: ModelState, work: LocalWork) -> _Probe:
        algorithm, config = self._strategy.algorithm, self._config
        counted = np.flatnonzero(self._roster.target)
        drawn = generator(algorithm.seed, "probed", number).permutation(counted)[: config.clients]
        settings = Request(
            derive_seed(algorithm.seed, "probe", number), config.examples, config.deadline or math.inf
        )
        request = probe.write_request(self._strategy.format.write_model(model), work, settings)
        # Left in random order, so that a deadline does not always cut off the end of the roster.
        return _Probe(number, request, drawn.tolist())

    def _ask(self, current: _Probe, clients: list[int], number: int) -> None:
        requests = self._requests(current.request, clients, number)
        replies = {reply_key(reply): reply for reply in self._grid.gather(requests, self._config.deadline)}
        late = []
        for client, request in zip(clients, requests, strict=True):
            reply = replies.get(request_key(request))
            if reply is None:
                late.append(client)
                current.missing["late"] += 1
            elif reply.has_error():
                current.missing["failed"] += 1
            elif not reply.content:
                current.missing["too small"] += 1
            else:
                try:
                    parameters = len(self._strategy.state.model.parameters)
                    current.readings[client] = probe.read_reading(reply.content, parameters)
                except MalformedError:
                    current.missing["malformed"] += 1
        # A process answers in order. Waiting until it is free keeps a late probe from causing a miss.
        self._grid.gather(self._requests(RecordDict(), late, number), self._config.deadline)

    def _requests(self, content: RecordDict, clients: list[int], number: int) -> list[Message]:
        nodes = self._roster.nodes
        return [Message(content, nodes[client], probe.PROBE, group_id=str(number)) for client in clients]

    def _estimates(self, current: _Probe, number: int) -> dict[str, Any]:
        missing = dict(current.missing + Counter(absent=len(current.awaited)))
        roster = int(np.count_nonzero(self._roster.target))
        work, recipe = training.read_work(current.request), self._strategy.algorithm.recipe
        entry: dict[str, Any] = {
            "round": current.round,
            "roster": roster,
            "answered": len(current.readings),
            "missing": missing,
            "lr": work.lr,
            "steps": work.steps,
            "batch_size": work.batch_size,
        }
        if len(current.readings) < min(2, roster):
            if not self._warned:
                log.warning("A probe had too few answers for any estimate. Missing: %s.", missing)
            self._warned = True
            return entry
        sample = Sample(current.readings, self._roster.target)
        entry |= {name: brief(value) for name, value in sample.constants().items()}
        if number > self._strategy.algorithm.warmup:
            entry["method"] = {
                "amplification": recipe.stages["window"].amplification,
                "holds": Need.HELD_MODEL in recipe.needs,
                "memory": recipe.stages["aggregation"].vectors(1) > 0,
                "variates": Need.PLAIN_SGD in recipe.needs,
            }
        return entry | self._participation(sample, number)

    def _participation(self, sample: Sample, number: int) -> dict[str, Any]:
        """Estimate δ². If the strategy has windows, use whole ones, since its weights balance over those."""
        rounds, window = list(self._weights), None
        if self._window:
            end, period = self._window
            whole = len(rounds) - (number - end)
            if whole >= period:
                rounds, window = rounds[:whole], period
        weight_sum = float(np.mean([own.weights.sum() for own in rounds]))
        if not weight_sum > 0:
            return {}
        found = {period: sample.participation(rounds, period) for period in periods(len(rounds), window)}
        weights = {
            "rounds": len(rounds),
            "window": window,
            "cohort": brief(float(np.mean([len(own.clients) for own in rounds]))),
            "sum": brief(weight_sum),
            "squares": brief(float(np.mean([own.weights @ own.weights for own in rounds]))),
            "drawn": brief(float(np.mean([own.weights @ own.weights * own.unasked for own in rounds]))),
        }
        return {
            "weights": weights,
            "delta_squared": {
                str(period): [brief(value), brief(error)] for period, (value, error) in found.items()
            },
        }
