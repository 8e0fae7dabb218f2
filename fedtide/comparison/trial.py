"""One run of a comparison, and its figures."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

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
    """Means over the last tenth of the rounds, because under a cycle any one round is a matter of luck."""

    def row(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "metrics"} | self.metrics


def run_trial(entry: Entry, directory: Path, device: str, workers: int) -> Trial:
    run = RunDirectory(directory / entry.folder, "either")
    trial = Trial(entry.label, entry.seed, FINISHED)
    _claim(run.path, entry.inputs)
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
    if not (run.path / LEDGER).exists():
        return trial

    evaluations = {}
    with (run.path / LEDGER).open(encoding="utf-8") as ledger:
        for record in map(json.loads, ledger):
            trial.rounds, trial.seconds = record["round"], record["time"]
            trial.steps += record["steps"] * len(record["asked"])
            trial.bytes += sum(record["bytes"].values())
            if "metrics" in record:
                evaluations[record["round"]] = record["metrics"]
    if trial.status == FINISHED:
        late = [metrics for round, metrics in evaluations.items() if round > 0.9 * trial.rounds]
        names = dict.fromkeys(name for metrics in late for name in metrics)
        trial.metrics = {name: fmean(metrics[name] for metrics in late if name in metrics) for name in names}
    return trial


def _claim(folder: Path, inputs: str) -> None:
    mark = folder / "inputs.sha256"
    if (folder / MODEL).exists() and mark.exists() and mark.read_text() != inputs:
        raise InputError(
            f"The task's code or files have changed since {folder} was run, so its figures are stale. "
            "Give --out another folder, or delete that comparison."
        )
    with writing(mark):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing(mark) as scratch:
        scratch.write_text(inputs)
