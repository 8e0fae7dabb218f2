"""`fedtide run`."""

from contextlib import closing
from typing import Annotated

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
from fedtide.runtime.allocator import preload, share_one_heap


def run(
    experiment: ExperimentName,
    processes: Annotated[
        int | None, typer.Option(help="Client processes. [default: one a core, at most 8]")
    ] = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
    tensorboard: TensorBoard = False,
    log_format: LogFormat = "text",
) -> None:
    """Train with a server and client processes on this machine."""
    from fedtide.runtime.processes import Launcher

    with closing(Launcher()) as launcher:  # It imports torch while this process does.
        share_one_heap()
        preload("fedtide.runtime.console")
        from fedtide.runtime.console import watched

        with watched(
            experiment, settings, out, "resume" if resume else "new", device, metrics, linger, tensorboard
        ) as (runner, show):
            show(runner.run(processes, launcher))
