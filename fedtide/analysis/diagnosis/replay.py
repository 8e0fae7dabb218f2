"""Exports a run's availability as a trace that another run can replay."""

from pathlib import Path

from fedtide.analysis.run_log import RunLog
from fedtide.trace import write_trace
from fedtide_proto.errors import InputError


def export_trace(log: RunLog, path: Path, round_seconds: float | None) -> float:
    """Write a new file, and return the length of its rounds."""
    if path.exists():
        raise InputError(f"{path} already exists. Give --export-trace a new file.")
    if round_seconds is None:
        experiment = log.run.experiment
        round_seconds = experiment.availability.round_seconds or experiment.server.round_seconds or 1.0
    changes = ((record.round, record.online, record.offline) for record in log.run.ledger.records())
    try:
        write_trace(path, log.run.ids, changes, log.rounds, round_seconds)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Change --export-trace.") from None
    return round_seconds
