"""A comparison's results over seeds, as rows, as CSV and as text."""

import csv
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from fedtide.analysis.formatting import format_epsilon, format_table, format_terms
from fedtide.analysis.ranking import COSTS, Ranking
from fedtide.comparison.trial import FINISHED, Trial
from fedtide.tables.escaping import escape_cell
from fedtide_server.storage.atomic import replacing
from fedtide_server.target import TOLERATED_SHARE

Row = dict[str, Any]

SAME_TIME = 0.02


def summarise(trials: Sequence[Trial], ranking: Ranking | None, *, equal_time: bool = False) -> list[Row]:
    """Means and sample standard deviations over the seeds that reached their end."""
    groups = [list(group) for _, group in groupby(trials, lambda trial: trial.label)]
    rows = [_row(group) for group in groups]
    metric, sign = ranking or ("", 0)
    ranked = [(row, own) for row, own in zip(rows, groups, strict=True) if _can_rank(row, own, metric)]
    if not ranked:
        return rows
    scores = [row[metric] for row, _ in ranked]
    # Runs that took unequal simulated times are not ranked by where they ended.
    timed = all(row["clock"] == "simulated" and metric in own[0].curves for row, own in ranked)
    if timed and not equal_time:
        seconds = [trial.seconds for _, own in ranked for trial in own]
        if min(seconds) < (1 - SAME_TIME) * max(seconds):
            for row, own in ranked:
                row["ranked_at_seconds"] = min(seconds)
                row["ranked_value"] = fmean(_value_at(trial, metric, min(seconds)) for trial in own)
            scores = [row["ranked_value"] for row, _ in ranked]
    keys = [-sign * score for score in scores]
    order = sorted(keys)
    for (row, _), key in zip(ranked, keys, strict=True):
        row |= {"rank": bisect_left(order, key) + 1, "ranked_by": metric}
    return rows


def _row(own: Sequence[Trial]) -> Row:
    ended = [trial for trial in own if trial.ended]
    failures = Counter(trial.status for trial in own if trial.status != FINISHED)
    status = ", ".join(f"{how} ({count} of {len(own)})" for how, count in failures.items()) or FINISHED
    row: Row = {"strategy": own[0].label, "seeds": len(own), "status": status}
    for cost in "rounds", "steps", "bytes":
        row[cost] = round(fmean(getattr(trial, cost) for trial in ended or own))
    row["seconds"] = round(fmean(trial.seconds for trial in ended or own), 3)
    row |= {"clock": (ended or own)[0].clock, "rank": None}
    for name in dict.fromkeys(name for trial in ended for name in trial.metrics):
        values = [trial.metrics[name] for trial in ended if name in trial.metrics]
        row[name], row[f"{name}_std"] = fmean(values), stdev(values) if len(values) > 1 else None
    if "epsilon" in row:  # A guarantee holds for every seed only at the largest.
        row["epsilon"] = max(trial.metrics["epsilon"] for trial in ended)
    shortfalls = [trial.shortfall for trial in ended if trial.shortfall is not None]
    return (
        row | (ended[0].privacy if ended else {}) | {"shortfall": fmean(shortfalls) if shortfalls else None}
    )


def _can_rank(row: Row, own: Sequence[Trial], metric: str) -> bool:
    return row["status"] == FINISHED and all(
        isinstance(trial.row().get(metric), int | float) for trial in own
    )


def _value_at(trial: Trial, metric: str, seconds: float) -> float:
    """The mean over the last tenth of that time, interpolated between the evaluations."""
    times, values = trial.curves[metric].T
    return float(np.interp(np.linspace(0.9 * seconds, seconds, 20), times, values).mean())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[Sequence[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for cells in lines:
            csv.writer(file).writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def as_text(rows: Sequence[Row]) -> str:
    name = "accuracy" if any("accuracy" in row for row in rows) else "loss"
    metric = next((row["ranked_by"] for row in rows if "ranked_by" in row), "")

    def unit(key: str) -> str:
        return " %" if key.endswith("accuracy") else ""

    def cell(row: Row, key: str, like: str = "") -> str:
        if row.get(key) is None:
            return "-"
        scale, form = (100, ".1f") if unit(like or key) else (1, ".4g")
        spread = "" if row.get(f"{key}_std") is None else f" ± {row[f'{key}_std'] * scale:{form}}"
        return f"{row[key] * scale:{form}}{spread}"

    titles = {f"{model}_{name}": model.capitalize() for model in ("delivered", "alone")}
    titles = {key: title for key, title in titles.items() if any(key in row for row in rows)}
    titles |= {name: f"Last {name}", f"averaged_{name}": "Averaged"}
    titles |= {metric: metric} if metric and metric not in (*titles, *COSTS) else {}
    columns = {
        "Strategy": [row["strategy"] for row in rows],
        **{title + unit(key): [cell(row, key) for row in rows] for key, title in titles.items()},
        "Rounds": [f"{row['rounds']:,}" for row in rows],
        "Local steps": [f"{row['steps']:,}" for row in rows],
        "MB": [f"{row['bytes'] / 1e6:,.1f}" for row in rows],
    }
    if metric == "seconds":
        columns["Seconds"] = [_seconds(row["seconds"]) for row in rows]
    elif any(row["clock"] == "simulated" for row in rows):
        columns["Simulated s"] = [
            _seconds(row["seconds"] if row["clock"] == "simulated" else None) for row in rows
        ]
    if times := [row["ranked_at_seconds"] for row in rows if "ranked_at_seconds" in row]:
        title = f"{titles[metric]}{unit(metric)} at {_seconds(times[0])} s"
        columns[title] = [cell(row, "ranked_value", metric) for row in rows]
    if metric == "shortfall" or any((row.get("shortfall") or 0) > TOLERATED_SHARE for row in rows):
        columns["Shortfall"] = [
            "-" if row["shortfall"] is None else f"{row['shortfall']:.0%}" for row in rows
        ]
    if any("epsilon" in row for row in rows):
        columns["ε"] = [format_epsilon(row["epsilon"]) if "epsilon" in row else "-" for row in rows]
    if len(rows) > 1 and any(row["rank"] for row in rows):
        columns["Rank"] = [str(row["rank"] or "-") for row in rows]
    lines = format_table([list(columns), *zip(*columns.values(), strict=True)], indent="")
    notes = ["", *("" if row["status"] == FINISHED else f"  {row['status']}" for row in rows)]
    return "\n".join([*(line + note for line, note in zip(lines, notes, strict=True)), *_terms(rows)])


def _terms(rows: Sequence[Row]) -> list[str]:
    """What the column of ε means, for each group of rows in which it means the same."""
    labels = defaultdict(list)
    for row in (row for row in rows if "epsilon" in row):
        disclosed = [row["disclosed"]] if row["disclosed"] else []
        terms = format_terms({"unit": row["privacy_unit"], "delta": row["delta"], "disclose": disclosed})
        labels[terms].append(row["strategy"])
    return [
        f"ε is {terms}" + f": {'; '.join(own)}" * (len(labels) > 1) + "." for terms, own in labels.items()
    ]


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.1f}"
