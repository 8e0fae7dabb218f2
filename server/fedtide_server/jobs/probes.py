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
from flwr.app import RecordDict

from fedtide_proto.messages import probe, training
from fedtide_proto.messages.probe import Reading, Request
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed, generator
from fedtide_server.jobs import Context, Job, JobState
from fedtide_server.jobs.probe_estimates import RoundWeights, Sample, periods
from fedtide_server.ledger.record import RoundRecord, brief
from fedtide_server.roster.roster import Roster
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.optional import vectors_of
from fedtide_strategies.round import Miss, Missed, Need

log = logging.getLogger("fedtide")

ROUNDS_KEPT = 2048
WEIGHTS_KEPT = 4_000_000
"""δ² is for the weights of the latest rounds, as many as both limits allow."""
_MISSING = {Missed.DEADLINE: "late", Missed.TOO_FEW: "too small", Missed.MALFORMED: "malformed"}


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


class Probes(Job[JobState, Reading]):
    """It probes the first model, every `every`-th, and the last. A resume drops an unfinished probe."""

    name = "probe"

    def __init__(self, config: ProbeConfig, strategy: RecipeStrategy, roster: Roster) -> None:
        self._config = config
        self._strategy = strategy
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
        self._began = 0.0

    def plan(self, state: JobState, context: Context) -> Requests[Reading] | None:
        self._began, number, result = time.monotonic(), context.record.round, context.result
        self._note_weights(result, context.record)
        if self._current is None and (context.is_last or number % self._config.every == 0):
            self._current = self._begin(number, result.state.model, result.plan.work)
        if (current := self._current) is None:
            return None
        present = [client for client in current.awaited if self._roster.connected[client]]
        current.awaited = [client for client in current.awaited if not self._roster.connected[client]]
        if not (present or self._is_done(current, context)):
            return None
        contents, deadline = dict.fromkeys(present, current.request), self._config.deadline
        # Without the follow-up, a late probe would make its client miss the next round.
        return Requests(probe.PROBE, number, contents, self._read, deadline=deadline, follow_up=RecordDict())

    def commit(self, state: JobState, context: Context, replies: Replies[Reading]) -> JobState:
        current = self._current
        assert current is not None, "plan comes first"
        current.readings |= replies.singles
        current.missing.update(_MISSING.get(miss.reason, "failed") for miss in replies.missed.values())
        current.bytes += replies.bytes
        entry = self._estimates(current, context.record.round) if self._is_done(current, context) else {}
        current.seconds += time.monotonic() - self._began
        if entry:
            gradients = int(sum(reading.metrics.evaluations for reading in current.readings.values()))
            cost = {"seconds": round(current.seconds, 6), "bytes": current.bytes, "gradients": gradients}
            context.record.probe, self._current = entry | {"cost": cost}, None
        return state

    def _is_done(self, current: _Probe, context: Context) -> bool:
        return context.is_last or not current.awaited or (context.record.round + 1) % self._config.every == 0

    def _read(self, client: int, reply: RecordDict) -> Reading | Miss:
        if not reply:
            return Miss(Missed.TOO_FEW, "it has too few examples for a probe")
        return probe.read_reading(reply, len(self._strategy.state.model.parameters))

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
                "memory": vectors_of(recipe.stages["aggregation"], 1) > 0,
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
