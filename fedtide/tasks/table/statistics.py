"""The figures that a site may tell of one column. Every number that leaves it comes from here."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from fedtide.tables.column import Column, Content, Floats, Rows
from fedtide.tables.words import label_text
from fedtide.tasks.table.encoding import feature_values
from fedtide.tasks.table.records import Moments
from fedtide.tasks.table.suppression import Cell, Minimum, joined, safe_parts, suppress

Figures = dict[str, Any]
"""Fields of a `ColumnDescription`."""

MOST_CODES = 10
"""Up to so many different numbers are counted like categories, since their mean could tell their counts."""
_SAFE_CODES = 4
"""A mean without its deviation does not tell the counts of so many rare numbers apart."""


class Labels(NamedTuple):
    """A site's rows by their target. Here and below, rows count from 0 within the site."""

    shown: Mapping[str, Rows]
    rest: Rows


class Categories:
    """A column of text, or of few different numbers."""

    def __init__(
        self,
        content: Content,
        cells: dict[Cell, Rows],
        names: dict[str, str],
        values: Floats,
        minimum: Minimum,
    ) -> None:
        """`names` has the file's spelling of each cell, and `values` each row's number or NaN."""
        self.content, self.names, self.values, self._minimum = content, names, values, minimum
        self.gaps = None in cells
        self.is_constant = len(names) == 1 and not minimum.too_few(cells[next(iter(names))])
        self.shown, self.others, self._merged = suppress(cells, minimum)

    def rough_counts(self) -> dict[Cell, int]:
        """The counts that are shown, and an equal part of the other rows for each merged cell."""
        merged = {key: len(self.others) // len(self._merged) for key in self._merged}
        return {key: len(rows) for key, rows in self.shown.items()} | merged

    def moments(self, training: Rows) -> Moments | None:
        """Of the rough counts, so that they add nothing to those. Several rare values get coarse moments."""
        counts, cells = self.rough_counts(), self.shown | self._merged
        values = np.repeat([self.values[cells[key][0]] for key in counts], list(counts.values()))
        given = np.flatnonzero(~np.isnan(self.values))
        coarse = len(self.others) > 0 and not self._merged and _varies(self.values, given, self._minimum)
        if coarse:
            values = self.values
        present = values[~np.isnan(values)]
        if not len(present):
            return None
        mean, variance = present.mean(), present.var() if np.ptp(present) else 0
        if coarse:
            variance = 2.0 ** round(math.log2(variance))
            mean = _rounded(mean, math.sqrt(variance) / 4)
        rows = len(self.values) - counts.get(None, 0) if coarse else len(present)
        return Moments(count=math.ceil(len(training) * rows / len(self.values)), mean=mean, variance=variance)

    def describe(self) -> Figures:
        merged = [self.names[key] for key in self._merged if key is not None]
        found = self._of(self.shown, not len(self.others)) | {"others": len(self.others), "merged": merged}
        hidden = self.values[self.others]
        if not (self._merged or np.isnan(hidden).any()) and self.shown and len(set(hidden)) >= _SAFE_CODES:
            found["mean"] = float(np.nanmean(self.values))
        return found | ({"merged_missing": True} if None in self._merged else {})

    def by_target(self, labels: Labels) -> dict[str, Figures]:
        label_of = np.full(len(self.values), -1)
        for at, rows in enumerate(labels.shown.values()):
            label_of[rows] = at

        def is_safe(rows: Rows) -> bool:
            own = label_of[rows]
            return not any(self._minimum.too_few(rows[own == at]) for at in range(-1, len(labels.shown)))

        keys = safe_parts(self.shown, self.others, is_safe)
        cells = {key: rows for key, rows in self.shown.items() if key in keys}
        whole = len(cells) == len(self.shown) and not len(self.others)
        return {
            label: self._of({key: rows[label_of[rows] == at] for key, rows in cells.items()}, whole)
            for at, label in enumerate(labels.shown)
        }

    def _of(self, cells: Mapping[Cell, Rows], whole: bool) -> Figures:
        """A mean is given only if the cells are the `whole` column, as it would tell the others' counts."""
        found: Figures = {
            "missing": len(cells[None]) if None in cells else None if self.gaps else 0,
            "counts": {self.names[key]: len(rows) for key, rows in cells.items() if key is not None},
        }
        if self.content in ("numbers", "dates"):
            values = self.values[joined(rows for key, rows in cells.items() if key is not None and whole)]
            found |= _mean_and_deviation(values)
        return found


class Measurements:
    """A column of many different numbers or dates."""

    def __init__(self, content: Content, values: Floats, minimum: Minimum) -> None:
        self.content, self.values, self._minimum = content, values, minimum
        self._missing = np.flatnonzero(np.isnan(values))
        self.gaps, self._hides_gaps = len(self._missing) > 0, minimum.too_few(self._missing)
        self._share = 1 if self._hides_gaps else 1 - len(self._missing) / len(values)
        self._grid = float(np.diff(np.unique(self._present(np.arange(len(values))))).min())

    def moments(self, training: Rows) -> Moments:
        """Of the training rows, unless the description would then give away the few that are held out."""
        rows = np.arange(len(self.values))
        apart = self._is_safe(np.setdiff1d(rows, training, assume_unique=True)) and self._is_safe(training)
        values = self._present(training if apart and len(self._present(training)) else rows)
        count = math.ceil(len(training) * self._share)
        step = self._step(count) if self.gaps else 0
        return Moments(
            count=count, mean=_rounded(values.mean(), step), variance=_rounded(values.std(), step) ** 2
        )

    def describe(self) -> Figures:
        step = self._step(len(self.values)) if self._hides_gaps else 0
        found = _mean_and_deviation(self._present(np.arange(len(self.values))), step)
        histogram = self._histogram(found["mean"] or 0, found["deviation"] or 0)
        return found | {"missing": None if self._hides_gaps else len(self._missing), "histogram": histogram}

    def by_target(self, labels: Labels) -> dict[str, Figures]:
        gaps, parts = np.isnan(self.values), [*labels.shown.values(), labels.rest]
        counted = not any(
            self._minimum.too_few(rows[own]) for rows in parts for own in (gaps[rows], ~gaps[rows])
        )
        safe = safe_parts(labels.shown, labels.rest, self._is_safe)
        values = {
            label: self._present(rows)[: None if label in safe else 0] for label, rows in labels.shown.items()
        }
        step = 0.0
        if self.gaps and not counted and (given := [own for own in values.values() if len(own)]):
            # The overall mean weighs the labels' means by their counts, so exact means would tell those.
            spread = max(np.ptp([own.mean() for own in given]), np.ptp([own.std() for own in given]))
            rows = self._share * min(map(len, labels.shown.values()))
            step = max(self._minimum.least * spread / (self._share * len(gaps)), self._step(rows))
        return {
            label: _mean_and_deviation(values[label], step)
            | {"missing": int(gaps[rows].sum()) if counted or not self.gaps else None}
            for label, rows in labels.shown.items()
        }

    def _histogram(self, mean: float, deviation: float) -> Figures:
        """The outer bins are open, so no extreme shows. A hidden number of gaps goes into the first."""
        width = _nice(max(deviation / 2, 2 * self._grid))
        first = math.ceil((mean - 3 * deviation) / width)
        grid = [_rounded(width * at, width) for at in range(first, first + math.ceil(7 * deviation / width))]
        values = np.where(np.isnan(self.values) & self._hides_gaps, -np.inf, self.values)
        edges, counts, rows = [], [], np.flatnonzero(~np.isnan(values))
        for edge in grid:
            below, above = rows[values[rows] < edge], rows[values[rows] >= edge]
            if min(self._minimum.size(below), self._minimum.size(above)) >= self._minimum.least:
                edges.append(edge)
                counts.append(len(below))
                rows = above
        first_count, *rest = *counts, len(rows)
        return {"edges": edges, "counts": [None if self._hides_gaps else first_count, *rest]}

    def _step(self, count: float) -> float:
        """To what a mean must be rounded. That of whole numbers is a fraction, which shows their count."""
        return 2 * self._grid / count

    def _present(self, rows: Rows) -> Floats:
        return self.values[rows[~np.isnan(self.values[rows])]]

    def _is_safe(self, rows: Rows) -> bool:
        rows = rows[~np.isnan(self.values[rows])]
        return not len(rows) or _are_measurements(self.values, rows, self._minimum)


Statistics = Categories | Measurements


def statistics_of(column: Column, rows: Rows, content: Content, minimum: Minimum, target: bool) -> Statistics:
    """`rows` are the site's among those of the table. A `target` is never missing, even if it is NA."""
    values = np.full(len(rows), np.nan) if content == "text" else feature_values(column, content, rows)
    codes, numeric = column.codes[rows], content in ("numbers", "dates")
    missing = np.isnan(values) if numeric else column.missing[rows] & (not target)
    present = np.flatnonzero(~missing)
    if numeric and _are_measurements(values, present, minimum):
        return Measurements(content, values, minimum)
    # What is "no" or "none" here may be a category elsewhere, so only numbers are told apart by value.
    used, places = np.unique(codes[present], return_inverse=True)
    order, parts = np.argsort(places, kind="stable"), defaultdict[str, list[Rows]](list)
    for code, own in zip(used, np.split(present[order], np.bincount(places).cumsum()), strict=False):
        parts[f"{values[own[0]] + 0.0:.15g}" if numeric else column.label_keys[code]].append(own)
    cells: dict[Cell, Rows] = {None: np.flatnonzero(missing)} if missing.any() else {}
    names = {}
    for key in sorted(parts, key=lambda key: float(key) if numeric else key):
        cells[key], usual = joined(parts[key]), column.texts[codes[max(parts[key], key=len)[0]]]
        names[key] = key if content == "numbers" else normalize("NFC", label_text(usual))
    return Categories(content, cells, names, values, minimum)


def _are_measurements(values: Floats, rows: Rows, minimum: Minimum) -> bool:
    distinct = len(np.unique(values[rows]))
    return (distinct > MOST_CODES or len(rows) < 2 * distinct) and _varies(values, rows, minimum)


def _varies(values: Floats, rows: Rows, minimum: Minimum) -> bool:
    """Whether enough rows differ from the most common value."""
    distinct, counts = np.unique(values[rows], return_counts=True)
    return len(rows) > 0 and minimum.size(rows[values[rows] != distinct[counts.argmax()]]) >= minimum.least


def _mean_and_deviation(values: Floats, step: float = 0) -> Figures:
    if not len(values):
        return {"mean": None, "deviation": None}
    return {
        "mean": _rounded(values.mean(), step),
        "deviation": _rounded(values.std(ddof=len(values) > 1), step),
    }


def _nice(size: float) -> float:
    """The next of 1, 2, 5, 10, 20 and so on."""
    power = 10.0 ** math.floor(math.log10(size))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= size * (1 - 1e-9))


def _rounded(value: float, step: float) -> float:
    """To a multiple of a round number that is at least `step`."""
    return float(f"{round(value / _nice(step)) * _nice(step):.15g}") if step else float(value)
