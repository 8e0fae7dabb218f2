"""Everything that is measured of a run or a trace, and its form as JSON."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtide.analysis.diagnosis.recommendations import Recommendation, recommend
from fedtide.analysis.participation import Participation, measure
from fedtide.analysis.participation.chunks import Stretch, stretches_of_run, stretches_of_trace
from fedtide.analysis.participation.effective_weights import UpdateRule
from fedtide.analysis.run_log import RunLog
from fedtide_proto.errors import InputError
from fedtide_strategies.periods.history import cycle_of

if TYPE_CHECKING:
    from fedtide.analysis.diagnosis.probes import ProbeFindings

MOST_TRACE_ROUNDS = 1_000_000
MOST_TRACE_CELLS = 2 * 10**9


@dataclass(frozen=True)
class Diagnosis:
    participation: Participation
    history: RunLog | None
    """None for a trace, whose weights are those that FedAvg would give."""
    probes: "ProbeFindings | None"
    recommendations: list[Recommendation]

    def to_json(self) -> dict[str, Any]:
        seen, history = self.participation, self.history
        return {
            "source": "run" if history else "trace",
            "rounds": seen.turns.last_round,
            "first_round": seen.method.first_round,
            "strategy": seen.method.name,
            "remembers_clients": seen.method.memory > 0,
            "cycle_rounds": seen.cycle,
            "biased": seen.bias.found,
            "misplaced_weight": seen.misplaced,
            "lasting_imbalance": seen.bias.lasting,
            "chance_imbalance": seen.bias.noise,
            "imbalance": {str(period): value for period, value in seen.imbalance.items()},
            "cohort": seen.cohort,
            "effective_cohort": seen.effective_cohort,
            "speed_up": seen.speed_up,
            "staleness": seen.staleness,
            "starved": {seen.ids[client]: cause for client, cause in seen.starved.items()},
            **(_course(history) if history else {}),
            "probes": self.probes.to_json() if self.probes else None,
            "recommendations": [advice.to_json() for advice in self.recommendations],
            "clients": _clients(seen),
        }


def diagnose_run(history: RunLog, stretches: Iterable[Stretch] | None = None) -> Diagnosis:
    """A caller that wants to see the run's stretches too passes them in, which saves a reading."""
    run = history.run
    if not history.rounds:
        raise InputError(f"No round has finished in {run.path} yet. Try again when one has.")
    period = run.experiment.strategy.period
    participation = measure(
        stretches or stretches_of_run(run, history.rounds),
        run.ids,
        history.target,
        UpdateRule.of(history),
        history.rounds,
        history.cycle,
        period if isinstance(period, int) else None,
        history.windows,
    )
    return Diagnosis(participation, history, _probes(history), recommend(participation, history))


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
    participation = measure(
        stretches_of_trace(trace),
        trace.clients,
        np.full(clients, 1 / clients),
        UpdateRule(),
        trace.rounds,
        cycle,
    )
    return Diagnosis(participation, None, None, recommend(participation, None))


def _probes(history: RunLog) -> "ProbeFindings | None":
    if not history.probes:
        return None
    from fedtide.analysis.diagnosis.probes import explain_probes

    return explain_probes(history.probes, history.run.experiment)


def _course(history: RunLog) -> dict[str, Any]:
    return {
        "finished": history.finished,
        "metrics": history.metrics,
        "seconds": history.seconds,
        "asked": history.asked,
        "missed": dict(history.missed),
    }


def _clients(seen: Participation) -> dict[str, dict[str, float | None]]:
    turns = seen.turns
    columns = {
        "target": seen.target,
        "realised": seen.realised,
        "replied": seen.replied,
        "online": turns.online / turns.rounds,
        "counted": turns.counted,
        "missed": turns.missed,
        "staleness": turns.staleness,
        "age": turns.age,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {
        id: {name: None if math.isnan(value) else value for name, value in zip(columns, row, strict=True)}
        for id, row in zip(seen.ids, rows, strict=True)
    }
