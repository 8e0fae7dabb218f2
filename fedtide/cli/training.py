"""The commands that train: `simulate`, `run`, `server` and `client`."""

from contextlib import ExitStack
from math import inf
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedtide.cli.arguments import (
    DEFAULT_ADDRESS,
    LINGER_SECONDS,
    Certs,
    Device,
    ExperimentName,
    Insecure,
    Linger,
    MetricsAddress,
    Out,
    Resume,
    ResumeOrStart,
    Settings,
)
from fedtide_proto.address import Address
from fedtide_proto.errors import InputError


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
        int | None, typer.Option(help="Client processes. [default: one a core, at most 8]")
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
    certs: Certs = None,
    insecure: Insecure = False,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
) -> None:
    """Run the server, for clients that are started elsewhere."""
    address = Address.parse(listen)
    _check_one_choice(certs, insecure)

    from fedtide.cli.watching import watched

    start: Literal["new", "resume", "either"] = "either" if resume_or_start else "resume" if resume else "new"
    with (
        ExitStack() as listening,
        watched(experiment, settings, out, start, device, metrics, linger) as (job, show),
    ):
        show(job.serve(address, listening, certs, insecure))


def client(
    experiment: ExperimentName,
    ids: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="IDS",
            help="This process's clients: 3, 0-49 or oslo,lyon. [default: those of --certs]",
        ),
    ] = None,
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the server listens.")
    ] = DEFAULT_ADDRESS,
    settings: Settings = None,
    online: Annotated[
        str | None, typer.Option(metavar="HOURS", help="Work only then: 22:00-06:00, or seconds 0-20/100.")
    ] = None,
    certs: Certs = None,
    insecure: Insecure = False,
    give_up_after: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Fail after so long without a server. [default: never]"),
    ] = None,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
) -> None:
    """Train as one or more clients until the server finishes the run."""
    address = Address.parse(server)
    _check_one_choice(certs, insecure)
    if ids is None:
        ids = _certified_ids(certs)

    from fedtide import exposition
    from fedtide.experiment.ids import parse_ids
    from fedtide.experiment.loading import load_experiment, parse_settings
    from fedtide.joining import connect
    from fedtide_client.hours import Hours
    from fedtide_client.metrics import ClientMetrics

    loaded = load_experiment(experiment, parse_settings(settings or ()))
    counted = ClientMetrics()
    connection = connect(
        loaded,
        address,
        parse_ids(ids, loaded.clients.ids, "--id or --certs" if certs else "--id"),
        device=device,
        hours=Hours.parse(online) if online else None,
        certs=certs,
        insecure=insecure,
        give_up_after=inf if give_up_after is None else give_up_after,
        metrics=counted if metrics else None,
    )
    if not metrics:
        connection.run()
        return
    with exposition.exposed(counted.registry, Address.parse(metrics)):
        connection.run()
        exposition.linger(linger)


def _check_one_choice(certs: Path | None, insecure: bool) -> None:
    if certs and insecure:
        raise InputError("--certs and --insecure contradict each other. Give one of them.")


def _certified_ids(certs: Path | None) -> str:
    from fedtide_proto.certificates import Identity, clients_of

    if not certs:
        raise InputError("Say which clients this process is: --id 3, --id 0-49 or --id oslo,lyon.")
    return ",".join(clients_of(Identity.load(certs, "client").certificate))
