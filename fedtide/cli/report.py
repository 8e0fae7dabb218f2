"""`fedtide report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs' directories, or folders of runs.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the page goes. [default: report.html in the first]"),
    ] = None,
) -> None:
    """Write one HTML page about the runs, which works offline."""
    from fedtide.report import write_report

    typer.echo(f"Wrote {write_report(runs, out)}")
