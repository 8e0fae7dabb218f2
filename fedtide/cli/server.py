"""`fedtide server`."""

from contextlib import ExitStack
from typing import Annotated, Literal

import typer

from fedtide.cli.arguments import (
    LINGER_SECONDS,
    Certs,
    Device,
    ExperimentName,
    Insecure,
    Linger,
    LogFormat,
    MetricsAddress,
    Out,
    Resume,
    ResumeOrStart,
    Settings,
    TensorBoard,
    check_tls_options,
)
from fedtide.runtime.allocator import preload, share_one_heap
from fedtide_proto.wire.address import DEFAULT_ADDRESS, Address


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
    tensorboard: TensorBoard = False,
    log_format: LogFormat = "text",
) -> None:
    """Run the server, for clients that are started elsewhere."""
    address = Address.parse(listen)
    check_tls_options(certs, insecure)

    share_one_heap()
    preload("fedtide.runtime.console")
    from fedtide.runtime.console import watched

    start: Literal["new", "resume", "either"] = "either" if resume_or_start else "resume" if resume else "new"
    with (
        ExitStack() as listening,
        watched(experiment, settings, out, start, device, metrics, linger, tensorboard) as (runner, show),
    ):
        show(runner.serve(address, listening, certs, insecure))
