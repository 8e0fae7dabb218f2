"""Dates and times, however they are spelled. The machine's own zone and language play no part."""

import re
from collections.abc import Sequence
from datetime import date
from math import isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide.tables.sheet import Column

DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATES = [
    re.compile(_WEEKDAY + pattern + r"(?:$|t|,? )")
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<day>\d\d?)(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_YEAR}",
        rf"{_DAY}[ -]{_MONTH},?[ -]{_YEAR}",
        rf"{_MONTH} {_DAY},? {_YEAR}",
    )
]
_CLOCK = re.compile(
    r"(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    rf" ?({'|'.join(_ZONES)})? ?(?:([+-])(\d\d?):?(\d\d)?)?"
)


class Moment(NamedTuple):
    """What one cell says."""

    days: tuple[float, float] | None
    """Days since 1970 if the day comes first, and if the month does, or NaN. None for a time of day alone."""
    seconds: float
    """Since midnight, less the zone's offset."""
    zoned: bool
    dotted: bool


def moment(text: str) -> Moment | None:
    """None if the text is no date or time."""
    text = " ".join(text[:80].lower().split())
    days, dotted = None, False
    if found := next(filter(None, (pattern.match(text) for pattern in _DATES)), None):
        year, day = int(found["year"]), int(found["day"])
        if len(found["year"]) == 2:
            year += 2000 if year < 69 else 1900
        month = int(found["month"]) if found["month"].isdigit() else _MONTHS.index(found["month"]) + 1
        mark = found.groupdict().get("mark")
        as_read = _days(year, month, day)
        days, dotted = (as_read, _days(year, day, month) if mark else as_read), mark == "."
        text = text[found.end() :]
        if all(map(isnan, days)):
            return None
        if not text:
            return Moment(days, 0, False, dotted)
    if not (clock := _CLOCK.fullmatch(text)):
        return None
    hours, minutes, seconds, half, zone, sign, zone_hours, zone_minutes = clock.groups("")
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
    if days and int(hours) > 24:
        return None
    offset = _ZONES.get(zone, 0) * 60 + int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
    total = (hour * 60 + int(minutes) - offset) * 60 + float(seconds.replace(",", ".") or 0)
    return Moment(days, total, bool(zone or sign), dotted)


def _days(year: int, month: int, day: int) -> float:
    try:
        return date(year, month, day).toordinal() - _EPOCH
    except ValueError:
        return np.nan


def seconds(
    columns: Sequence[Column],
    blank: frozenset[str],
    cure: str,
    *,
    day_first: bool | None = None,
    durations: bool = False,
) -> list[NDArray[np.float64]]:
    """For each column, each distinct text's seconds since 1970, or NaN for the `blank` words.

    The columns share one order of day and month. `durations` says that only differences matter: then the
    order is of no account within a single day, but times with and without a zone cannot be compared.
    """
    parsed = [_fields(column, blank, cure) for column in columns]
    by_day, by_month, clock, zoned, dotted, dated = np.concatenate(parsed, axis=1)
    present = ~np.isnan(clock)
    ends = np.cumsum([len(column.distinct) for column in columns])[:-1]

    def refuse(wrong: NDArray[np.bool_], problem: str) -> None:
        for column, part in zip(columns, np.split(wrong & present, ends), strict=True):
            column.refuse(part, problem)

    if (dated == 1).any():
        refuse(dated == 0, "has no date, though other times do. Give it one.")
    if durations and (zoned == 1).any():
        refuse(zoned == 0, "has no zone, though other times do. Give it one, as in 2024-03-01T08:00+01:00.")
    day_fits, month_fits = (not np.isnan(days[present]).any() for days in (by_day, by_month))
    if not (day_fits or month_fits):
        refuse(np.isnan(by_day), "has the month first, but other dates have the day first. Write 2024-01-31.")
    if day_fits != month_fits:
        day_first = day_fits
    elif day_first is None:
        day_first = True
        if not (durations and len(np.unique(by_day[present])) == 1):
            refuse((by_day != by_month) & (dotted == 0), f"may have the day or the month first. {cure}")
    return np.split((by_day if day_first else by_month) * DAY + clock, ends)


def _fields(column: Column, blank: frozenset[str], cure: str) -> NDArray[np.float64]:
    fields = np.full((len(column.distinct), 6), np.nan)
    present = ~column.among(blank)
    for at in np.flatnonzero(present):
        if found := moment(column.texts[at]):
            fields[at] = *(found.days or (0, 0)), found.seconds, found.zoned, found.dotted, bool(found.days)
    column.refuse(present & np.isnan(fields[:, 2]), f"is not a date or time. {cure}")
    return fields.T
