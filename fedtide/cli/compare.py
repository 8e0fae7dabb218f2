"""`fedtide compare`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from fedtide.cli.arguments import Device, ExperimentName, Settings
from fedtide_proto.errors import InputError


def compare(
    experiment: ExperimentName,
    strategies: Annotated[
        str, typer.Option(metavar="A,B,C", help="Strategies, or the file's variants. [default: its variants]")
    ] = "",
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds. [default: 1]")] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="TABLE.KEY=A,B,C", help="Try each value. Repeatable.")
    ] = None,
    budget: Annotated[
        str, typer.Option(help="What is equal for all runs: rounds, steps or seconds.")
    ] = "rounds",
    amount: Annotated[
        float | None, typer.Option(help="The size of that budget. [default: as in the file, or 60 seconds]")
    ] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="A column of compare.csv. [default: the running average]"),
    ] = None,
    settings: Settings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the runs go. [default: runs/compare-NAME]")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time. [default: one a core]")] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="A joblib backend.")] = None,
    device: Device = "auto",
) -> None:
    """Simulate strategies side by side. Run it again to resume an interrupted comparison."""
    from joblib import parallel_config

    from fedtide import comparison
    from fedtide.comparison.table import as_text
    from fedtide.experiment.loading import parse_settings

    try:
        chosen = parallel_config(backend) if backend else nullcontext()
    except (ImportError, ValueError) as error:
        raise InputError(f"--backend: {error}") from None
    with chosen:
        result = comparison.compare(
            experiment,
            [name.strip() for name in strategies.split(",") if name.strip()],
            seeds=seeds,
            grid=_parse_grid(grid or []),
            overrides=parse_settings(settings or ()),
            budget=budget,
            amount=amount,
            rank_by=rank_by,
            out=out,
            jobs=jobs or -1,
            device=device,
        )
    typer.echo(as_text(result.rows))
    typer.echo("\nMeans over the last tenth of the rounds, ± the standard deviation over seeds.")
    if any("delivered_loss" in row for row in result.rows):
        typer.echo("Delivered and Alone are means over the sites' own results at the end.")
    if len(result.rows) > 1 and (ranked := [row for row in result.rows if row["rank"]]):
        basis = ranked[0]["ranked_by"] + " after the same simulated time" * ("ranked_value" in ranked[0])
        typer.echo(f"The rank is by {basis}. A row has one only if all its runs finished.")
    typer.echo(f"Table: {result.directory / 'compare.csv'}")
    if result.report:
        typer.echo(f"Report: {result.report}")


def _parse_grid(axes: list[str]) -> dict[str, list[Any]]:
    from fedtide.experiment.loading import parse_value

    grid = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        listed = parse_value(text if text.startswith("[") and "],[" not in text else f"[{text}]")
        words = [parse_value(word) for word in text.split(",") if word.strip()]
        grid[key.strip()] = listed if isinstance(listed, list) else words
    return grid
