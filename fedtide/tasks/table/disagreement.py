"""Finds sites whose codes, constant columns or labels mean something else than at the other sites.

Sites may differ in how common any value is. So a site is named only for what no base rate explains: values
that replace the usual ones, a column that has stopped varying, or a relation that is reversed.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from fedtide.tables.column import Floats, Mask
from fedtide.tables.words import name_key
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.records import Profile, Summary
from fedtide_client.task import Json
from fedtide_proto.errors import listing

FALSE_ALARMS = 0.005
"""About the chance that a run names a site for its labels, if they are related to nothing anywhere."""
CLEAR = 3.0
"""Standard errors beyond which a difference is not taken for chance."""
STRONG = 0.4
"""A difference between two labels, in standard deviations, that other patients hardly reverse."""
CORRELATION = 0.3
"""What is assumed between any two columns, since no site tells it."""
EXPECTED_OTHERS = 12
"""A constant column is named if the other sites' rates predict this many rows with another value."""
TIE = 0.5
"""Each site has a vote of up to 1 on which way round is right. Under this margin, both sides are named."""
COMPARED_LABELS = 10


class Disagreement(NamedTuple):
    kind: Literal["codes", "constant", "labels"]
    sites: list[str]
    column: str
    """Its key."""
    finding: str
    """It follows the column's name."""


def disagreements(options: Options, summaries: Mapping[str, Summary]) -> list[Json]:
    """The entries of warnings.json."""
    profiles = {id: own.profile for id, own in summaries.items() if own.profile}
    columns = {
        name_key(column.name): column for own in reversed([*summaries.values()]) for column in own.columns
    }
    target, found = name_key(options.target), list[Disagreement]()
    for key in (*columns, *([] if options.classes else [target])):
        counts = pd.DataFrame.from_dict(
            {id: own.codes[key] for id, own in profiles.items() if own.codes.get(key)}, orient="index"
        ).fillna(0)
        constant = [] if key == target else list(_constant(key, counts, summaries))
        found += constant
        counts = counts.drop([id for own in constant for id in own.sites])
        # Otherwise it is a measurement with few values at some sites, or a property of each site.
        measured = sum(key not in own.codes for own in profiles.values())
        if len(counts) > max(1, measured) and (counts > 0).sum(axis=1).median() > 1:
            found += _other_codes(key, counts, options.min_rows, is_target=key == target)
    miscoded = {(id, own.column) for own in found for id in own.sites}
    found += _relations(target, profiles, miscoded)

    names = {key: column.name for key, column in columns.items()} | {target: options.target}
    return [
        {
            "kind": own.kind,
            "sites": own.sites,
            "column": names[own.column],
            "message": f"{'The target' if own.column == target else 'Column'} {names[own.column]!r} "
            f"{own.finding} If the difference is real, list {names[own.column]!r} in task.accept_outliers.",
        }
        for own in found
        if own.column in names and own.column not in options.named("accept_outliers")
    ]


def _constant(key: str, counts: pd.DataFrame, summaries: Mapping[str, Summary]) -> Iterator[Disagreement]:
    constant = [id for id in counts.index if (own := summaries[id].profile) and key in own.constant]
    if not constant:
        return
    columns = {
        id: each for id, own in summaries.items() for each in own.columns if name_key(each.name) == key
    }
    varying = [id for id, own in columns.items() if id not in constant and (own.moments or own.counts)]
    # Whole sites often share a category, as they do a diagnosis. A number is more likely a filler.
    if not varying or len(constant) > (1 if columns[varying[0]].content == "text" else len(varying)):
        return

    def differing(id: str, code: str) -> float:
        """The share of the site's rows that have another value."""
        if id in counts.index:
            return float(1 - counts[code][id] / counts.T[id].sum())
        moments = columns[id].moments  # Measurements can be mostly 0, so this is Cantelli's bound for that.
        return moments.mean**2 / (moments.variance + moments.mean**2 or 1) if moments and code == "0" else 0.5

    by_value: dict[str, list[str]] = {}
    for id in constant:
        by_value.setdefault(str(counts.loc[id].idxmax()), []).append(id)
    for code, ids in by_value.items():
        usual = np.quantile([differing(id, code) for id in varying], 0.5, method="lower")
        if named := [id for id in ids if usual * counts[code][id] >= EXPECTED_OTHERS]:
            yield Disagreement(
                "constant",
                named,
                key,
                f"is always {code} at {listing(named)}, but varies at {listing(varying, 3)}. If it was not "
                "measured there, empty its cells.",
            )


