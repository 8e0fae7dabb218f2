"""Dates and times of day without separators, such as 20240130 and 0800, which also look like seconds."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from fedtide.tables.column import Column
from fedtide.tables.words import BLANK

logger = logging.getLogger(__name__)

_SAMPLE = 2_000
"""Distinct texts, which is more than a day has minutes."""
_DAY, _MONTH, _HOUR = r"(0[1-9]|[12]\d|3[01])", "(0[1-9]|1[0-2])", r"([01]\d|2[0-4])"
_FULL_DATE = re.compile(
    rf"(19\d\d|20\d\d){_MONTH}{_DAY}(?:[T _-]?{_HOUR}:?(\d\d):?(\d\d)?( ?[A-Z+-].*)?)?(?:\.0+)?"
)
# 2024013008 is also a Unix time, and the order of the parts in 240130 or 01022024 is a guess.
_DOUBTFUL_DATE = re.compile(
    rf"20[0-3]\d{_MONTH}{_DAY}{_HOUR}|\d\d{_MONTH}{_DAY}|({_DAY}{_MONTH}|{_MONTH}{_DAY})(20)?[0-3]\d"
    rf"|[1-9]{_DAY}20[0-3]\d"  # A spreadsheet drops the leading zero.
)
_CLOCK = re.compile(rf"([1-9]|{_HOUR})([0-5]\d){{1,2}}")


def expand_dates(column: Column) -> Column:
    """Rewrite a column of dates such as 20240130 or 20240130T0800 with separators. Leave any other as is."""

    def expanded(text: str) -> str:
        if not (match := _FULL_DATE.fullmatch(text)):
            return text
        year, month, day, hour, minute, second, zone = match.groups("")
        return f"{year}-{month}-{day}" + (f" {hour}:{minute}:{second or '00'}{zone}" if hour else "")

    if not _mostly_match(_FULL_DATE, _sample([column])):
        return column
    return column.with_cells(np.array(list(map(expanded, column.texts)), object)[column.codes])


def check_seconds(columns: Sequence[Column]) -> None:
    """Refuse numbers that are more likely dates or times of day, and warn of those that could be."""
    texts = _sample(columns)
    if not texts:
        return
    name = "client/seconds" if columns[0].table.in_header else f"{columns[0].name or 'time'} (s)"
    remedy = f'If the times are seconds, put the unit in each time column\'s name, as in "{name}".'
    doubtful, problem = set[str](), ""
    if _mostly_match(_CLOCK, texts):
        doubtful = {text for text in texts if text.startswith("0") and _CLOCK.fullmatch(text)}
        problem = "looks like a time of day without a colon. Write times of day as 08:00."
    if not doubtful and _mostly_match(_DOUBTFUL_DATE, texts):
        doubtful = set(filter(_DOUBTFUL_DATE.fullmatch, texts))
        problem = "looks like a date without separators. Write dates as 2024-01-31 or 2024-01-31 08:00."
    for column in columns if doubtful else ():
        column.refuse(column.among(doubtful), f"{problem} {remedy}")

    # A spreadsheet saves 0800 as 800. Seconds usually begin near 0, and times of day only for a whole day.
    if all(text.isdecimal() and len(text) <= 6 for text in texts):
        numbers = sorted(map(int, texts))
        hour = 100 if numbers[-1] <= 2400 else 10_000
        valid = all(n <= 24 * hour and n % 100 < 60 and n // 100 % 100 < 60 for n in numbers)
        if valid and (numbers[0] >= hour or numbers[-1] >= 23 * hour):
            logger.warning(
                "%s: the times %d to %d are not read as times of day, because they have no colon. "
                "Write times of day as 08:00. %s",
                *(columns[0].table.source, numbers[0], numbers[-1], remedy),
            )


def _sample(columns: Sequence[Column]) -> list[str]:
    return [text for column in columns for text in column.texts[:_SAMPLE] if text.lower() not in BLANK]


def _mostly_match(pattern: re.Pattern[str], texts: Sequence[str]) -> bool:
    """Two thirds are enough, so that one mistyped date does not turn all of them into seconds."""
    return 3 * sum(bool(pattern.fullmatch(text)) for text in texts) >= 2 * len(texts) > 0
