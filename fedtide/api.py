"""Running an experiment from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtide.experiment.loading import Source, load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.task import FROM_PYTHON
from fedtide.result import Result
from fedtide.runtime.run import Job, choose_directory
from fedtide_client.task import SurveyedTask, Task
from fedtide_strategies.round import Selection, Weighting


def simulate(
    experiment: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    task: Task | SurveyedTask | None = None,
    selection: Selection | None = None,
    weighting: Weighting | None = None,
    device: str = "auto",
    workers: int | None = None,
) -> Result:
    """Train in this process.

    `experiment` is a file, a preset's name or a dict of tables, and `overrides` maps `table.key` to a value.
    A `task`, `selection` or `weighting` given here replaces the one that the experiment names.
    """
    overrides = {**(overrides or {}), **({"task.name": FROM_PYTHON} if task else {})}
    prepared = Prepared.of(load_experiment(experiment, overrides), task, selection, weighting)
    return Job(prepared, choose_directory(experiment, out, "resume" if resume else "new"), device).simulate(
        workers
    )


def run(
    experiment: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    processes: int | None = None,
    selection: Selection | None = None,
    weighting: Weighting | None = None,
    device: str = "auto",
) -> Result:
    """Train with a server in this process and client processes beside it, which load the task by its name."""
    prepared = Prepared.of(load_experiment(experiment, overrides), None, selection, weighting)
    return Job(prepared, choose_directory(experiment, out, "resume" if resume else "new"), device).run(
        processes
    )
