"""The server's merging of the sites' summaries."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from fedtide.sheets import name_key
from fedtide.tasks.table.columns import label_key, label_text
from fedtide.tasks.table.encoding import MAX_DEVIATIONS
from fedtide.tasks.table.schema import Agreement, ColumnSummary, Feature, Moments, Options, Scale, Summary
from fedtide_proto.errors import InputError, listing, suggestion

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 200
MAX_CLASSES = 1000
_POWER = 4


def agree(options: Options, summaries: Mapping[str, Summary]) -> Agreement:
    columns: dict[str, dict[str, ColumnSummary]] = defaultdict(dict)
    for client, summary in summaries.items():
        for key, value in options.question.items():
            if (theirs := summary.question.get(key)) != value:
                raise InputError(
                    f"task.{key} is {theirs!r} at {client} but {value!r} on the server. Make them the same."
                )
        for column in summary.columns:
            columns[name_key(column.name)][client] = column
    known = {*columns, name_key(options.target), name_key(options.client_column or "")} - {""}
    for option, names in ("ignore", options.ignore), ("categorical", options.categorical):
        for name in names:
            if name_key(name) not in known and options.features is None:
                raise InputError(
                    f"task.{option} names {name!r}, which no site has. {suggestion(name, known)}"
                )

    features, left_out = [], {}
    for _, sites in sorted(columns.items()):
        name = next(iter(sites.values())).name
        lacking = [client for client in summaries if client not in sites]
        feature = _feature(name, sites, lacking, options.min_rows)
        if isinstance(feature, Feature):
            features.append(feature)
        else:
            left_out[name] = feature
    reasons = [f"{name!r} ({reason})" for name, reason in left_out.items() if name not in options.ignore]
    if not features:
        raise InputError(
            f"No column is left to learn from. Left out: {listing(reasons) or 'none'}. Name columns in "
            "task.features or task.categorical, or lower task.min_rows if the sites may reveal more."
        )
    if reasons:
        logger.warning("Columns left out: %s.", listing(reasons))

    classes = _classes(options, summaries)
    scale = None if classes else _scale(summary.target.moments for summary in summaries.values())
    if not classes and scale is None:
        raise InputError(
            f"The target {options.target!r} does not vary among the sites that have at least "
            f"{options.min_rows} training rows. Check task.target, or lower task.min_rows."
        )
    logger.info(
        "Predicting %r (%s) from %s.",
        options.target,
        f"classes {listing(classes)}" if classes else "a quantity",
        listing([feature.name for feature in features]),
    )
    return Agreement(
        table_format=1,
        target=options.target,
        classes=classes,
        target_scale=scale,
        features=features,
        input_gain=1 if classes else _gain(features, summaries.values()),
        left_out=left_out,
        model=options.model,
        hidden=options.hidden,
        spelling=options.spelling,
    )


def _feature(
    name: str, sites: Mapping[str, ColumnSummary], lacking: list[str], min_rows: int
) -> Feature | str:
    """The column as an input, or the reason why it is none."""
    holders: dict[str, list[str]] = defaultdict(list)
    for client, column in sites.items():
        holders[column.content].append(client)
    contents = [content for content in ("numbers", "dates", "text") if content in holders]
    if len(lacking) > len(sites):
        return f"only {listing(list(sites), 3)} had it"
    if len(contents) > 1:
        first, second = (f"{content} at {listing(holders[content], 3)}" for content in contents[:2])
        raise InputError(
            f"Column {name!r} holds {first} but {second}. Write it the same way everywhere, or list it in "
            "task.categorical or task.ignore."
        )
    if withheld := next(filter(None, (column.withheld for column in sites.values())), None):
        return withheld
    if not contents and "yes or no" not in holders:
        return "it is empty"
    if lacking:
        raise InputError(
            f"Column {name!r} is missing at {listing(lacking)}, though {listing(list(sites), 3)} had it. "
            "Add or rename it there (its cells may be empty), or list it in task.ignore."
        )
    gaps = any(column.gaps for column in sites.values())
    if contents == ["text"]:
        counts: Counter[str] = Counter()
        for column in sites.values():
            counts.update(column.counts)
        categories = sorted(key for key, _ in counts.most_common(MAX_CATEGORIES))
        if categories:
            return Feature(name=name, content="text", categories=categories, gaps=gaps)
        return f"no value is on {min_rows} training rows of one site"
    moments = [column.moments for column in sites.values()]
    if scale := _scale(moments):
        return Feature(
            name=name, content="dates" if "dates" in contents else "numbers", scale=scale, gaps=gaps
        )
    return "it does not vary" if any(moments) else f"no site has {min_rows} training rows with a value"


def _scale(reported: Iterable[Moments | None]) -> Scale | None:
    """The mean and deviation of all the rows pooled, or None if they do not vary."""
    parts = [part for part in reported if part]
    if not parts:
        return None
    count = sum(part.count for part in parts)
    mean = math.fsum(part.count * part.mean for part in parts) / count
    variance = math.fsum(part.count * (part.variance + (part.mean - mean) ** 2) for part in parts) / count
    deviation = math.sqrt(variance)
    # A constant such as 0.1 leaves rounding error, which must not be blown up into a signal.
    return Scale(mean=mean, deviation=deviation) if deviation > 1e-13 * abs(mean) else None


def _gain(features: list[Feature], summaries: Iterable[Summary]) -> float:
    """What keeps the mean squared length of a row of inputs within `_POWER` at every site.

    The curvature of squared error is up to twice that length, and SGD diverges past 2 / curvature. So without
    this, the learning rate that suits five columns would blow up on thirty correlated ones.
    """
    longest = float(len(features))
    for summary in summaries:
        moments = {name_key(column.name): column.moments for column in summary.columns}
        power = 0.0
        for feature in features:
            own, scale = moments.get(name_key(feature.name)), feature.scale
            square = (
                (own.variance + (own.mean - scale.mean) ** 2) / scale.deviation**2 if own and scale else 1
            )
            power += min(square, MAX_DEVIATIONS**2)
        longest = max(longest, power)
    return math.sqrt(min(1, _POWER / longest))


def _classes(options: Options, summaries: Mapping[str, Summary]) -> list[str]:
    """The labels in the order of the model's outputs, or none for regression."""
    targets = {client: summary.target for client, summary in summaries.items()}
    if options.classes is not None:
        labels = list(map(label_text, options.classes))
    else:
        coded, worded = ([id for id, own in targets.items() if own.content == c] for c in ("numbers", "text"))
        if coded and worded:
            raise InputError(
                f"The target {options.target!r} holds numbers at {listing(coded, 3)} but text at "
                f"{listing(worded, 3)}. Use the same labels everywhere, or list them all in task.classes."
            )
        if any(target.labels is None for target in targets.values()):
            if options.kind == "auto" and _may_be_codes(summaries.values()):
                raise InputError(
                    f"The target {options.target!r} takes few whole values, so it could be class labels or a "
                    'quantity. Set task.kind to "classification" or "regression".'
                )
            return []
        labels = [label for target in targets.values() for label in target.labels or ()]
    spelled: dict[str, str] = {}
    for label in labels:
        spelled.setdefault(label_key(label), label)
    if not 2 <= len(spelled) <= MAX_CLASSES:
        raise InputError(
            f"The target {options.target!r} needs 2 to {MAX_CLASSES:,} labels, but has {len(spelled):,} "
            f"({listing(list(spelled.values()))}) at {listing(list(summaries), 3)}. Check task.target, or "
            "list every label in task.classes."
        )
    return [spelled[key] for key in (spelled if options.classes else sorted(spelled, key=_natural))]


def _may_be_codes(summaries: Iterable[Summary]) -> bool:
    rows = values = 0
    for summary in summaries:
        if summary.target.whole_values is None or summary.target.whole_values > 100:
            return False
        rows, values = rows + summary.rows, values + summary.target.whole_values
    return rows >= 4 * values


def _natural(key: str) -> tuple[float, str]:
    return (int(key) if re.fullmatch(r"-?\d{1,30}", key) else math.inf, key)
