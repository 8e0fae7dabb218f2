"""A site's summary of its rows. Nothing else about them leaves the site, so this module decides what may."""

from collections import Counter

import numpy as np

from fedtide.tables.column import Column, Floats, Rows, are_serial
from fedtide.tables.words import label_text
from fedtide.tasks.table.encoding import feature_values
from fedtide.tasks.table.identifiers import is_identifier
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.records import ColumnSummary, Moments, Summary, TargetSummary
from fedtide.tasks.table.sites import SiteRows
from fedtide_proto.errors import InputError

MAX_TEXTS = 50
"""A column with more different texts than this is taken for ids or free text."""
SMALL_CLASSES = range(-1, 11)
"""A target within these whole numbers is taken for class labels."""


def summarise(options: Options, site: SiteRows) -> Summary:
    table, chosen = site.table, options.named("features")
    categorical, columns = options.coded, []
    for key, name in (chosen or dict(zip(table.keys, table.names, strict=True))).items():
        if key in options.not_features:
            continue
        reason = None if chosen or key in categorical else _identifies(table[name], site)
        if reason:
            columns.append(ColumnSummary(name=name, content="nothing", withheld=reason))
        else:
            columns.append(_column(table[name], site.training, key in categorical, options.min_rows))
    # Named so that a misspelt entry is reported, not taken for a column that some sites lack.
    for key, name in options.named("ignore").items():
        if key in table.keys:
            columns.append(ColumnSummary(name=name, content="nothing", withheld="task.ignore lists it"))
    return Summary(
        question=options.question,
        rows=len(site.training),
        holds_out=len(site.held_out) > 0,
        target=_target(options, site),
        columns=columns,
    )


def _identifies(column: Column, site: SiteRows) -> str | None:
    """Why the column is taken for an identifier, if it is."""
    if is_identifier(column.name):
        return "its name suggests that it identifies rows"
    # A file that clients share may be numbered throughout, or anew for each.
    own = np.union1d(site.training, site.held_out)
    if column.content == "numbers" and (column.serial or are_serial(column.quantities[own])):
        return "it looks like a serial number"
    return None


def _column(column: Column, rows: Rows, categorical: bool, min_rows: int) -> ColumnSummary:
    name, content = column.name, "text" if categorical and not column.yes_or_no else column.content
    gaps = bool((column.missing if content == "text" else column.no_quantity)[rows].any())
    values = np.zeros(0) if content == "text" else feature_values(column, content, rows)
    values = values[~np.isnan(values)]
    counts: Counter[str] = Counter()
    if content not in ("numbers", "dates"):  # What is "no" or "none" here may be a category elsewhere.
        counts.update(column.label_keys[code] for code in column.codes[rows[~column.missing[rows]]].tolist())
    if not categorical and column.mixes_codes and len(counts) > min(MAX_TEXTS, len(rows) / 2):
        # Not reported as text, since another site may happen to have only the numbers.
        return ColumnSummary(name=name, content="nothing", withheld="it has many different numbers and codes")
    if len(counts) > MAX_TEXTS and not categorical:
        return ColumnSummary(name=name, content=content, withheld=f"it has over {MAX_TEXTS} different texts")
    shared = {key: count for key, count in sorted(counts.items()) if count >= min_rows}
    return ColumnSummary(
        name=name,
        content=content,
        gaps=gaps,
        percent=column.percent if content == "numbers" else None,
        moments=_moments(values, min_rows),
        zero_and_one=len(values) >= min_rows and np.array_equal(np.unique(values), [0, 1]),
        counts=shared,
    )


def _moments(values: Floats, min_rows: int) -> Moments | None:
    """The mean and variance. If only a few rows differ from the rest, leave them out to hide them."""
    if len(values) < min_rows:
        return None
    distinct, counts = np.unique(values, return_counts=True)
    if len(values) - counts.max() >= min_rows:
        return Moments(count=len(values), mean=values.mean(), variance=values.var())
    if counts.max() >= min_rows:
        return Moments(count=len(values), mean=distinct[counts.argmax()], variance=0)
    return None


def _target(options: Options, site: SiteRows) -> TargetSummary:
    column = site.table[options.target]
    content = column.content
    if options.classes is not None:
        return TargetSummary(content=content)
    rows = np.concatenate([site.training, site.held_out])
    if options.kind == "classification" or (options.kind == "auto" and content != "numbers"):
        return TargetSummary(content=content, labels=_labels(column, rows))
    values = np.unique(column.quantities[rows])
    # Listing a quantity's values would reveal rows, so list only those that are almost surely labels.
    labels = options.kind == "auto" and np.isin(values, SMALL_CLASSES).all()
    return TargetSummary(
        content=content,
        percent=column.percent,
        labels=[str(int(value)) for value in values] if labels else None,
        moments=_moments(column.quantities[site.training], options.min_rows),
        whole_values=None if (values % 1).any() else len(values),
    )


def _labels(column: Column, rows: Rows) -> list[str]:
    codes = column.codes[rows]
    labels = {column.label_keys[code]: label_text(column.texts[code]) for code in np.unique(codes)[::-1]}
    if len(labels) > max(10, len(codes) / 2):
        raise InputError(
            f"{column.table.source}: the target {column.name!r} has {len(labels):,} "
            f"different values in {len(codes):,} rows, too many for class labels, so none was sent. Check "
            "task.target and task.kind, or list the labels in task.classes."
        )
    return sorted(labels.values())
