"""The server's merging of the sites' summaries."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fedtide.tables.words import SHORT_ANSWERS, label_key, label_text, name_key
from fedtide.tasks.table.encoding import MAX_DEVIATIONS
from fedtide.tasks.table.model import choose_regularisation, choose_size
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.outliers import check_sites
from fedtide.tasks.table.records import Agreement, ColumnSummary, Feature, Moments, Scale, Summary
from fedtide_proto.errors import InputError, listing, suggestion

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 200
MAX_CLASSES = 1000
_MAX_SQUARED_LENGTH = 4


def agree(options: Options, summaries: Mapping[str, Summary]) -> Agreement:
    columns: dict[str, dict[str, ColumnSummary]] = defaultdict(dict)
    for client, summary in summaries.items():
        for column in summary.columns:
            columns[name_key(column.name)][client] = column
    features, left_out = _features(options, columns, summaries.keys())
    classes = _classes(options, summaries)
    scale = None if classes else _scale(summary.target.moments for summary in summaries.values())
    if not classes and scale is None:
        raise InputError(
            f"The target {options.target!r} does not vary among the sites that have at least "
            f"{options.min_rows} rows. Check task.target, or lower task.min_rows."
        )
    signs = {
        feature.name: {client: own.percent for client, own in columns[name_key(feature.name)].items()}
        for feature in features
    } | {options.target: {client: summary.target.percent for client, summary in summaries.items()}}
    percentages = [name for name, sites in signs.items() if _in_percent(name, sites)]
    check_sites(options, features, summaries, regression=not classes)
    logger.info(
        "Predicting %r (%s) from %s.",
        options.target,
        f"classes {listing(classes)}" if classes else "a quantity",
        listing([feature.name for feature in features]),
    )
    gain = 1 if classes else _input_gain(features, summaries.values())
    model, hidden, regularisation = options.model, options.hidden, None
    if options.regularisation != 0:
        rows = sum(summary.rows for summary in summaries.values())
        width = choose_size(options, rows, len(features))
        model, hidden = ("mlp", width) if width else ("linear", hidden)
        regularisation = choose_regularisation(
            options.regularisation or 1, rows, len(features), len(classes), gain
        )
    return Agreement(
        table_format=1,
        target=options.target,
        classes=classes,
        target_scale=scale,
        features=features,
        percentages=percentages,
        input_gain=gain,
        left_out=left_out,
        model=model,
        hidden=hidden,
        regularisation=regularisation,
        **about_sites(options, summaries),
    )


def check_questions(options: Options, summaries: Mapping[str, Summary]) -> None:
    for client, summary in summaries.items():
        for key, value in options.question.items():
            if (theirs := summary.question.get(key)) != value:
                raise InputError(
                    f"task.{key} is {theirs!r} at {client} but {value!r} on the server. Make them the same."
                )


def about_sites(options: Options, summaries: Mapping[str, Summary]) -> dict[str, Any]:
    """The fields of an agreement on which the model does not depend."""
    evaluates = bool(options.test_file) or any(own.holds_out for own in summaries.values())
    if options.holdout_share and not evaluates:
        logger.warning(
            "This run will have no evaluation metrics: no site is large enough to hold out %d rows. Give a "
            "task.test_file, raise task.holdout, or lower task.min_rows if the sites may reveal more.",
            options.min_rows,
        )
    return {
        "spelling": options.spelling,
        "sites": list(summaries),
        "accept_outliers": list(options.named("accept_outliers")),
        "keep_best": "averaged_loss" if evaluates else None,
        "split": "hash",
        "group_column": options.group_column,
        "own_tests": options.own_tests or (None if options.test_file else False),
    }


def _features(
    options: Options, columns: Mapping[str, Mapping[str, ColumnSummary]], clients: Collection[str]
) -> tuple[list[Feature], dict[str, str]]:
    """The columns to learn from, and why each of the others is left out."""
    known = {
        *columns,
        *options.named("target"),
        *options.named("client_column"),
        *options.named("group_column"),
    }
    for option in "ignore", "categorical", "categories", "accept_outliers":
        for key, name in options.named(option).items():
            if key not in known and options.features is None:
                raise InputError(
                    f"task.{option} names {name!r}, which no site has. {suggestion(name, known)}"
                )

    declared = {name_key(name): list(map(str, own)) for name, own in (options.categories or {}).items()}
    features, left_out = [], {}
    for key, sites in sorted(columns.items()):
        name = next(iter(sites.values())).name
        lacking = [client for client in clients if client not in sites]
        feature = _feature(name, sites, lacking, declared.get(key, ()), options.min_rows)
        if isinstance(feature, Feature):
            features.append(feature)
        else:
            left_out[name] = feature
    ignored = options.named("ignore")
    reasons = [f"{name!r} ({reason})" for name, reason in left_out.items() if name_key(name) not in ignored]
    if not features:
        raise InputError(
            f"No column is left to learn from. Left out: {listing(reasons) or 'none'}. Name columns in "
            "task.features or task.categorical, or lower task.min_rows if the sites may reveal more."
        )
    if reasons:
        logger.warning("Columns left out: %s.", listing(reasons))
    return features, left_out


def _feature(
    name: str,
    sites: Mapping[str, ColumnSummary],
    lacking: list[str],
    declared: Collection[str],
    min_rows: int,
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
    if declared:
        return Feature(name=name, content="text", categories=sorted(set(map(label_key, declared))), gaps=gaps)
    if contents == ["text"]:
        merged = _short_keys({key for client in holders["text"] for key in sites[client].counts})
        counts: Counter[str] = Counter()
        for column in sites.values():
            for key, count in column.counts.items():
                counts[merged.get(key, key)] += count
        categories = sorted(key for key, _ in counts.most_common(MAX_CATEGORIES))
        if categories:
            return Feature(name=name, content="text", categories=categories, gaps=gaps)
        return (
            f"no value is on {min_rows} rows of one site: list its values in task.categories, "
            "or lower task.min_rows"
        )
    moments = [column.moments for column in sites.values()]
    scale = _scale(moments)
    if not scale and any(column.zero_and_one for column in sites.values()):
        scale = Scale(mean=next((own.mean for own in moments if own), 0.5), deviation=0.5)
    if scale:
        return Feature(
            name=name, content="dates" if "dates" in contents else "numbers", scale=scale, gaps=gaps
        )
    if any(moments):
        return f"it is constant, or at each site fewer rows differ than task.min_rows = {min_rows}"
    return "no site has enough rows with a value: lower task.min_rows"


def _short_keys(others: Collection[str]) -> dict[str, str]:
    """Map Y and N to the yes and no among the keys `others`, unless `others` also has a Y or N."""
    return {short: key for short, key in SHORT_ANSWERS.items() if key in others and short not in others}


def _in_percent(name: str, sites: Mapping[str, bool | None]) -> bool:
    signed, plain = ([client for client, own in sites.items() if own is sign] for sign in (True, False))
    if signed and plain:
        raise InputError(
            f"Column {name!r} has a % sign at {listing(signed, 3)} but none at {listing(plain, 3)}, and 95% "
            "is read as 0.95. Write it the same way everywhere."
        )
    return bool(signed)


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


def _input_gain(features: list[Feature], summaries: Iterable[Summary]) -> float:
    """The factor on the inputs that keeps a row's mean squared length within the limit at every site.

    The curvature of squared error is up to twice that length, and SGD diverges past 2 / curvature. So without
    this, the learning rate that suits five columns would blow up on thirty correlated ones.
    """
    longest = float(len(features))
    for summary in summaries:
        moments = {name_key(column.name): column.moments for column in summary.columns}
        squared_length = 0.0
        for feature in features:
            own, scale = moments.get(name_key(feature.name)), feature.scale
            square = (
                (own.variance + (own.mean - scale.mean) ** 2) / scale.deviation**2 if own and scale else 1
            )
            squared_length += min(square, MAX_DEVIATIONS**2)
        longest = max(longest, squared_length)
    return math.sqrt(min(1, _MAX_SQUARED_LENGTH / longest))


def _classes(options: Options, summaries: Mapping[str, Summary]) -> list[str]:
    """The labels in the order of the model's outputs, or none for regression."""
    targets = {client: summary.target for client, summary in summaries.items()}
    merged: dict[str, str] = {}
    if options.classes is not None:
        labels = list(map(label_text, options.labels))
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
        keys = {client: set(map(label_key, target.labels or ())) for client, target in targets.items()}
        others = {key for client in keys if targets[client].content != "yes or no" for key in keys[client]}
        merged = SHORT_ANSWERS if others <= {"0", "1"} else _short_keys(others)
        if apart := _disjoint_sites({id: {merged.get(key, key) for key in own} for id, own in keys.items()}):
            first, second = (f"{listing(targets[client].labels or [], 4)} at {client}" for client in apart)
            raise InputError(
                f"The target {options.target!r} holds {first} but {second}. If those mean the same, spell "
                "them alike. If all are different classes, list every label in task.classes."
            )
    spelled: dict[str, str] = {}
    for label in labels:
        key = label_key(label)
        spelled.setdefault(merged.get(key, key), label)
    if not 2 <= len(spelled) <= MAX_CLASSES:
        raise InputError(
            f"The target {options.target!r} needs 2 to {MAX_CLASSES:,} labels, but has {len(spelled):,} "
            f"({listing(list(spelled.values()))}) at {listing(list(summaries), 3)}. Check task.target, or "
            "list every label in task.classes."
        )
    return [spelled[key] for key in (spelled if options.classes else sorted(spelled, key=_natural))]


def _disjoint_sites(labels: Mapping[str, set[str]]) -> tuple[str, str] | None:
    """Two sites with several labels each, which no chain of shared labels connects."""
    rest = {client: own for client, own in labels.items() if len(own) > 1}
    if not rest:
        return None
    first = next(iter(rest))
    reached = set(rest.pop(first))
    while joined := [client for client, own in rest.items() if own & reached]:
        reached.update(*map(rest.pop, joined))
    return (first, next(iter(rest))) if rest else None


def _may_be_codes(summaries: Iterable[Summary]) -> bool:
    rows = values = 0
    for summary in summaries:
        if summary.target.whole_values is None or summary.target.whole_values > 100:
            return False
        rows, values = rows + summary.rows, values + summary.target.whole_values
    return rows >= 4 * values


def _natural(key: str) -> tuple[float, str]:
    return (int(key) if re.fullmatch(r"-?\d{1,30}", key) else math.inf, key)
