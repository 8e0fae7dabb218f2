"""The commands that train: `simulate`, `run`, `server` and `client`."""

from typing import Annotated, Literal

import typer

from fedtide.cli.arguments import (
    DEFAULT_ADDRESS,
    LINGER_SECONDS,
    Device,
    ExperimentName,
    Linger,
    MetricsAddress,
    Out,
    Resume,
    ResumeOrStart,
    Settings,
)
from fedtide_proto.address import Address


def simulate(
    experiment: ExperimentName,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    device: Device = "auto",
    workers: Annotated[int | None, typer.Option(min=1, help="Cores to train on. [default: all]")] = None,
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
) -> None:
    """Train in one process, to choose a method and its settings."""
    from fedtide.cli.watching import watched

    with watched(experiment, settings, out, "resume" if resume else "new", device, metrics, linger) as (
        job,
        show,
    ):
        show(job.simulate(workers))


def run(
    experiment: ExperimentName,
    processes: Annotated[
        int | None, typer.Option(help="Client processes. [default: one a core, 2 to 8]")
    ] = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
) -> None:
    """Train with a server and client processes on this machine."""
    from fedtide.cli.watching import watched

    with watched(experiment, settings, out, "resume" if resume else "new", device, metrics, linger) as (
        job,
        show,
    ):
        show(job.run(processes))


def server(
    experiment: ExperimentName,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where clients connect.")
    ] = DEFAULT_ADDRESS,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
    resume_or_start: ResumeOrStart = False,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
) -> None:
    """Run the server, for clients that are started elsewhere."""
    address = Address.parse(listen)

    from fedtide.cli.watching import watched

    start: Literal["new", "resume", "either"] = "either" if resume_or_start else "resume" if resume else "new"
    with watched(experiment, settings, out, start, device, metrics, linger) as (job, show):
        show(job.serve(address))


def client(
    experiment: ExperimentName,
    ids: Annotated[
        str, typer.Option("--id", metavar="IDS", help="This process's clients: 3, 0-49 or oslo,lyon.")
    ],
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the server listens.")
    ] = DEFAULT_ADDRESS,
    settings: Settings = None,
    online: Annotated[
        str | None, typer.Option(metavar="HOURS", help="Work only then: 22:00-06:00, or seconds 0-20/100.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Train as one or more clients until the server finishes the run."""
    address = Address.parse(server)

    from fedtide.experiment.ids import parse_ids
    from fedtide.experiment.loading import load_experiment, parse_settings
    from fedtide.joining import connect
    from fedtide_client.hours import Hours

    loaded = load_experiment(experiment, parse_settings(settings or ()))
    hours = Hours.parse(online) if online else None
    connect(loaded, address, parse_ids(ids, loaded.clients.ids, "--id"), device=device, hours=hours).run()
