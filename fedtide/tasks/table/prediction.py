"""Predictions for new rows, from a run directory alone."""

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

from fedtide.tables import Sheet, escape_cell, frame_sheet, read_sheet
from fedtide.tables.numbers import decimal_mark
from fedtide.tasks.table.columns import Table
from fedtide.tasks.table.encoding import inputs, network
from fedtide.tasks.table.schema import Agreement, parse
from fedtide_proto.errors import InputError, listing
from fedtide_server.storage.file_names import AGREEMENT, AVERAGED, MODEL

logger = logging.getLogger(__name__)

_BATCH = 65_536
_NEGATIVE = re.compile(r"-[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


def predict(run: Path | str, rows: Path | str | pd.DataFrame, *, averaged: bool = True) -> pd.DataFrame:
    """A `table` run's predictions for a CSV file, a Parquet file or a DataFrame, whose index is kept.

    The columns are `prediction` and, for a classifier, `probability_<label>` for each label.
    `averaged=False` uses the last model in place of the running average.
    """
    _, predictions = sheet_and_predictions(Path(run), rows, averaged)
    return predictions.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else predictions


def sheet_and_predictions(
    run: Path, rows: Path | str | pd.DataFrame, averaged: bool
) -> tuple[Sheet, pd.DataFrame]:
    agreement, model = _load(run, averaged)
    names = [feature.name for feature in agreement.features]
    sheet = frame_sheet(rows) if isinstance(rows, pd.DataFrame) else read_sheet(Path(rows), names)
    table = Table(sheet, agreement.spelling)
    parts = np.split(np.arange(len(sheet.rows)), range(_BATCH, len(sheet.rows), _BATCH))
    with torch.no_grad():
        outputs = torch.cat([model(inputs(agreement, table, part)) for part in parts]).double()
    for feature in agreement.features:
        reading = table[feature.name]
        if feature.categories and (new := (reading.places(feature.categories) < 0) & ~reading.missing).any():
            values = listing([reading.column.texts[at] for at in np.flatnonzero(new)])
            logger.warning("Column %r: the model knows nothing of %s.", feature.name, values)
    if scale := agreement.target_scale:
        return sheet, pd.DataFrame({"prediction": outputs[:, 0].numpy() * scale.deviation + scale.mean})
    columns = [f"probability_{label}" for label in agreement.classes]
    predictions = pd.DataFrame(outputs.softmax(1).numpy(), columns=columns)
    predictions.insert(0, "prediction", np.array(_typed(agreement.classes))[outputs.argmax(1).numpy()])
    return sheet, predictions


def write_predictions(file: TextIO, sheet: Sheet, predictions: pd.DataFrame) -> None:
    """The rows as they were given, each followed by its prediction, in their separator and decimal mark."""
    mark = decimal_mark(sheet)

    def cell(value: object) -> str:
        text = f"{value:.8g}".replace(".", mark) if isinstance(value, float) else str(value)
        return text if _NEGATIVE.fullmatch(text) else escape_cell(text)

    columns = [sheet.cells(position).to_pylist() for position in range(len(sheet.names))]
    columns += [predictions[name].tolist() for name in predictions]
    writer = csv.writer(file, delimiter=sheet.separator or ",", lineterminator="\n")
    writer.writerow(map(cell, [*sheet.names, *predictions]))
    writer.writerows(map(cell, row) for row in zip(*columns, strict=True))


def _load(run: Path, averaged: bool) -> tuple[Agreement, torch.nn.Module]:
    path = run / AGREEMENT
    try:
        agreement = parse(Agreement, json.loads(path.read_bytes()), str(path))
        path = run / (AVERAGED if averaged else MODEL)
        with torch.device("meta"):  # Leaves the caller's random generator alone.
            model = network(agreement)
        model.load_state_dict(load_file(path), assign=True)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no {path}. Give the directory of a finished run of the table task."
        ) from None
    except (OSError, ValueError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or from another run: {error}") from None
    return agreement, model


def _typed(labels: list[str]) -> list[Any]:
    """The labels as pandas would read them, so that predictions compare equal to the user's own column."""
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in labels):
        return list(map(int, labels))
    if {label.lower() for label in labels} == {"true", "false"}:
        return [label.lower() == "true" for label in labels]
    return labels
