"""The record of one round, which feeds the ledger, the progress display, Prometheus and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtide_server.clients.roster import Roster
from fedtide_server.transport.grid import RoundTrip, Traffic
from fedtide_strategies.flower.strategy import Report
from fedtide_strategies.round import Indices
from fedtide_strategies.state import State

Record = dict[str, Any]

STARVED_WINDOWS = 10
"""A client is starved when it has not been counted in this many windows."""
PHASES = ("wait", "plan", "download", "train", "upload", "stragglers", "aggregate", "evaluate", "probe")


def describe_round(report: Report, state: State, roster: Roster, known_examples: Indices) -> Record:
    """Who took part and what came of it. `known_examples` are the counts that the ledger already has."""
    ids, round, outcome = roster.ids, report.plan.round, report.outcome
    before = (round.history.last_reachable == round.number - 1) & (round.number > 1)
    record: Record = {
        "round": round.number,
        "asked": [ids[client] for client in report.plan.asked.tolist()],
        "weights": {ids[client]: weight for client, weight in outcome.weights.items()},
        "missed": {ids[client]: str(miss.reason) for client, miss in sorted(report.missed.items())},
        "reachable": int(np.count_nonzero(round.reachable)),
        "online": roster.names(round.reachable & ~before),
        "offline": roster.names(before & ~round.reachable),
        "lr": report.plan.work.lr,
        "steps": report.plan.work.steps,
        "update_norm": brief(min(outcome.update_norm, 1e300)),
    }
    if report.train_loss is not None:
        record["train_loss"] = brief(report.train_loss)
    if new := np.flatnonzero(roster.examples != known_examples).tolist():
        record["examples"] = {ids[client]: int(roster.examples[client]) for client in new}
    if outcome.basis:
        record["probabilities"] = outcome.basis
    if outcome.imbalance is not None:
        period = round.window_end - round.window_start + 1
        starved = (state.history.last_counted <= round.number - STARVED_WINDOWS * period) & (round.target > 0)
        record["window"] = {
            "period": period,
            "imbalance": brief(outcome.imbalance),
            "amplified": outcome.amplified,
            "starved": int(np.count_nonzero(starved)),
            "learnt_cycle": round.learnt_cycle,
        }
    return record


def split_exchange(seconds: float, trips: Sequence[RoundTrip]) -> dict[str, float]:
    """The median reply's trip, and as `stragglers` the time that the round went on after it."""
    if not trips:
        return {"stragglers": seconds}
    median = sorted(trips, key=sum)[(len(trips) - 1) // 2]
    return {**median._asdict(), "stragglers": max(0.0, seconds - sum(median))}


def describe_cost(elapsed: float, seconds: Mapping[str, float], traffic: Traffic) -> Record:
    return {
        "time": round(elapsed, 6),
        "seconds": {phase: round(spent, 6) for phase, spent in seconds.items()},
        "bytes": {"sent": traffic.sent, "received": traffic.received},
    }


def effective_cohort(weights: Mapping[str, float]) -> float:
    """1 / Σ q²: the number of equally weighted replies that would give the same variance."""
    squares = sum(weight * weight for weight in weights.values())
    return 1 / squares if squares else 0.0


def brief(value: float) -> float:
    return float(f"{value:.6g}")
