"""A run's observed availability, as a trace that another run can replay."""

from pathlib import Path

from fedtide.analysis.run_log import RunLog
from fedtide.trace import write_trace
from fedtide_proto.errors import InputError


def export_trace(history: RunLog, path: Path, round_seconds: float | None) -> list[str]:
    """Write a new file, and return the settings that replay it round for round."""
    run = history.run
    if path.exists():
        raise InputError(f"{path} already exists. Give --export-trace a new file.")
    if round_seconds is None:
        round_seconds = (
            run.experiment.availability.round_seconds or run.experiment.server.round_seconds or 1.0
        )
    changes = ((record["round"], record["online"], record["offline"]) for record in run.records())
    try:
        write_trace(path, run.ids, changes, history.rounds, round_seconds)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Change --export-trace.") from None
    return replay_settings(path, round_seconds)


def replay_settings(path: Path, round_seconds: float) -> list[str]:
    return [
        "availability.kind=trace",
        f"availability.file={path}",
        f"availability.round_seconds={round_seconds:.15g}",
    ]
