"""Lists of clients as users write them: `3`, `0-49` or `oslo,lyon`."""

import re
from collections import Counter
from collections.abc import Sequence

from fedtide_proto.errors import InputError, listing, suggestion


def parse_ids(text: str, roster: Sequence[str], where: str) -> list[str]:
    known = dict.fromkeys(roster)
    ids = []
    for part in filter(None, map(str.strip, text.split(","))):
        span = re.fullmatch(r"(\d{1,9})\s*[-–]\s*(\d{1,9})", part)
        wanted = map(str, range(int(span[1]), int(span[2]) + 1)) if span and part not in known else [part]
        for id in wanted:
            if id not in known:
                numbered = roster[0] == "0" and roster[-1] == str(len(roster) - 1)
                hint = f"Its ids are 0 to {roster[-1]}." if numbered else suggestion(id, roster)
                raise InputError(f"{where}: the roster has no client {id!r}. {hint}")
            ids.append(id)
    if not ids:
        raise InputError(f"{where}: {text!r} names no client. Write 3, or 0-49, or oslo,lyon.")
    if twice := [id for id, times in Counter(ids).items() if times > 1]:
        raise InputError(f"{where}: client {listing(twice)} is named twice. Name each once.")
    return ids
