"""Dates and times, as people write them. The machine's own time zone plays no part."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from math import isnan, nan
from typing import NamedTuple

DAY = 86_400
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_CLOCK = re.compile(
    r"(?:^|t|,? )(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    rf" ?({'|'.join(_ZONES)})? ?(?:([+-])(\d\d?):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b")
_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b")
_DIGITS_ONLY = re.compile(r"\d+([-/.])\d+\1\d+")
_WITH_MONTH_NAME = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]


class Time(NamedTuple):
    """What one cell says, in seconds since 1970, or since midnight if it has no date."""

    day_first: float = nan
    month_first: float = nan
    dated: bool = False
    zoned: bool = False


def parse_time(text: str) -> Time | None:
    """The text as a date, a time of day or both, or None."""
    text = " ".join(text[:80].lower().split())
    clock = _CLOCK.search(text)
    date = text[: clock.start()] if clock else text
    hours, minutes, seconds, half, zone, sign, zone_hours, zone_minutes = (
        clock.groups("") if clock else [""] * 8
    )
    day_first, month_first = _midnights(date) if date or not clock else (0, 0)
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours or 0)
    if (isnan(day_first) and isnan(month_first)) or (date and hour > 24):
        return None
    offset = _ZONES.get(zone, 0) * 60 + int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
    elapsed = (hour * 60 + int(minutes or 0) - offset) * 60 + float(seconds.replace(",", ".") or 0)
    return Time(day_first + elapsed, month_first + elapsed, bool(date), bool(zone or sign))


@lru_cache(maxsize=2**16)
def _midnights(date: str) -> tuple[float, float]:
    """The start of the day if the day comes first, and if the month does."""
    date = _SUFFIX.sub("", _WEEKDAY.sub("", date)).lstrip("., ")
    if _DIGITS_ONLY.fullmatch(date):
        return _midnight(date, ["%Y %m %d", "%d %m %Y"]), _midnight(date, ["%Y %m %d", "%m %d %Y"])
    named = _midnight(date, _WITH_MONTH_NAME)
    return named, named


def _midnight(date: str, formats: list[str]) -> float:
    words = " ".join(re.split("[-/., ]+", date))
    for format in [*formats, *(each.replace("%Y", "%y") for each in formats if each.endswith("%Y"))]:
        with suppress(ValueError):
            return (datetime.strptime(words, format) - datetime(1970, 1, 1)).total_seconds()
    return nan
