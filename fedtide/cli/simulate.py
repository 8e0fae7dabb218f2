"""`fedtide simulate`."""

from typing import Annotated, Literal

import typer

from fedtide.cli.arguments import (
    LINGER_SECONDS,
    Device,
    ExperimentName,
    Linger,
    LogFormat,
    MetricsAddress,
    Out,
    Resume,
    Settings,
    TensorBoard,
)
from fedtide.runtime.allocator import preload


def simulate(
    experiment: ExperimentName,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    device: Device = "auto",
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Processes to train in. [default: one a core or GPU, where that pays]"),
    ] = None,
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
    tensorboard: TensorBoard = False,
    log_format: LogFormat = "text",
) -> None:
    """Train simulated clients, to choose a method and its settings."""
    preload("fedtide.runtime.console")
    from fedtide.experiment.loading import load_experiment, parse_settings
    from fedtide.experiment.prepared import Prepared
    from fedtide.runtime.console import watched
    from fedtide.runtime.executors import choice, ranks

    if ranks.place().rank:
        choice.follow(Prepared.of(load_experiment(experiment, parse_settings(settings or ()))), device)
        return
    start: Literal["new", "resume"] = "resume" if resume else "new"
    with watched(experiment, settings, out, start, device, metrics, linger, tensorboard) as (runner, show):
        show(runner.simulate(workers))
