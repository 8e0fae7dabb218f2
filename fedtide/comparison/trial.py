"""One run of a comparison, and its results."""

from dataclasses import dataclass, field
from multiprocessing import current_process
from pathlib import Path
from typing import Any

from fedtide.analysis.formatting import by_reason
from fedtide.analysis.redaction import without_secrets
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun, by_key
from fedtide.comparison.entries import Entry
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.processes import device_of
from fedtide.runtime.progress import Silence
from fedtide.runtime.run import Runner
from fedtide_proto.errors import DivergenceError, FedtideError, InputError
from fedtide_server.storage.atomic import replacing, writing
from fedtide_server.storage.file_names import LEDGER, MODEL
from fedtide_server.storage.run_directory import RunDirectory
from fedtide_strategies.round import Floats

FINISHED = "finished"
INCOMPLETE = "incomplete"
DIVERGED = "diverged"
FAILED = "failed"
MOST_POINTS = 500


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
    clock: str = "wall"
    """Or "simulated"."""
    metrics: dict[str, float] = field(default_factory=dict)
    """If the run reached its end: its scores, and ε."""
    shortfall: float | None = None
    privacy: dict[str, Any] = field(default_factory=dict)
    """The terms of that ε: `privacy_unit`, `delta` and `disclosed`."""
    curves: dict[str, Floats] = field(default_factory=dict, repr=False)
    """For each metric, rows of time and value."""

    @property
    def ended(self) -> bool:
        return self.status in (FINISHED, INCOMPLETE)

    def row(self) -> dict[str, Any]:
        plain = {
            key: value for key, value in vars(self).items() if key not in ("metrics", "privacy", "curves")
        }
        return plain | self.metrics | self.privacy


def run_trial(entry: Entry, directory: Path, device: str, cores: int) -> Trial:
    # Joblib numbers its processes, and each keeps to one GPU.
    if (number := current_process().name.rpartition("-")[2]).isdecimal():
        device = device_of(device, int(number))
    run, settings = RunDirectory(directory / entry.folder, "either"), by_key(entry.experiment)
    trial = Trial(entry.label, entry.seed, FINISHED)
    _record_inputs(run.path, entry.inputs)
    try:
        prepared = Prepared.of(load_experiment(entry.experiment))
        result = Runner(prepared, run, device, progress=Silence()).simulate(cores=cores)
        if result.verdict == INCOMPLETE:
            trial.status, trial.reason = INCOMPLETE, f"It left out {by_reason(result.left_out)}."
    except DivergenceError:
        trial.status = DIVERGED
    except InputError:
        raise
    except FedtideError as error:
        trial.status, trial.reason = FAILED, without_secrets(str(error), settings)
    if (run.path / LEDGER).exists():
        _add_results(trial, RunLog(StoredRun.open(run.path)))
    return trial


def _add_results(trial: Trial, log: RunLog) -> None:
    trial.rounds, trial.steps, trial.bytes, trial.seconds = log.rounds, log.steps, log.bytes, log.elapsed
    trial.clock = "simulated" if log.run.simulated_clock else "wall"
    if not trial.ended:
        return
    trial.metrics = log.scores
    trial.shortfall = log.run.shortfall
    if spent := log.run.privacy:
        trial.metrics["epsilon"], disclosed = spent["epsilon"], " and ".join(spent.get("disclose", ()))
        trial.privacy = {"privacy_unit": spent["unit"], "delta": spent["delta"], "disclosed": disclosed}
    for name in log.metrics:
        points = log.curves[name][:, 2:]
        trial.curves[name] = points[:: -(1 + len(points) // MOST_POINTS)][::-1].copy()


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
    with replacing(mark, private=True) as scratch:
        scratch.write_text(inputs)
