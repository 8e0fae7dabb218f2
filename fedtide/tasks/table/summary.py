"""A site's summary of its rows. Nothing else about them leaves the site."""

import numpy as np

from fedtide.tables.column import Column, Content, Rows, are_serial
from fedtide.tables.words import label_text
from fedtide.tasks.table.description import describe, profile
from fedtide.tasks.table.holdout import group_hashes
from fedtide.tasks.table.identifiers import is_identifier
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.records import ColumnSummary, Summary, TargetSummary
from fedtide.tasks.table.sites import SiteRows
from fedtide.tasks.table.statistics import Categories, Statistics, statistics_of
from fedtide.tasks.table.suppression import Minimum
from fedtide_proto.errors import InputError
from fedtide_proto.messages.survey import Detail

MAX_TEXTS = 50
"""A column with more different texts than this is taken for ids or free text."""
SMALL_CLASSES = range(-1, 11)
"""A target within these whole numbers is taken for class labels."""


def summarise(options: Options, site: SiteRows, detail: Detail) -> Summary:
    """Counts are of all its rows. Those of the training rows could be subtracted from a description's."""
    table, rows = site.table, np.union1d(site.training, site.held_out)
    training = np.searchsorted(rows, site.training)
    group = options.group_column
    minimum = Minimum(options.min_rows, group_hashes(table[group])[rows] if group else None)
    target, labels = _target(options, table[options.target], rows, training, minimum)
    columns, statistics = [], {options.target: labels}
    for key, name in (options.named("features") or dict(zip(table.keys, table.names, strict=True))).items():
        if key in options.not_features:
            continue
        column, categorical = table[name], key in options.coded
        if not categorical and (withheld := _withheld(column, rows, chosen=bool(options.features))):
            columns.append(withheld)
            continue
        content = "text" if categorical and not column.yes_or_no else column.content
        statistics[name] = statistics_of(column, rows, content, minimum, target=False)
        columns.append(_column(column, statistics[name], training, minimum))
    # Named so that a misspelt entry is reported, not taken for a column that some sites lack.
    for key, name in options.named("ignore").items():
        if key in table.keys:
            columns.append(ColumnSummary(name=name, content="nothing", withheld="task.ignore lists it"))
    description = None if detail == "summary" else describe(statistics, len(site.unusable), minimum)
    return Summary(
        question=options.question,
        rows=len(training),
        holds_out=len(site.held_out) > 0,
        target=target,
        columns=columns,
        profile=profile(statistics, description, minimum) if description else None,
        description=description if detail == "description" and options.describe is not False else None,
    )


def _withheld(column: Column, rows: Rows, chosen: bool) -> ColumnSummary | None:
    """The summary of a column that seems to hold identifiers or free text. A `chosen` one may be an id."""

    def because(reason: str, content: Content = "nothing") -> ColumnSummary:
        return ColumnSummary(name=column.name, content=content, withheld=reason)

    if not chosen and is_identifier(column.name):
        return because("its name suggests that it identifies rows")
    if column.content in ("numbers", "dates"):
        # A file that clients share may be numbered throughout, or anew for each.
        serial = column.content == "numbers" and (column.serial or are_serial(column.quantities[rows]))
        return because("it looks like a serial number") if serial and not chosen else None
    texts = len({column.label_keys[code] for code in np.unique(column.codes[rows[~column.missing[rows]]])})
    if column.mixes_codes and texts > min(MAX_TEXTS, len(rows) / 2):
        # Not reported as text, since another site may happen to have only the numbers.
        return because("it has many different numbers and codes")
    return because(f"it has over {MAX_TEXTS} different texts", column.content) if texts > MAX_TEXTS else None


def _column(column: Column, own: Statistics, training: Rows, minimum: Minimum) -> ColumnSummary:
    given = np.flatnonzero(~np.isnan(own.values))
    counts = (
        own.rough_counts() if isinstance(own, Categories) and own.content not in ("numbers", "dates") else {}
    )
    return ColumnSummary(
        name=column.name,
        content=own.content,
        gaps=own.gaps if own.content == "text" else len(given) < len(own.values),
        percent=column.percent if own.content == "numbers" else None,
        moments=own.moments(training),
        zero_and_one=not minimum.too_few(given) and np.array_equal(np.unique(own.values[given]), [0, 1]),
        counts={key: count for key, count in counts.items() if key is not None},
    )


def _target(
    options: Options, column: Column, rows: Rows, training: Rows, minimum: Minimum
) -> tuple[TargetSummary, Statistics]:
    content, auto = column.content, options.kind == "auto"
    if options.classes is not None or options.kind == "classification" or (auto and content != "numbers"):
        labels = None if options.classes is not None else _labels(column, rows)
        return TargetSummary(content=content, labels=labels), statistics_of(
            column, rows, "text", minimum, True
        )
    values = np.unique(column.quantities[rows])
    # Listing a quantity's values would reveal rows, so list only those that are almost surely labels.
    listed = auto and np.isin(values, SMALL_CLASSES).all()
    own = statistics_of(column, rows, "numbers", minimum, target=True)
    summary = TargetSummary(
        content=content,
        percent=column.percent,
        labels=[str(int(value)) for value in values] if listed else None,
        moments=own.moments(training),
        whole_values=None if (values % 1).any() else len(values),
    )
    return summary, own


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
