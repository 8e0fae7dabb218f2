"""One run of a comparison, and its results."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedtide.analysis.run_log import RunLog, StoredRun
from fedtide.comparison.entries import Entry
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.progress import Silence
from fedtide.runtime.run import Runner
from fedtide_proto.errors import DivergenceError, FedtideError, InputError
from fedtide_server.storage.atomic import replacing, writing
from fedtide_server.storage.file_names import LEDGER, MODEL
from fedtide_server.storage.run_directory import RunDirectory

FINISHED = "finished"
DIVERGED = "diverged"
FAILED = "failed"


@dataclass
class Trial:
    label: str
    seed: int
    status: str
    reason: str = ""
    rounds: int = 0
    steps: int = 0
    bytes: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    """Means over the last tenth of the rounds, if the run finished."""

    def row(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "metrics"} | self.metrics


def run_trial(entry: Entry, directory: Path, device: str, workers: int) -> Trial:
    run = RunDirectory(directory / entry.folder, "either")
    trial = Trial(entry.label, entry.seed, FINISHED)
    _record_inputs(run.path, entry.inputs)
    try:
        Runner(Prepared.of(load_experiment(entry.experiment)), run, device, progress=Silence()).simulate(
            workers
        )
    except DivergenceError:
        trial.status = DIVERGED
    except InputError:
        raise
    except FedtideError as error:
        trial.status, trial.reason = FAILED, str(error)
    if (run.path / LEDGER).exists():
        log = RunLog(StoredRun(run.path, load_experiment(entry.experiment), {}))
        trial.rounds, trial.steps, trial.bytes, trial.seconds = log.rounds, log.steps, log.bytes, log.elapsed
        trial.metrics = log.late_metrics if trial.status == FINISHED else {}
    return trial


def _record_inputs(folder: Path, inputs: str) -> None:
    """Store the fingerprint of the run's inputs, and refuse a finished run that had other inputs."""
    mark = folder / "inputs.sha256"
    if (folder / MODEL).exists() and mark.exists() and mark.read_text() != inputs:
        raise InputError(
            f"The task's code or files have changed since {folder} was run, so its results are stale. "
            "Give --out another folder, or delete that comparison."
        )
    with writing(mark):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing(mark) as scratch:
        scratch.write_text(inputs)
