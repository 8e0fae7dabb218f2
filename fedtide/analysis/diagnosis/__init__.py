"""The diagnosis of a run or a trace: what was measured, what the probes found, and what to change."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedtide.analysis.diagnosis.probes import ProbeFindings, explain_probes
from fedtide.analysis.diagnosis.recommendations import Recommendation, recommend
from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.chunks import Chunk, chunks_of_run, chunks_of_trace
from fedtide.analysis.participation.effective_weights import UpdateRule
from fedtide.analysis.run_log import RunLog
from fedtide_proto.errors import InputError
from fedtide_strategies.periods.history import cycle_of

MOST_TRACE_ROUNDS = 1_000_000
MOST_TRACE_CELLS = 2 * 10**9


@dataclass(frozen=True)
class Diagnosis:
    participation: Participation
    log: RunLog | None
    """None for a trace, whose weights are those that FedAvg would give."""
    probes: ProbeFindings | None
    recommendations: list[Recommendation]

    def to_json(self) -> dict[str, Any]:
        measured, log = self.participation, self.log
        return {
            "source": "run" if log else "trace",
            "rounds": measured.counts.last_round,
            "first_round": measured.rule.first_round,
            "strategy": measured.rule.name,
            "remembers_clients": measured.rule.memory > 0,
            "cycle_rounds": measured.cycle,
            "biased": measured.bias.found,
            "misplaced_weight": measured.misplaced,
            "lasting_imbalance": measured.bias.lasting,
            "chance_imbalance": measured.bias.noise,
            "imbalance": {str(period): value for period, value in measured.imbalance.items()},
            "cohort": measured.cohort,
            "effective_cohort": measured.effective_cohort,
            "speed_up": measured.speed_up,
            "staleness": measured.staleness,
            "starved": {measured.ids[client]: cause for client, cause in measured.starved.items()},
            **(_run_totals(log) if log else {}),
            "probes": self.probes.to_json() if self.probes else None,
            "recommendations": [advice.to_json() for advice in self.recommendations],
            "clients": _clients(measured),
        }


def diagnose_run(log: RunLog, chunks: Iterable[Chunk] | None = None) -> Diagnosis:
    """A caller that also uses the run's chunks passes them in, which saves a pass over the ledger."""
    run = log.run
    if not log.rounds:
        raise InputError(f"No round has finished in {run.path} yet. Try again when one has.")
    chunks = chunks or chunks_of_run(run, log.rounds)
    participation = Participation(chunks, run.ids, log.target, UpdateRule.of(log), log.rounds, log.cycle)
    probes = explain_probes(log.probes, run.experiment)
    return Diagnosis(participation, log, probes, recommend(participation, log))


def diagnose_trace(path: Path, round_seconds: float) -> Diagnosis:
    from fedtide.trace import read_trace  # pandas takes half a second to import

    trace = read_trace(path, round_seconds)
    clients = len(trace.clients)
    if trace.rounds > (most := min(MOST_TRACE_ROUNDS, MOST_TRACE_CELLS // clients)):
        raise InputError(
            f"{path} lasts {trace.rounds:,} rounds of {round_seconds:g} s, and at most {most:,} can be "
            f"diagnosed for {clients:,} clients. Raise --round-seconds."
        )
    cycle = cycle_of(map(trace.online, range(1, trace.rounds + 1)))
    chunks, target = chunks_of_trace(trace.online, clients, trace.rounds), np.full(clients, 1 / clients)
    participation = Participation(chunks, trace.clients, target, UpdateRule(), trace.rounds, cycle)
    return Diagnosis(participation, None, None, recommend(participation, None))


def _run_totals(log: RunLog) -> dict[str, Any]:
    return {
        "finished": log.finished,
        "metrics": log.metrics,
        "seconds": log.seconds,
        "asked": log.asked,
        "missed": dict(log.missed),
    }


def _clients(measured: Participation) -> dict[str, dict[str, float | None]]:
    counts = measured.counts
    columns = {
        "target": measured.target,
        "realised": measured.realised,
        "replied": measured.replied,
        "online": counts.online / counts.rounds,
        "counted": counts.counted,
        "missed": counts.missed,
        "staleness": counts.staleness,
        "age": counts.age,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {
        id: {name: None if math.isnan(value) else value for name, value in zip(columns, row, strict=True)}
        for id, row in zip(measured.ids, rows, strict=True)
    }
