"""The `fedtide` command. Its modules import what is heavy only inside the command that needs it."""

from typing import Annotated

import typer
import typer.core

from fedtide.cli import (
    bound,
    certs,
    client,
    compare,
    diagnose,
    evaluate,
    init,
    predict,
    report,
    roster,
    run,
    server,
    simulate,
    site,
    status,
)
from fedtide.cli.boundary import guarded

# Plain help is quicker, and without this Typer would still escape its brackets for rich.
typer.core.HAS_RICH = False
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    *(init.init, simulate.simulate, run.run, server.server, client.client),
    *(status.status, status.pause, status.stop),
    *(evaluate.evaluate, compare.compare, diagnose.diagnose, report.report, bound.bound, predict.predict),
):
    app.command()(command)
app.command("continue")(status.continue_)
app.add_typer(roster.app, name="roster")
app.add_typer(certs.app, name="certs")
app.add_typer(site.app, name="site")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"fedtide {version('fedtide')}")
        raise typer.Exit


@app.callback()
def _fedtide(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning that trains the right model when clients come and go.

    Try: fedtide run demo
    """


def main() -> None:
    guarded(lambda: app(prog_name="fedtide"))
