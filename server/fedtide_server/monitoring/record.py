"""The record of one round, which the ledger, the display, Prometheus and users' callbacks observe."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from fedtide_server.clients.roster import Roster
from fedtide_server.transport.grid import RoundTrip
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.round import Floats
from fedtide_strategies.stages.aggregation import mean_metrics

STARVED_WINDOWS = 10
"""A client is starved when it has not been counted in this many windows."""
WORST_CLIENTS = 5
PHASES = ("wait", "plan", "download", "train", "upload", "stragglers", "aggregate", "evaluate", "probe")


class WindowRecord(TypedDict):
    period: int
    imbalance: float
    amplified: bool
    starved: int
    learnt_cycle: int | None


class StaleRecord(TypedDict):
    share: float
    """Of the objective: the clients that were away, and count by their latest evaluation."""
    since: int
    """The round of the oldest of those evaluations."""


@dataclass(eq=False)
class RoundRecord(Mapping[str, Any]):
    """docs/run-directory.md describes the fields. As a mapping it is the ledger's line, without Nones."""

    round: int
    asked: list[str]
    weights: dict[str, float]
    missed: dict[str, str]
    reachable: int
    online: list[str]
    offline: list[str]
    lr: float
    steps: int
    update_norm: float
    influence: dict[str, float] | None = None
    client_steps: dict[str, int] | None = None
    steps_spread: float | None = None
    contraction: float | None = None
    extrapolates: bool | None = None
    epsilon: float | None = None
    train_loss: float | None = None
    train_metrics: dict[str, float] | None = None
    norms: dict[str, float] | None = None
    losses: dict[str, float] | None = None
    staleness: dict[str, int] | None = None
    set_aside: list[str] | None = None
    changes: dict[str, Any] | None = None
    examples: dict[str, int] | None = None
    probabilities: str | None = None
    window: WindowRecord | None = None
    time: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    bytes: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] | None = None
    worst: dict[str, dict[str, float]] | None = None
    stale: StaleRecord | None = None
    probe: dict[str, Any] | None = None

    def line(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def __getitem__(self, key: str) -> Any:
        return self.line()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.line())

    def __len__(self) -> int:
        return len(self.line())

    def add_timing(
        self, elapsed: float, seconds: Mapping[str, float], exchange: float, trips: Sequence[RoundTrip]
    ) -> None:
        """The exchange is split into the median reply's round trip and the wait for `stragglers`."""
        median = sorted(trips, key=sum)[(len(trips) - 1) // 2]._asdict() if trips else {}
        phases = {**seconds, **median, "stragglers": max(0.0, exchange - sum(median.values()))}
        self.time = round(elapsed, 6)
        self.seconds = {phase: round(spent, 6) for phase, spent in phases.items()}

    def add_client_metrics(self, means: Mapping[str, Any], by_id: Mapping[str, dict[str, float]]) -> None:
        worst = sorted(by_id, key=lambda id: -by_id[id].get("loss", math.inf))[:WORST_CLIENTS]
        self.metrics, self.worst = dict(means), {id: by_id[id] for id in worst}


def describe_round(result: RoundResult, roster: Roster, known_examples: Floats) -> RoundRecord:
    """Who took part and what came of it. `known_examples` are the counts that the ledger already has."""
    ids, round = roster.ids, result.plan.round
    before = (round.history.last_reachable == round.number - 1) & (round.number > 1)
    if len(known_examples) < len(ids):
        known_examples = np.pad(known_examples, (0, len(ids) - len(known_examples)))
    counts = np.flatnonzero(roster.examples != known_examples).tolist()
    record = RoundRecord(
        round=round.number,
        asked=[ids[client] for client in result.plan.asked.tolist()],
        weights={ids[client]: weight for client, weight in result.weights.items()},
        missed={ids[client]: str(miss.reason) for client, miss in result.missed.items()},
        reachable=int(np.count_nonzero(round.reachable)),
        online=roster.names(round.reachable & ~before),
        offline=roster.names(before & ~round.reachable),
        lr=result.plan.work.lr,
        steps=result.plan.work.steps,
        update_norm=brief(min(result.update_norm, 1e300)),
        examples={ids[client]: int(roster.examples[client]) for client in counts} or None,
        probabilities=result.basis,
        staleness={ids[client]: rounds for client, rounds in result.staleness.items()} or None,
        set_aside=[ids[client] for client in result.set_aside.tolist()] or None,
    )
    if result.influence is not None:
        record.influence = {
            ids[client]: float(f"{amount:.4g}") for client, amount in result.influence.items()
        }
    record.contraction = result.contraction and brief(result.contraction)
    record.extrapolates = result.extrapolates or None
    if result.reports:
        record.norms = {ids[client]: brief(report.norm) for client, report in result.reports.items()}
        if len({report.steps for report in result.reports.values()}) > 1:
            record.client_steps = {ids[client]: report.steps for client, report in result.reports.items()}
        record.losses = {ids[client]: brief(report.loss) for client, report in result.reports.items()}
    if counted := [result.reports[client] for client in result.weights]:
        metrics = [{**report.metrics, "loss": report.loss, "steps": report.steps} for report in counted]
        means = mean_metrics(metrics, [1] * len(counted))
        record.train_loss = brief(means.pop("loss"))
        record.steps = math.ceil(means.pop("steps")) or record.steps
        record.steps_spread = float(f"{counted[0].steps_spread:.2f}") or None
        record.train_metrics = means or None
    if result.imbalance is not None:
        period = round.window_end - round.window_start + 1
        starved = result.state.history.last_counted <= round.number - STARVED_WINDOWS * period
        record.window = WindowRecord(
            period=period,
            imbalance=brief(result.imbalance),
            amplified=result.amplified,
            starved=int(np.count_nonzero(starved & (round.target > 0))),
            learnt_cycle=round.learnt_cycle,
        )
    return record


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """For the `changes` of the first round after a resume."""
    changed = {
        key: [old.get(key), new.get(key)] for key in sorted({*old, *new}) if old.get(key) != new.get(key)
    }
    return {"settings": changed} if changed else {}


def brief(value: float) -> float:
    return float(f"{value:.6g}")
