"""Recognises the totals and averages that people put below a table.

A word such as "Max" or "Total" may also be a name, so the row's numbers must confirm it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtide.tables.column import Column, Floats
from fedtide.tables.table import Table
from fedtide.tables.times import parse_time
from fedtide.tables.words import name_key

MOST_ROWS = 10

Statistic = Callable[[Floats], Any]

_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "somme"}
_STATISTICS: dict[str, list[Statistic]] = {
    **{word: [np.sum, np.mean, len] for word in _TOTALS},  # Excel's total row offers all three.
    **{word: [np.mean] for word in ("average", "avg", "mean", "mittelwert", "durchschnitt", "moyenne")},
    **{word: [len] for word in ("count", "anzahl")},
    **{word: [np.min] for word in ("min", "minimum")},
    **{word: [np.max] for word in ("max", "maximum")},
    **{
        word: [np.std, lambda values: np.std(values, ddof=len(values) > 1)] for word in ("stdev", "std", "sd")
    },
    "median": [np.median],
}


def count_summary_rows(table: Table, last_rows: Sequence[Sequence[str]]) -> int:
    """How many rows at the end summarise the rows above them. `last_rows` holds the last few as text."""
    labels: dict[int, tuple[Column, str]] = {}
    for row, cells in zip(range(len(table.rows) - 1, 0, -1), reversed(last_rows), strict=False):
        words = zip(table.columns, (name_key(cell).rstrip(": ") for cell in cells), strict=True)
        label = next(((column, word) for column, word in words if word in _STATISTICS), None)
        if label is None or label[0].codes[row] in label[0].codes[:row]:  # Then it is one of the categories.
            break
        labels[row] = label
    for first in sorted(labels):
        for end in first, first - 1:  # An unlabelled sum may stand between the data and these rows.
            evidence = [_evidence(table, row, *label, end) for row, label in labels.items() if row >= first]
            if end and min(evidence) >= 0 and sum(evidence) >= 3:
                return len(table.rows) - first
    for row, (column, word) in labels.items():
        if word in _TOTALS and any(_far_above(other, row, min(labels)) for other in table.columns):
            raise column.error(
                row,
                "seems to begin a row of totals, but they are not the sums of the rows above. Delete the "
                "row, or move it up if it is data.",
            )
    return 0


def _evidence(table: Table, row: int, label: Column, word: str, end: int) -> int:
    """How strongly the row's cells say that it summarises the rows before `end`. -1 means that it does not.

    A number that matches counts 1, and a cell that no row of data would have counts 3.
    """
    points, matches, empty_text = 0, 0, False
    for column in table.columns:
        text, given = column.texts[column.codes[row]], ~column.no_quantity[:end]
        numeric = given.any() and np.mean(column.is_number[:end][given]) > 0.5
        if column is label:
            points += 3 * bool(numeric or parse_time(column.texts[0]))
        elif column.no_quantity[row]:
            empty_text |= bool(given.all() and not numeric)
        elif not column.is_number[row]:
            if not parse_time(text):
                return -1
        elif numeric:
            if not any(_matches(values, row, end, word) for values in column.either_mark):
                return -1
            above = np.unique(column.either_mark[0][:end][given])
            # Anybody may have the largest value of a column of 0 and 1.
            matches += 3 if column.either_mark[0][row] not in above else len(above) > 2
    # One column's largest value and one gap may well be those of somebody called Max.
    extreme = _STATISTICS[word] in ([np.min], [np.max])
    return points + matches + 3 * bool(empty_text and matches > extreme)


def _matches(values: Floats, row: int, end: int, word: str) -> bool:
    """Whether the row's value is the statistic, as far as the digits that were saved can tell."""
    above, value = values[:end][np.isfinite(values[:end])], float(values[row])
    decimals = next((digits for digits in range(12) if round(value, digits) == value), 12)
    tolerance = 0.5001 * 10**-decimals + 1e-3 * abs(value)
    return len(above) > 0 and any(abs(each(above) - value) <= tolerance for each in _STATISTICS[word])


def _far_above(column: Column, row: int, end: int) -> bool:
    sizes = np.abs(np.nan_to_num(column.either_mark[0]))
    return bool(sizes[row] / 3 > sizes[:end].max() > 0)
