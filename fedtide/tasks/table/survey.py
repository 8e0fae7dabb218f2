"""A site's summary of its rows. Nothing else about them leaves the site, so this module decides what may."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from fedtide.tables import name_key
from fedtide.tasks.table.columns import Reading, Rows, are_serial, label_text
from fedtide.tasks.table.schema import ColumnSummary, Moments, Options, Summary, TargetSummary
from fedtide.tasks.table.sites import Site
from fedtide_proto.errors import InputError

MAX_TEXTS = 50
"""A column with more different texts than this is taken for ids or free text."""
SMALL_CLASSES = range(-1, 11)
"""A target within these whole numbers is taken for class labels."""

# Such columns can name a person on many rows, which `min_rows` would let through, and a serial number
# predicts nothing but the order of the file.
_IDENTIFYING = re.compile(
    r"(^|[ .-])(id|uuid|mrn|ssn|(first|last|sur|user|full)?name|e-?mail|phone|address)$"
    r"|^(id |unnamed: \d+$|index$)|^(patient|person|customer|subject|user|row|no|nr|#)$"
    # Only after these words, since a copy number or a Mach number is a measurement.
    r"|(^| )(pat(ient)?|person|customer|subject|user|participant|member|client|employee|student|case|record"
    r"|row|serial|ref(erence)?|nhs|hospital|chart|admission|sample|study|account|order|invoice|policy|claim"
    r"|ticket|phone|insurance|security|registration|id|lfd|fall)[ .-]*(id|no|nr|num|number|#)$"
)


def summarise(options: Options, site: Site) -> Summary:
    table = site.table
    names = table.sheet.names if options.features is None else options.features
    barred = options.barred
    chosen = {name_key(name): name for name in names if name_key(name) not in barred}
    categorical = set(map(name_key, [*options.categorical, *options.categories]))
    columns = [
        ColumnSummary(name=name, content="nothing", withheld=reason)
        if options.features is None and key not in categorical and (reason := _identifies(name, site))
        else _column(table[name], site.training, key in categorical, options.min_rows)
        for key, name in chosen.items()
    ]
    # Named so that a misspelt entry is reported, not taken for a column that some sites lack.
    ignored = [
        ColumnSummary(name=name, content="nothing", withheld="task.ignore lists it")
        for name in options.ignore
        if name in table.sheet
    ]
    return Summary(
        question=options.question,
        rows=len(site.training),
        holds_out=len(site.held_out) > 0,
        target=_target(options, site),
        columns=columns + ignored,
    )


def _identifies(name: str, site: Site) -> str | None:
    """Why the column is taken for an identifier, if it is."""
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    # NO is nitric oxide.
    if _IDENTIFYING.search(words) and not words.startswith(("has ", "is ")) and name != "NO":
        return "its name suggests that it identifies rows"
    reading, rows = site.table[name], np.union1d(site.training, site.held_out)
    # A file that clients share may be numbered throughout, or anew for each.
    if reading.content == "numbers" and (reading.serial or are_serial(reading.numbers[reading.codes[rows]])):
        return "it looks like a serial number"
    return None


def _column(reading: Reading, rows: Rows, categorical: bool, min_rows: int) -> ColumnSummary:
    name, codes = reading.column.name, reading.codes[rows]
    content = "text" if categorical and not reading.yes_or_no else reading.content
    gaps = bool((reading.missing if content == "text" else reading.no_quantity)[codes].any())
    values = np.zeros(0) if content == "text" else reading.quantities(content)[codes]
    values = values[~np.isnan(values)]
    counts: Counter[str] = Counter()
    if content not in ("numbers", "dates"):  # What is "no" or "none" here may be a category elsewhere.
        for code, count in zip(*np.unique(codes[~reading.missing[codes]], return_counts=True), strict=True):
            counts[reading.keys[code]] += int(count)
    if len(counts) > MAX_TEXTS and not categorical:
        return ColumnSummary(name=name, content=content, withheld=f"it has over {MAX_TEXTS} different texts")
    shared = {key: count for key, count in sorted(counts.items()) if count >= min_rows}
    return ColumnSummary(
        name=name,
        content=content,
        gaps=gaps,
        percent=reading.percent if content == "numbers" else None,
        moments=_moments(values, min_rows),
        zero_and_one=len(values) >= min_rows and np.array_equal(np.unique(values), [0, 1]),
        counts=shared,
    )


def _moments(values: NDArray[np.float64], min_rows: int) -> Moments | None:
    """A few rows that differ from all the rest are hidden, or mean and variance would give them away."""
    if len(values) < min_rows:
        return None
    distinct, counts = np.unique(values, return_counts=True)
    if len(values) - counts.max() >= min_rows:
        return Moments(count=len(values), mean=values.mean(), variance=values.var())
    if counts.max() >= min_rows:
        return Moments(count=len(values), mean=distinct[counts.argmax()], variance=0)
    return None


def _target(options: Options, site: Site) -> TargetSummary:
    reading = site.table[options.target]
    content = reading.content
    if options.classes is not None:
        return TargetSummary(content=content)
    codes = reading.codes[np.concatenate([site.training, site.held_out])]
    if options.kind == "classification" or (options.kind == "auto" and content != "numbers"):
        return TargetSummary(content=content, labels=_labels(reading, codes))
    values = np.unique(reading.numbers[codes])
    # A quantity's values are rows, so they are listed only where they can hardly be anything but labels.
    labels = options.kind == "auto" and np.isin(values, SMALL_CLASSES).all()
    return TargetSummary(
        content=content,
        percent=reading.percent,
        labels=[str(int(value)) for value in values] if labels else None,
        moments=_moments(reading.numbers[reading.codes[site.training]], options.min_rows),
        whole_values=None if (values % 1).any() else len(values),
    )


def _labels(reading: Reading, codes: NDArray[np.int32]) -> list[str]:
    labels = {reading.keys[code]: label_text(reading.column.texts[code]) for code in np.unique(codes)[::-1]}
    if len(labels) > max(10, len(codes) / 2):
        raise InputError(
            f"{reading.column.sheet.source}: the target {reading.column.name!r} has {len(labels):,} "
            f"different values in {len(codes):,} rows, too many for class labels, so none was sent. Check "
            "task.target and task.kind, or list the labels in task.classes."
        )
    return sorted(labels.values())
