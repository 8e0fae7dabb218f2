"""`fedtide predict`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer


def predict(
    run: Annotated[
        Path, typer.Argument(help="The directory of a run of the table task, or a site's folder.")
    ],
    rows: Annotated[Path, typer.Argument(help="A CSV or Parquet file with the run's feature columns.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new CSV file to write, in place of printing.")
    ] = None,
    averaged: Annotated[
        bool | None,
        typer.Option("--averaged/--last", help="Use the running average or the last model, not the best."),
    ] = None,
    client: Annotated[
        str | None, typer.Option("--id", help="Use the model that this site was given.")
    ] = None,
) -> None:
    """Add a table run's predictions to new rows, as CSV."""
    from fedtide.tasks.table.prediction import table_and_predictions, write_predictions
    from fedtide_proto.errors import InputError

    table, predictions = table_and_predictions(run, rows, averaged, client)
    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8")  # It is data, in which no cell may be escaped.
        write_predictions(sys.stdout, table, predictions)
        return
    try:
        with out.open("x", encoding="utf-8", newline="") as file:
            write_predictions(file, table, predictions)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    typer.echo(f"Wrote {len(predictions):,} predictions to {out}.")