def _other_codes(key: str, counts: pd.DataFrame, min_rows: int, is_target: bool) -> Iterator[Disagreement]:
    """A site that has a code of its own and lacks a usual one, or whose own is far outside the usual ones."""
    ids, codes, has = counts.index.to_numpy(), counts.columns.to_numpy(), counts.to_numpy() > 0
    sizes, majority = counts.to_numpy().sum(1), (len(ids) - 1) // 2 + 1
    # Sites often lack some labels, so only where most have the same ones is another set a sign of anything.
    if is_target and np.unique(has, axis=0, return_counts=True)[1].max() < majority:
        return
    shares, without = counts.to_numpy() / sizes[:, None], (~has).sum(0)
    usual = np.sort(shares, 0)[-majority]
    lacks = ~has & _would_show(usual, sizes[:, None], min_rows - 1)
    numbers = pd.to_numeric(codes, errors="coerce").astype(float)
    known = numbers[usual > 0]
    # Such as -9 or 99 for a missing value. A count that is merely higher at one site stays under 9.
    apart = np.abs(numbers[:, None] - known).min(1) > max(2, np.ptp(known)) if len(known) else False
    far = apart & ((numbers < 0) | (numbers >= 9))
    # A shifted scale may have few rows at its new end, while a rare word is often just rare.
    missed = _would_show(shares, sizes @ ~has, without * (min_rows - 1)) | (
        without == len(ids) - 1
    ) & ~np.isnan(numbers)
    own = has & (without >= (len(ids) - 1 if is_target else majority)) & missed
    by_codes: dict[tuple[str, ...], list[str]] = {}
    for at in np.flatnonzero(own.any(1)):
        beside_usual = has[has[:, lacks[at]].any(1)].any(0)  # Such a code does not stand in for a usual one.
        if (own[at] & (far | (lacks[at].any() & ~beside_usual))).any():
            by_codes.setdefault(tuple(sorted(codes[has[at]])), []).append(ids[at])
    tied = len(by_codes) == 2 and sum(map(len, by_codes.values())) == len(ids)
    for held, named in list(by_codes.items())[tied:]:
        rest = ~np.isin(ids, named)
        yield Disagreement(
            "labels" if is_target else "codes",
            list(ids) if tied else named,
            key,
            f"has the values {listing(held)} at {listing(named)}, but "
            f"{listing(sorted(codes[(usual > 0) & has[rest].any(0)]))} at {listing(list(ids[rest]), 3)}. "
            "Use the same codes everywhere.",
        )


def _would_show(share: Floats, rows: Floats, unseen: Floats | int) -> Mask:
    """Whether a code with this share would clearly be on more of so many rows than can go `unseen`."""
    return np.asarray(share * rows - CLEAR * np.sqrt(share * (1 - share) * rows) > unseen)


def _relations(
    target: str, profiles: Mapping[str, Profile], miscoded: set[tuple[str, str]]
) -> Iterator[Disagreement]:
    """Compare how two labels differ in each column, which does not depend on how common either is."""
    sizes = pd.DataFrame.from_dict(
        {id: {label: part.size for label, part in own.labels.items()} for id, own in profiles.items()},
        orient="index",
    )
    means = {
        label: pd.DataFrame.from_dict(
            {
                id: {
                    (column, code): mean
                    for column, scores in own.labels[label].means.items()
                    for code, mean in scores.items()
                    if (id, column) not in miscoded
                }
                for id, own in profiles.items()
                if label in own.labels
            },
            orient="index",
        )
        for label in sizes.sum().nlargest(COMPARED_LABELS).index
    }
    pairs, named = list(combinations(means, 2)), {id for id, column in miscoded if column == target}
    for first, second in pairs:
        if means[first].empty or means[second].empty:
            continue
        effects = (
            (means[first] - means[second]).dropna(how="all").drop(list(named), errors="ignore").fillna(0)
        )
        if len(effects) < 2:
            continue
        weights = (1 / sizes[first] + 1 / sizes[second])[effects.index] ** -0.5
        limit = -NormalDist().inv_cdf(FALSE_ALARMS / len(effects) / len(pairs))
        scores = effects.mul(weights, axis=0)
        between = "its low and high values" if {first, second} == {"low", "high"} else f"{first} and {second}"
        found = [*_reversed(target, between, scores, limit)]
        if len(pairs) == 1:
            rest = scores.drop([id for own in found for id in own.sites])
            found += [
                *_unrelated(target, rest, weights[rest.index], limit),
                *_swapped(rest, weights[rest.index], limit),
            ]
        named.update(id for own in found for id in own.sites)
        yield from found


