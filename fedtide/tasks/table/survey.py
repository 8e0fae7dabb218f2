"""A site's summary of its rows. Nothing else about them leaves the site, so this module decides what may."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from fedtide.sheets import name_key
from fedtide.tasks.table.columns import Reading, Rows, label_text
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
    r"|^(id |unnamed: \d+$|index$)|^(patient|person|customer|subject|user)( ?(id|no|nr|number))?$"
)


def summarise(options: Options, site: Site) -> Summary:
    table = site.table
    barred = set(map(name_key, [options.target, options.client_column or "", *options.ignore, ""]))
    names = table.sheet.names if options.features is None else options.features
    chosen = {name_key(name): name for name in names if name_key(name) not in barred}
    categorical = set(map(name_key, options.categorical))
    columns = [
        ColumnSummary(name=name, content="nothing", withheld="its name suggests that it identifies rows")
        if options.features is None and key not in categorical and _identifying(name)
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
        target=_target(options, site),
        columns=columns + ignored,
    )


def _identifying(name: str) -> bool:
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(_IDENTIFYING.search(words)) and not words.startswith(("has ", "is "))


def _column(reading: Reading, rows: Rows, categorical: bool, min_rows: int) -> ColumnSummary:
    name, codes = reading.column.name, reading.codes[rows]
    content = "text" if categorical else reading.content
    gaps = bool((reading.missing if content == "text" else reading.no_quantity)[codes].any())
    moments = None if content == "text" else _moments(reading.quantities(content)[codes], min_rows)
    counts: Counter[str] = Counter()
    if content not in ("numbers", "dates"):  # What is "no" or "none" here may be a category elsewhere.
        for code, count in zip(*np.unique(codes[~reading.missing[codes]], return_counts=True), strict=True):
            counts[reading.keys[code]] += int(count)
    if len(counts) > MAX_TEXTS and not categorical:
        return ColumnSummary(name=name, content=content, withheld=f"it has over {MAX_TEXTS} different texts")
    shared = {key: count for key, count in sorted(counts.items()) if count >= min_rows}
    return ColumnSummary(name=name, content=content, gaps=gaps, moments=moments, counts=shared)


def _moments(values: NDArray[np.float64], min_rows: int) -> Moments | None:
    values = values[~np.isnan(values)]
    if len(values) < min_rows:
        return None
    return Moments(count=len(values), mean=values.mean(), variance=values.var())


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
