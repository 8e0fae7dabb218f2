"""Shortens names and lists so that those which differ still look different."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, zip_longest

GAP = "…"
TICK_LENGTH = 14
MOST_DIFFERENCES = 50


def short_names(names: Sequence[str], most: int) -> list[str]:
    """Names of about `most` characters at most, each with the parts that tell it from the others."""
    pieces = [re.findall(r"\d{1,6}|[^\W\d_]{1,8}|.", name, re.DOTALL) for name in names]
    short = [
        name if len(name) <= most else _keep(own, differing, most, "")
        for name, own, differing in zip(names, pieces, _differing(pieces), strict=True)
    ]
    return short if len(set(short)) == len(set(names)) else list(names)


def short_lists(lists: Sequence[Sequence[str]], most: int) -> list[str]:
    """A list that is too long has its repeats counted, or else keeps each value in which the lists differ."""
    if all(len(", ".join(own)) <= most for own in lists):
        return [", ".join(own) for own in lists]
    repeats = [[(item, len(list(same))) for item, same in groupby(own)] for own in lists]
    if all(len(own) <= MOST_DIFFERENCES for own in repeats):
        return [", ".join(item + f" × {times:,}" * (times > 1) for item, times in own) for own in repeats]
    places = [place for place, items in enumerate(zip_longest(*lists)) if len(set(items)) > 1]
    differ = f", and the runs differ in {len(places):,}" if places else ""
    return [
        _keep(own, first | {place for place in places[:MOST_DIFFERENCES] if place < len(own)}, most, ", ")
        + f" ({len(own):,} values{differ})"
        for own, first in zip(lists, _differing(lists), strict=True)
    ]


def _differing(sequences: Sequence[Sequence[str]]) -> list[set[int]]:
    """For each sequence, the places at which it first differs from some other one."""
    places: list[set[int]] = [set() for _ in sequences]
    groups = [(list(range(len(sequences))), 0)]
    while groups:
        members, place = groups.pop()
        by_item = defaultdict(list)
        for member in members:
            by_item[sequences[member][place] if place < len(sequences[member]) else None].append(member)
        for item, alike in by_item.items():
            if len(by_item) > 1:
                for member in alike:
                    places[member].add(place if item is not None else place - 1)
            if item is not None and len(alike) > 1:
                groups.append((alike, place + 1))
    return places


def _keep(sequence: Sequence[str], kept: set[int], most: int, separator: str) -> str:
    def joined(places: set[int]) -> str:
        parts, expected = [], 0
        for place in sorted(places):
            parts += [GAP] * (place > expected) + [sequence[place]]
            expected = place + 1
        return separator.join(parts + [GAP] * (expected < len(sequence)))

    kept = kept - {-1}
    # What lies between and just after the differences usually belongs to them, as in "…europe-01".
    for wanted in range(min(kept, default=len(sequence)), len(sequence)), range(len(sequence)):
        for place in wanted:
            if len(joined(kept | {place})) > most:
                break
            kept = kept | {place}
    return joined(kept)
