"""Shortens names and lists so that those which differ still look different."""

import re
from collections import defaultdict
from collections.abc import Sequence

GAP = "…"


def short_names(names: Sequence[str], most: int) -> list[str]:
    """Names of about `most` characters at most, each with the parts that tell it from the others."""
    pieces = [re.findall(r"\d{1,6}|[^\W\d_]{1,8}|.", name, re.DOTALL) for name in names]
    return shorten(pieces, most, "")


def shorten(sequences: Sequence[Sequence[str]], most: int, separator: str) -> list[str]:
    """Join each sequence. One that is too long keeps what differs, and then as much of its start as fits."""
    whole = [separator.join(sequence) for sequence in sequences]
    short = [
        text if len(text) <= most else _keep(sequence, differing, most, separator)
        for text, sequence, differing in zip(whole, sequences, _differing(sequences), strict=True)
    ]
    return short if len(set(short)) == len(set(whole)) else whole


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
