"""A site's columns overall and by the target: for people to read, and for the server to compare."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtide.tables.words import code_key, name_key
from fedtide.tasks.table.records import ColumnDescription, Description, LabelProfile, Profile, Summary
from fedtide.tasks.table.statistics import Categories, Labels, Measurements, Statistics
from fedtide.tasks.table.suppression import Minimum, joined
from fedtide_client.task import Json

MOST_LABELS = 20


def describe(statistics: Mapping[str, Statistics], unlabelled: int, minimum: Minimum) -> Description:
    """The first of the `statistics` is the target's."""
    (target, first), *features = statistics.items()
    if minimum.too_few(np.arange(len(first.values))):
        blank = {
            name: ColumnDescription(content=own.content, missing=None) for name, own in statistics.items()
        }
        return Description(rows=None, unlabelled=None, target=target, columns=blank, by_target={})
    labels = _labels(first)
    split = {name: own.by_target(labels) for name, own in features}
    return Description.model_validate(
        {
            "rows": len(first.values),
            "unlabelled": None if 0 < unlabelled < minimum.least else unlabelled,
            "target": target,
            "columns": {name: {"content": own.content} | own.describe() for name, own in statistics.items()},
            "by_target": {
                label: {"rows": len(rows), "columns": {name: own[label] for name, own in split.items()}}
                for label, rows in labels.shown.items()
            },
        }
    )


def _labels(target: Statistics) -> Labels:
    """A quantity is split at an edge of its histogram, since any other cut would divide a bin."""
    if isinstance(target, Categories):
        largest = sorted(target.shown, key=lambda key: -len(target.shown[key]))[:MOST_LABELS]
        shown = {target.names[key]: rows for key, rows in target.shown.items() if key and key in largest}
    elif edges := target.describe()["histogram"]["edges"]:
        edge = min(edges, key=lambda edge: abs(np.mean(target.values < edge) - 0.5))
        below = target.values < edge
        shown = {f"< {edge:.15g}": np.flatnonzero(below), f">= {edge:.15g}": np.flatnonzero(~below)}
    else:
        shown = {}
    return Labels(shown, np.setdiff1d(np.arange(len(target.values)), joined(shown.values())))


def profile(statistics: Mapping[str, Statistics], description: Description, minimum: Minimum) -> Profile:
    """Its numbers follow from the description and the number of groups, so they need no suppression."""
    target = next(iter(statistics.values()))
    independent = minimum.size(np.arange(len(target.values))) / len(target.values)
    coded = {
        name_key(name): own
        for name, own in statistics.items()
        if isinstance(own, Categories) and own.content != "dates" and description.rows
    }
    labels = {}
    for label, part in description.by_target.items():
        means = {
            name_key(name): _scores(own, part.rows, description.columns[name], len(target.values))
            for name, own in part.columns.items()
            if statistics[name].content != "dates"
        }
        # Each site splits a quantity at a value of its own.
        key = ("low" if label[0] == "<" else "high") if isinstance(target, Measurements) else code_key(label)
        labels[key] = LabelProfile(size=part.rows * independent, means=means)
    return Profile(
        codes={
            name: {code_key(key): count * independent for key, count in own.rough_counts().items() if key}
            for name, own in coded.items()
        },
        constant=[name for name, own in coded.items() if own.is_constant],
        labels=labels,
    )


def _scores(part: ColumnDescription, rows: int, whole: ColumnDescription, total: int) -> dict[str, float]:
    """How far the part's means are from the site's, in standard deviations. Gaps shrink a score."""
    if whole.histogram:
        if part.mean is None or whole.mean is None or not whole.deviation:
            return {}
        present = 1 - (whole.missing or 0) / total
        return {"": round((part.mean - whole.mean) / whole.deviation * math.sqrt(present), 2)}
    shares = {code: whole.counts[code] / total for code in part.counts}
    return {
        code_key(code): round((part.counts[code] / rows - share) / math.sqrt(share * (1 - share)), 2)
        for code, share in shares.items()
        if share < 1
    }


def side_by_side(summaries: Mapping[str, Summary]) -> Json:
    """The sites' descriptions by id, with each column and category spelt as at the first site that has it."""
    names: dict[str, str] = {}
    codes: dict[tuple[str, str], str] = {}

    def spelt(column: str, code: str) -> str:
        return codes.setdefault((name_key(column), code_key(code)), code)

    def respelt(columns: Mapping[str, ColumnDescription]) -> dict[str, Any]:
        found = {}
        for name, own in columns.items():
            found[names.setdefault(name_key(name), name)] = figures = own.model_dump(exclude_unset=True)
            if "counts" in figures:
                figures["counts"] = Counter[str]()
                for code, count in own.counts.items():
                    figures["counts"][spelt(name, code)] += count
            if own.merged:
                figures["merged"] = [spelt(name, code) for code in own.merged]
        return found

    sites = {}
    for id, summary in summaries.items():
        own = summary.description or Description()
        columns, target = respelt(own.columns), own.target or ""
        by_target = {
            spelt(target, label): {"rows": part.rows, "columns": respelt(part.columns)}
            for label, part in own.by_target.items()
        }
        about = {"rows": own.rows, "unlabelled": own.unlabelled, "target": names.get(name_key(target))}
        sites[id] = about | {"columns": columns, "by_target": by_target}
    return sites
