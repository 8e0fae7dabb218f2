"""Finds a site whose numbers lie far from the other sites' numbers, as they do in another unit."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median, median_low

import numpy as np

from fedtide.tables.column import Rows
from fedtide.tables.table import Table
from fedtide.tables.words import name_key
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.records import Agreement, ColumnSummary, Feature, Moments, Scale, Summary
from fedtide_proto.errors import InputError, listing

_FEWEST_ROWS = 5


def check_sites(
    options: Options, features: list[Feature], summaries: Mapping[str, Summary], regression: bool
) -> None:
    """Refuse the columns in which some site is far from the typical site."""
    by_key = {id: {name_key(column.name): column for column in own.columns} for id, own in summaries.items()}
    moments = (
        {options.target: {id: own.target.moments for id, own in summaries.items()}} if regression else {}
    )
    for feature in features:
        key = name_key(feature.name)
        if feature.content == "numbers" and not all(_is_flag(own[key]) for own in by_key.values()):
            moments[feature.name] = {id: own[key].moments for id, own in by_key.items()}
    given = {name: {id: own for id, own in sites.items() if own} for name, sites in moments.items()}
    usual = {name: found for name, sites in given.items() if (found := _usual(list(sites.values())))}
    # A different population shifts many of a site's columns, but a different unit shifts only one.
    distances: dict[str, list[float]] = defaultdict(list)
    for name, (scale, _) in usual.items():
        for id, own in given[name].items():
            distances[id].append(abs(own.mean - scale.mean) / scale.deviation)
    ordinary = {
        id
        for id, own in distances.items()
        if len(distances) > 3 and np.quantile(own, 0.75, method="lower") < 1
    }

    findings = {}
    for name, (scale, alike) in usual.items():
        far = {id: own for id, own in given[name].items() if _is_far(own, scale, alike, id in ordinary)}
        if far:
            means = listing([f"{own.mean:.4g} at {id}" for id, own in far.items()], 3)
            findings[name] = (
                f"Column {name!r} has a mean of {means}, but about {scale.mean:.4g} (standard deviation "
                f"{scale.deviation:.3g}) at {listing([id for id in given[name] if id not in far], 3)}."
            )
    _refuse(options, findings)


def check_rows(options: Options, agreement: Agreement, table: Table, rows: Rows) -> None:
    """Refuse a late site or a test file that is far from the sites that the run began with."""
    if agreement.sites and len(rows) >= _FEWEST_ROWS:  # An older agreement names no sites.
        _refuse(options, far_columns(agreement, table, rows, with_target=True))


def far_columns(agreement: Agreement, table: Table, rows: Rows, with_target: bool) -> dict[str, str]:
    """A sentence for each column in which these rows are far from the rows that the run began with."""
    scales = {feature.name: feature.scale for feature in agreement.features if feature.content == "numbers"}
    scales[agreement.target] = agreement.target_scale if with_target else None
    findings = {}
    for name, scale in scales.items():
        if scale is None or name_key(name) in agreement.accept_outliers:
            continue
        values = table[name].quantities[rows]
        values = values[~np.isnan(values)]
        if np.isin(values, [0, 1]).all():
            continue
        if _is_far(Moments(count=len(values), mean=values.mean(), variance=values.var()), scale):
            findings[name] = (
                f"{table.source}, column {name!r} is far from the values of this run's sites, whose mean is "
                f"{scale.mean:.4g} (standard deviation {scale.deviation:.3g})."
            )
    return findings


def _refuse(options: Options, findings: Mapping[str, str]) -> None:
    accepted = options.named("accept_outliers")
    names = [name for name in findings if name_key(name) not in accepted]
    if names:
        setting = json.dumps([*accepted.values(), *names], ensure_ascii=False)
        raise InputError(
            f"{' '.join(findings[name] for name in names[:5])} Check for other units, or for a code such as "
            f"-999 for a missing value. If the difference is real, set task.accept_outliers = {setting}."
        )


def _is_flag(column: ColumnSummary) -> bool:
    """Whether it has no value but 0 and 1, as far as the summary shows."""
    own = column.moments
    return column.zero_and_one or own is None or (own.variance == 0 and own.mean in (0, 1))


def _usual(sites: list[Moments]) -> tuple[Scale, bool] | None:
    """The typical site's mean and spread, and whether most sites have means of a similar size.

    These are medians, so that several sites with the same mistake cannot hide each other.
    """
    varying = [own for own in sites if own.variance]
    if 2 * len(varying) < len(sites) or not varying:  # A property of each site, such as its number of beds.
        return None
    centre = median_low(own.mean for own in varying)
    nearest = sorted(varying, key=lambda own: abs(own.mean - centre))[: (len(varying) + 1) // 2]
    within, between = math.sqrt(median(own.variance for own in nearest)), abs(nearest[-1].mean - centre)
    return Scale(mean=centre, deviation=math.hypot(within, 1.5 * between)), between <= abs(centre) / 2


def _is_far(own: Moments, usual: Scale, alike: bool = True, ordinary: bool = False) -> bool:
    """Whether values with these moments can hardly measure the same thing as the usual ones.

    `alike` says that most sites have means of a similar size, and `ordinary` that this site is one of at
    least four and resembles the others in most columns.
    """
    distance, deviation = abs(own.mean - usual.mean), math.sqrt(own.variance)
    if distance > 6 * (deviation + usual.deviation):  # The two ranges are far apart, as for °C and °F.
        return True
    # Another unit multiplies the mean and the deviation by one factor. Columns that are mostly 0, and sites
    # with few rows, can look like that by chance.
    sparse = deviation > 2 * abs(own.mean) or usual.deviation > 2 * abs(usual.mean)
    if sparse or not alike or deviation == 0 or distance < 4 * usual.deviation / math.sqrt(own.count):
        return False
    factors = abs(own.mean / usual.mean), deviation / usual.deviation
    if min(factors) > 7 or max(factors) < 1 / 7:
        return True
    # A small factor, as between pounds and kilograms, needs more evidence.
    return ordinary and distance > 4.5 * usual.deviation and max(factors) < 1.5 * min(factors)
