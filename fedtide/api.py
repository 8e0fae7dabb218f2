"""Running an experiment from Python."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedtide.experiment.loading import Source, load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.schema import FROM_PYTHON, Experiment
from fedtide.runtime.result import Result
from fedtide.runtime.run import Runner, choose_directory
from fedtide_client.task import SurveyedTask, Task
from fedtide_server.ledger.record import RoundRecord
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.stages.selection import Selection
from fedtide_strategies.stages.weighting import Weighting


def simulate(
    experiment: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    task: Task | SurveyedTask | None = None,
    recipe: Recipe | None = None,
    selection: Selection | None = None,
    weighting: Weighting | None = None,
    device: str = "auto",
    on_round: Callable[[RoundRecord], object] | None = None,
    workers: int | None = None,
) -> Result:
    """Train on this machine in `workers` processes, by default one for each core or GPU where that pays.

    `experiment` is a file, a preset's name or a dict of tables, and `overrides` maps `table.key` to a value.
    A `task`, `recipe`, `selection` or `weighting` given here replaces the one that the experiment names.
    Files go into `out`, by default a new folder under runs/. `resume` goes on with the run that is there.
    `on_round` is called with each round's line of the ledger, whose keys are also its attributes.

    >>> first = fedtide.simulate("demo", overrides={"rounds": 10}, out="first")
    >>> longer = fedtide.simulate("first", overrides={"rounds": 80}, resume=True)
    >>> longer.metrics["averaged_loss"] < first.metrics["averaged_loss"]
    True
    """
    prepared = Prepared.of(_load(experiment, overrides, task, recipe), task, recipe, selection, weighting)
    directory = choose_directory(experiment, out, "resume" if resume else "new")
    return Runner(prepared, directory, device, observers=[on_round] if on_round else []).simulate(workers)


def run(
    experiment: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    processes: int | None = None,
    recipe: Recipe | None = None,
    selection: Selection | None = None,
    weighting: Weighting | None = None,
    device: str = "auto",
    on_round: Callable[[RoundRecord], object] | None = None,
) -> Result:
    """Train with a server in this process and client `processes` beside it, which load the task by its name.

    The other arguments are those of `simulate`.

    >>> fedtide.run("demo", overrides={"rounds": 3}, processes=1).rounds
    3
    """
    prepared = Prepared.of(_load(experiment, overrides, None, recipe), None, recipe, selection, weighting)
    directory = choose_directory(experiment, out, "resume" if resume else "new")
    return Runner(prepared, directory, device, observers=[on_round] if on_round else []).run(processes)


def _load(source: Source, overrides: Mapping[str, Any] | None, task: object, recipe: object) -> Experiment:
    given = {key: FROM_PYTHON for key, own in (("task.name", task), ("strategy.name", recipe)) if own}
    return load_experiment(source, {**(overrides or {}), **given})
