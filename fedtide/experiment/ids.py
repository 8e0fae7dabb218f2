"""Lists of clients as users write them: `3`, `0-49` or `oslo,lyon`."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from unicodedata import normalize

from fedtide.experiment.schema import MOST_CLIENTS
from fedtide_proto.errors import InputError, listing, suggestion


def parse_ids(text: str, roster: Sequence[str], where: str) -> list[str]:
    """Ids that must all be on the roster."""
    known = set(roster)
    ids = split_ids(text, where, known)
    if unknown := [id for id in ids if id not in known]:
        numbered = roster[0] == "0" and roster[-1] == str(len(roster) - 1)
        hint = f"Its ids are 0 to {roster[-1]}." if numbered else suggestion(unknown[0], roster)
        raise InputError(f"{where}: the roster has no client {unknown[0]!r}. {hint}")
    return ids


def split_ids(text: str, where: str, known: Container[str] = ()) -> list[str]:
    """A part such as `0-9` is a range, unless it is a `known` id."""
    ids: list[str] = []
    for part in filter(None, map(str.strip, normalize("NFC", text).split(","))):
        span = re.fullmatch(r"(\d{1,9})\s*[-–]\s*(\d{1,9})", part)
        numbers = range(int(span[1]), int(span[2]) + 1) if span and part not in known else None
        if numbers is not None and not numbers:
            raise InputError(f"{where}: the range {part!r} names no client. Write the smaller number first.")
        if len(ids) + len(numbers or ()) > MOST_CLIENTS:
            raise InputError(f"{where}: {text!r:.60} names over {MOST_CLIENTS:,} clients.")
        ids += [part] if numbers is None else map(str, numbers)
    if not ids:
        raise InputError(f"{where}: {text!r} names no client. Write 3, or 0-49, or oslo,lyon.")
    if twice := [id for id, times in Counter(ids).items() if times > 1]:
        raise InputError(f"{where}: client {listing(twice)} is named twice. Name each once.")
    return ids
