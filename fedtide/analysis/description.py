"""The sites' statistics as tables of text, with a column for each site."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from typing import Any, NamedTuple

Site = Mapping[str, Any]
Column = Mapping[str, Any]

SITES_A_TABLE = 6
"""So many fit across a printed page."""
WITHHELD = "–"


class Row(NamedTuple):
    column: str
    """The column of the data, or "" for the count of rows."""
    label: str
    cells: list[str]
    histograms: Sequence[Sequence[tuple[str, int | None]]] = ()
    """In place of the cells: for each site, the bins' ranges and counts."""


def labels_of(description: Mapping[str, Site]) -> list[str]:
    """The values of the target by which any site has split its rows."""
    return sorted({label for site in description.values() for label in site.get("by_target", ())})


def tables_of(
    description: Mapping[str, Site], label: str | None = None
) -> Iterator[tuple[list[str], list[Row]]]:
    """The ids and rows of each table, about all rows or those with one label."""
    ids, tables = list(description), math.ceil(len(description) / SITES_A_TABLE)
    for table in range(tables):
        shown = ids[table * len(ids) // tables : (table + 1) * len(ids) // tables]
        yield shown, list(_rows([_part(description[id], label) for id in shown]))


def _part(site: Site, label: str | None) -> Site:
    if label is None:
        return site
    part = site.get("by_target", {}).get(label, {})
    content = {name: {"content": column.get("content")} for name, column in site["columns"].items()}
    return {**part, "columns": {name: content[name] | own for name, own in part.get("columns", {}).items()}}


def _rows(sites: Sequence[Site]) -> Iterator[Row]:
    yield Row("", "rows", [_count(site.get("rows")) for site in sites])
    if any(site.get("unlabelled") for site in sites):
        yield Row("", "left out, with no label", [_count(site.get("unlabelled")) for site in sites])
    sizes = [site.get("rows") for site in sites]
    for name in dict.fromkeys(name for site in sites for name in site.get("columns", ())):
        columns = [site.get("columns", {}).get(name, {}) for site in sites]
        if any("mean" in own for own in columns):
            yield Row(name, "mean ± SD", list(map(_mean, columns)))
        if any(own.get("histogram") for own in columns):
            yield Row(name, "histogram", [], list(map(_bins, columns)))
        categories = {key for own in columns for part in ("counts", "merged") for key in own.get(part, ())}
        for category in sorted(categories, key=_numbers_first):
            yield Row(name, f"= {category}", list(map(partial(_category, category), columns, sizes)))
        if any(own.get("others") for own in columns):
            yield Row(
                name, "withheld or merged", list(map(_count, (own.get("others") for own in columns), sizes))
            )
        yield Row(name, "missing", list(map(_missing, columns, sizes)))


def _count(count: int | None, rows: int | None = None) -> str:
    if count is None:
        return WITHHELD
    return f"{count:,} ({count / rows:.0%})" if count and rows else f"{count:,}"


def _category(category: str, column: Column, rows: int | None) -> str:
    """A common category may be merged with the rare ones, so that subtraction cannot give theirs."""
    if category in (merged := column.get("merged", ())) and column.get("others"):
        return f"about {column['others'] / len(merged):,.0f}"
    return _count(column.get("counts", {}).get(category, 0 if column.get("others") == 0 else None), rows)


def _missing(column: Column, rows: int | None) -> str:
    return "nearly all" if column.get("merged_missing") else _count(column.get("missing"), rows)


def _mean(column: Column) -> str:
    if column.get("mean") is None:
        return WITHHELD
    deviation, unit = column.get("deviation"), " days" * (column.get("content") == "dates")
    return _value(column, column["mean"]) + ("" if deviation is None else f" ± {_number(deviation)}{unit}")


def _bins(column: Column) -> list[tuple[str, int | None]]:
    if not ((histogram := column.get("histogram")) and histogram["edges"]):
        return []
    edges = [_value(column, edge) for edge in histogram["edges"]]
    ranges = f"under {edges[0]}", *map("{} to {}".format, edges, edges[1:]), f"{edges[-1]} or more"
    return list(zip(ranges, histogram["counts"], strict=True))


def _value(column: Column, value: float) -> str:
    with suppress(OverflowError):
        if column.get("content") == "dates":
            return str(date(1970, 1, 1) + timedelta(value))
    return _number(value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _numbers_first(category: str) -> tuple[float, str]:
    with suppress(ValueError):
        return float(category), category
    return math.inf, category
