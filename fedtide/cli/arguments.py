"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from fedtide.runtime import logs
from fedtide_proto.errors import InputError

LINGER_SECONDS = 20.0

ExperimentName = Annotated[
    str, typer.Argument(metavar="EXP", help="A TOML file, a run's folder or a preset.")
]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's directory.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Change a key. Repeatable.")
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Where the results go. [default: under runs/]")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")]
ResumeOrStart = Annotated[
    bool, typer.Option("--resume-or-start", help="The same, but start one if there is none: for services.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps, or auto for a GPU if there is one.")]
MetricsAddress = Annotated[
    str | None,
    typer.Option(
        "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback by default."
    ),
]
Linger = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="Keep --metrics up this long after the end, or inf.")
]
TensorBoard = Annotated[
    bool, typer.Option("--tensorboard", help="Also write TensorBoard events into the run.")
]
Certs = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Use mutual TLS, with this folder from `fedtide certs`.")
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Allow plain text with other users and other machines.")
]


def _log_as(style: logs.Format) -> logs.Format:
    logs.use_format(style)
    logs.outlive_terminal()
    return style


LogFormat = Annotated[logs.Format, typer.Option(callback=_log_as, help="json gives one object a line.")]
"""Marks a command that can run for weeks, and so must outlive its terminal."""


def check_tls_options(certs: Path | None, insecure: bool) -> None:
    if certs and insecure:
        raise InputError("--certs and --insecure contradict each other. Give one of them.")
