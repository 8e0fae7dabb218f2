"""The diagnosis of a run or a trace: what was measured, what the probes found, and what to change."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtide.analysis.diagnosis.learning import Learning, judge_learning
from fedtide.analysis.diagnosis.probes import ProbeFindings, explain_probes
from fedtide.analysis.diagnosis.problems import Problem, find_problems, of_data, of_sites
from fedtide.analysis.diagnosis.recommendations import Recommendation, recommend, recommend_for_trace
from fedtide.analysis.diagnosis.shares import Shares
from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.chunks import Chunk, chunks_of_run, chunks_of_trace
from fedtide.analysis.participation.method import Method
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide_proto.errors import InputError
from fedtide_strategies.periods.history import cycle_of
from fedtide_strategies.round import Floats

if TYPE_CHECKING:
    from fedtide.analysis.diagnosis.exposure import Exposure

MOST_TRACE_ROUNDS = 1_000_000
MOST_TRACE_CELLS = 2 * 10**9


@dataclass(frozen=True)
class Diagnosis:
    participation: Participation
    shares: Shares
    log: RunLog | None
    """None for a trace, whose weights are those that FedAvg would give."""
    problems: list[Problem]
    recommendations: list[Recommendation]
    learning: Learning | None = None
    probes: ProbeFindings | None = None
    exposure: "Exposure | None" = None
    """Only under secure aggregation."""

    @property
    def columns(self) -> dict[str, Floats]:
        """Each measurement for all clients, with NaN where there is none."""
        measured, counts = self.participation, self.participation.counts
        columns = {
            "target": measured.target,
            "realised": measured.realised if measured.method.shares_from else measured.realised * np.nan,
            "replied": measured.replied,
            "online": counts.online_share,
            "counted": counts.counted,
            "missed": counts.missed,
            "staleness": counts.staleness,
            "age": counts.age,
        }
        if self.log:
            updates = self.log.updates
            norms = updates.norms.summary()
            columns |= {"norm": norms["mean"], "largest_norm": norms["largest"]}
            columns |= {"loss": updates.losses.summary()["latest"], "delay": updates.delays.summary()["mean"]}
            if self.log.run.method.get("attackers") and updates.lowered.summary()["count"].any():
                columns["lowered"] = updates.mean_lowered
        return columns  # type: ignore[return-value]

    def to_json(self) -> dict[str, Any]:
        measured, log = self.participation, self.log
        bias = {
            "misplaced_weight": measured.misplaced,
            "lasting_imbalance": measured.bias.lasting,
            "chance_imbalance": measured.bias.noise,
        }
        return {
            "source": "run" if log else "trace",
            "problems": [vars(problem) for problem in self.problems],
            **({"learning": self.learning.status} if self.learning else {}),
            "rounds": measured.counts.last_round,
            "first_round": measured.method.first_round,
            "strategy": measured.method.name,
            "remembers_clients": measured.method.traits.memory > 0,
            "cycle_rounds": log.cycle if log else measured.cycle,
            "biased": self.shares.biased,
            **(bias if measured.method.shares_from else dict.fromkeys(bias)),
            "imbalance": {str(period): value for period, value in measured.imbalance.items()},
            "cohort": measured.cohort,
            "effective_cohort": measured.effective_cohort,
            "speed_up": measured.speed_up,
            "staleness": measured.staleness,
            "starved": self.shares.starved,
            **(_run_totals(log) if log else {}),
            "probes": self.probes.to_json() if self.probes else None,
            "exposure": vars(self.exposure) if self.exposure else None,
            "recommendations": [advice.to_json() for advice in self.recommendations],
            "clients": _by_client(measured.ids, self.columns),
        }


def diagnose_run(log: RunLog, chunks: Iterable[Chunk] | None = None) -> Diagnosis:
    """A caller that also uses the run's chunks passes them in, which saves a pass over the ledger."""
    run = log.run
    if not log.is_examinable:
        raise no_rounds(run)
    method, learning, exposure = Method.of(log), judge_learning(log), None
    measured = Participation(
        chunks or chunks_of_run(log),
        run.ids,
        log.mean_target(method.first_round),
        method,
        log.rounds,
        log.cycle or log.declared_cycle,
        excused=run.roster.mask([*log.updates.first_set_aside, *log.updates.outliers, *run.roster.revoked]),
        statistics=not method.traits.remembers_buffers and run.has_running_statistics,
    )
    if not log.rounds:
        shares = Shares(None, {}, False)
        return Diagnosis(measured, shares, log, [*of_data(log), *of_sites(log.sites)], [])
    if run.secure_aggregation:
        from fedtide.analysis.diagnosis.exposure import find_exposure  # SciPy is slow to import

        exposure = find_exposure(run)
    shares = Shares.of_run(measured, log)
    problems = find_problems(measured, shares, log, learning, exposure)
    advice = recommend(measured, shares, log, learning, problems)
    probes = explain_probes(log.probes, run.experiment)
    return Diagnosis(measured, shares, log, problems, advice, learning, probes, exposure)


def no_rounds(run: StoredRun) -> InputError:
    if run.stopped_as_diverged:
        remedy = "Lower local.lr, or check the data for NaN and for very large values."
        remedy = f"Check the data of client {run.culprit}." if run.culprit else remedy
        return InputError(f"{run.path} diverged in its first round, so there is nothing to examine. {remedy}")
    if not run.experiment.rounds:
        return InputError(f"The sites of {run.path} have not all answered yet. Try again when it has ended.")
    return InputError(f"No round has finished in {run.path} yet. Try again when one has.")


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
    target = np.full(clients, 1 / clients)
    chunks = chunks_of_trace(trace.online, target, trace.rounds)
    measured = Participation(chunks, trace.clients, target, Method(), trace.rounds, cycle)
    shares = Shares.of_trace(measured)
    problems = find_problems(measured, shares, None, None, None)
    return Diagnosis(measured, shares, None, problems, recommend_for_trace(measured, shares))


def _run_totals(log: RunLog) -> dict[str, Any]:
    run = log.run
    return {
        "verdict": run.verdict,
        "left_out": run.left_out,
        "shortfall": run.shortfall,
        "set_aside": log.updates.set_aside,
        "removed": list(run.roster.removed),
        "privacy": run.privacy,
        "best": log.best or run.metadata.get("best"),
        "stale": log.stale(log.late_from),
        "clock": "simulated" if run.simulated_clock else "wall",
        "finished": log.finished,
        "metrics": log.metrics,
        "seconds": log.seconds,
        "asked": log.asked,
        "missed": dict(log.missed),
        "sites": log.sites.by_id,
        "pooled": log.sites.pooled,
    }


def _by_client(ids: Sequence[str], columns: dict[str, Floats]) -> dict[str, dict[str, float | None]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {
        id: {name: None if math.isnan(value) else value for name, value in zip(columns, row, strict=True)}
        for id, row in zip(ids, rows, strict=True)
    }
