"""Predictions for new rows, from a run directory or a site's folder alone."""

import csv
import json
import logging
import re
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedtide.model_files import best_file, given_at_site, given_in_run
from fedtide.tables.escaping import escape_cell
from fedtide.tables.files import frame_table, read_table
from fedtide.tables.table import Table
from fedtide.tasks.table.encoding import inputs
from fedtide.tasks.table.model import network
from fedtide.tasks.table.outliers import far_columns
from fedtide.tasks.table.records import Agreement, parse
from fedtide_proto.errors import InputError, listing
from fedtide_server.storage.file_names import AGREEMENT, AVERAGED, MODEL

logger = logging.getLogger(__name__)

_BATCH = 65_536
_NEGATIVE = re.compile(r"-[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


def predict(
    run: Path | str,
    rows: Path | str | pd.DataFrame,
    *,
    averaged: bool | None = None,
    client: str | None = None,
) -> pd.DataFrame:
    """A `table` run's predictions for a CSV file, a Parquet file or a DataFrame, whose index is kept.

    The columns are `prediction` and, for a classifier, `probability_<label>` for each label.
    It uses the best model if the run kept one, and otherwise the running average. `averaged=True` always
    uses the running average, and `averaged=False` the last model. With `client`, or if `run` is a site's
    folder, it uses the model that this site was given.
    """
    _, predictions = table_and_predictions(Path(run), rows, averaged, client)
    return predictions.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else predictions


def table_and_predictions(
    run: Path, rows: Path | str | pd.DataFrame, averaged: bool | None, client: str | None
) -> tuple[Table, pd.DataFrame]:
    agreement, model = _load(run, averaged, client)
    names = [feature.name for feature in agreement.features]
    if isinstance(rows, pd.DataFrame):
        table = frame_table(rows, agreement.spelling)
    else:
        table = read_table(Path(rows), agreement.spelling, names)
        table.require_header(names)
    parts = np.split(np.arange(len(table.rows)), range(_BATCH, len(table.rows), _BATCH))
    with torch.no_grad():
        outputs = torch.cat([model(inputs(agreement, table, part)) for part in parts]).double()
    for feature in agreement.features:
        column = table[feature.name]
        if not feature.categories:
            continue
        new = (column.indices(feature.categories) < 0) & ~column.missing
        if new.any():
            values = listing([column.texts[code] for code in np.unique(column.codes[new])])
            logger.warning("Column %r has values that the model has not seen: %s.", feature.name, values)
    for finding in far_columns(agreement, table, np.arange(len(table.rows)), with_target=False).values():
        logger.warning("%s Check its unit.", finding)
    if scale := agreement.target_scale:
        return table, pd.DataFrame({"prediction": outputs[:, 0].numpy() * scale.deviation + scale.mean})
    columns = [f"probability_{label}" for label in agreement.classes]
    predictions = pd.DataFrame(outputs.softmax(1).numpy(), columns=columns)
    predictions.insert(0, "prediction", np.array(_typed(agreement.classes))[outputs.argmax(1).numpy()])
    return table, predictions


def write_predictions(file: TextIO, table: Table, predictions: pd.DataFrame) -> None:
    """The rows as they were given, each followed by its prediction, in their separator and decimal mark."""
    marks = table.decimal_marks
    mark = next(iter(marks)) if len(marks) == 1 else "," if table.separator == ";" else "."

    def cell(value: object) -> str:
        text = f"{value:.8g}".replace(".", mark) if isinstance(value, float) else str(value)
        return text if _NEGATIVE.fullmatch(text) else escape_cell(text)

    columns = [table.cells(position).to_pylist() for position in range(len(table.names))]
    columns += [predictions[name].tolist() for name in predictions]
    writer = csv.writer(file, delimiter=table.separator or ",", lineterminator="\n")
    writer.writerow(map(cell, [*table.names, *predictions]))
    writer.writerows(map(cell, row) for row in zip(*columns, strict=True))


def _load(run: Path, averaged: bool | None, client: str | None) -> tuple[Agreement, torch.nn.Module]:
    site, personal = given_at_site(run, client), dict[str, torch.Tensor]()
    if averaged is not None and (site or client):
        raise InputError("A site is given one model, so it cannot choose the average or the last one.")
    path = (site or run) / AGREEMENT
    try:
        agreement = parse(Agreement, json.loads(path.read_bytes()), str(path))
        if site:
            path = site / MODEL
        elif client:
            path, personal = given_in_run(run, client)
        else:
            path = run / {None: best_file(run), True: AVERAGED, False: MODEL}[averaged]
            if agreement.site_intercept:
                logger.warning("These predictions have no site's intercept. For a site's, give its id.")
        with torch.device("meta"):  # Leaves the caller's random generator alone.
            model = network(agreement)
        model.load_state_dict(load_file(path) | personal, assign=True)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no {path}. Give the directory of a finished run of the table task, or the "
            "folder of a site that has been given its model."
        ) from None
    except (OSError, ValueError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or from another run: {error}") from None
    return agreement, model.eval()


def _typed(labels: list[str]) -> list[Any]:
    """The labels as pandas would read them, so that predictions compare equal to the user's own column."""
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in labels):
        return list(map(int, labels))
    if {label.lower() for label in labels} == {"true", "false"}:
        return [label.lower() == "true" for label in labels]
    return labels