def _reversed(target: str, between: str, scores: pd.DataFrame, limit: float) -> Iterator[Disagreement]:
    """`scores` has, by site and column, the difference between two labels in standard errors."""
    z, ids = scores.to_numpy(), scores.index
    # The leading direction is the same whichever sites are inverted. The sites then vote on its sign.
    direction = np.linalg.svd(z / np.sqrt(np.linalg.norm(z, axis=1, keepdims=True) + 1), full_matrices=False)[
        2
    ][0]
    votes = (_along(z, direction) / limit).clip(-1, 1)
    most = votes * (votes.sum() or 1) > 0
    usual = z[most].sum(0) / math.sqrt(most.sum() or 1)
    against = ~most & (_along(z, usual * (np.abs(usual) > 2)) < -limit)
    if np.abs(usual).max() < limit or not against.any():
        return
    tied = abs(votes.sum()) < TIE
    yield Disagreement(
        "labels",
        list(ids[against | (most & tied)]),
        target,
        f"seems inverted at {listing(list(ids[against]))}{', or else at the others' if tied else ''}: the "
        f"columns tell {between} apart the other way round than at {listing(list(ids[most]), 3)}. Check what "
        "each label means there.",
    )


def _unrelated(target: str, scores: pd.DataFrame, weights: pd.Series, limit: float) -> Iterator[Disagreement]:
    """Sites at which no column tells the labels apart, though the other sites' differences would."""
    z = scores.to_numpy()
    blind = np.abs(z).max(1) < limit + 0.5
    if blind.all():
        return
    effects = np.median(z[~blind] / weights.to_numpy()[~blind, None], 0)
    expected = _along(np.outer(weights, effects) * (z != 0), effects)
    if named := list(scores.index[blind & (expected > 2 * limit) & (_along(z, effects) < expected / 4)]):
        yield Disagreement(
            "labels",
            named,
            target,
            f"is related to no column at {listing(named)}, unlike at "
            f"{listing(list(scores.index[~blind]), 3)}. Check that each label stands in the right row.",
        )


def _swapped(scores: pd.DataFrame, weights: pd.Series, limit: float) -> Iterator[Disagreement]:
    """Columns in which a code goes strongly with one label at some sites, and with the other at the rest."""
    seen, inputs = set(), scores.columns.to_numpy()
    for (column, code), z in zip(inputs, scores.to_numpy().T, strict=True):
        votes = (z / limit).clip(-1, 1).sum()
        strong = (np.abs(z) > limit) & (np.abs(z) > STRONG * weights.to_numpy())
        fewer, more = (list(scores.index[strong & (sign * z * (votes or 1) > 0)]) for sign in (-1, 1))
        if code and fewer and more and column not in seen:
            seen.add(column)
            yield Disagreement(
                "codes",
                fewer + more if abs(votes) < TIE else fewer,
                column,
                f"may have swapped codes: {code} goes with one label at {listing(fewer)}, but with the other "
                f"at {listing(more, 3)}. Check what each code means.",
            )


def _along(z: Floats, direction: Floats) -> Floats:
    """Each site's standard score in this direction, over the columns that it has."""
    weights = np.abs(direction) * (z != 0)
    variance = CORRELATION * weights.sum(1) ** 2 + (1 - CORRELATION) * (weights**2).sum(1)
    return np.asarray(z @ direction / np.sqrt(np.where(variance, variance, 1)))
