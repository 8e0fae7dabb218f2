"""A comparison's results over seeds, as rows, as CSV and as text."""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedtide.analysis.diagnosis.terminal import format_table
from fedtide.comparison.trial import FINISHED, Trial
from fedtide.tables.escaping import escape_cell
from fedtide_server.storage.atomic import replacing

Row = dict[str, Any]


def summarise(trials: Sequence[Trial]) -> list[Row]:
    """Means and sample standard deviations over the seeds that finished."""
    rows = []
    for label, group in groupby(trials, lambda trial: trial.label):
        own = list(group)
        finished = [trial for trial in own if trial.status == FINISHED]
        failures = Counter(trial.status for trial in own if trial.status != FINISHED)
        status = ", ".join(f"{how} ({count} of {len(own)})" for how, count in failures.items()) or FINISHED
        row: Row = {"strategy": label, "seeds": len(own), "status": status}
        for cost in "rounds", "steps", "bytes":
            row[cost] = round(fmean(getattr(trial, cost) for trial in finished or own))
        row["seconds"] = round(fmean(trial.seconds for trial in finished or own), 3)
        for name in dict.fromkeys(name for trial in finished for name in trial.metrics):
            values = [trial.metrics[name] for trial in finished if name in trial.metrics]
            row[name], row[f"{name}_std"] = fmean(values), stdev(values) if len(values) > 1 else None
        rows.append(row)
    return rows


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[Sequence[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for cells in lines:
            csv.writer(file).writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def as_text(rows: Sequence[Row]) -> str:
    name = "accuracy" if any("accuracy" in row for row in rows) else "loss"
    scale, form, unit = (100, ".1f", " %") if name == "accuracy" else (1, ".4g", "")

    def cell(row: Row, key: str) -> str:
        if key not in row:
            return "-"
        spread = "" if row[f"{key}_std"] is None else f" ± {row[f'{key}_std'] * scale:{form}}"
        return f"{row[key] * scale:{form}}{spread}"

    lines = [["Strategy", f"Last {name}{unit}", f"Averaged{unit}", "Rounds", "Local steps", "MB"]]
    for row in rows:
        costs = f"{row['rounds']:,}", f"{row['steps']:,}", f"{row['bytes'] / 1e6:,.1f}"
        lines.append([row["strategy"], cell(row, name), cell(row, f"averaged_{name}"), *costs])
    notes = ["", *("" if row["status"] == FINISHED else f"  {row['status']}" for row in rows)]
    return "\n".join(line + note for line, note in zip(format_table(lines, indent=""), notes, strict=True))
