"""A trace file of either form, as the intervals during which each client is online."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedtide.tables.column import Column, Floats, Mask, Spelling, timestamps
from fedtide.tables.escaping import unescape_cell
from fedtide.tables.files import read_table
from fedtide.tables.ids import normal_id
from fedtide.tables.numbers import is_number
from fedtide.tables.times import DAY, Time, parse_time
from fedtide.tables.words import BLANK, NO, YES, name_key
from fedtide.trace.compact_times import check_seconds, expand_dates
from fedtide.trace.timeline import TICKS, Intervals
from fedtide_proto.errors import InputError, listing

logger = logging.getLogger(__name__)

_CLIENT = ["client", "device", "site", "node", "user"]
_CLIENT += [*(f"{word}{tail}" for word in _CLIENT for tail in (" id", "id", " name")), "id", "name"]
_START = ["start", "start time", "started", "started at", "begin", "from", "online from"]
_END = ["end", "end time", "ended", "ended at", "stop", "to", "until", "online until"]
_STATE = ["online", "available", "state", "status"]
_TIME = ["time", "timestamp", "datetime", "date time", "date", "seconds", "t", "round", "hour", "minute"]
_UNITS = {"ms|milliseconds?": 1e-3, "s|secs?|seconds?": 1, "mins?|minutes?": 60, "h|hours?": 3600}
_UNITS |= {"(?<!of )days?": DAY}
_UNIT = re.compile(rf"\b(?:{'|'.join(f'({words})' for words in _UNITS)})[)\]]?$")
_TIME_STEP = re.compile(r"(t|r|h|time|round|step|slot|minute|hour|day|week)[ =-]?\d+")
_ONLINE = YES | {"1", "y", "x", "on", "online", "up", "available"}
_OFFLINE = NO | {"0", "n", "off", "offline", "down", "unavailable"}
_NO_DECIMALS = re.compile(r"(?<=^[01])([.,]0+)?(e\+?0+)?$")
_DAY = re.compile(r"\b(date|(week)?day|dow)\b")
_ZONE = re.compile(r"\b(time ?zone|tz|utc offset)\b")
_REMARKS = re.compile(r"(note|remark|comment)s?|")
_FORMS = (
    "A trace has a time column and a 1/0 column per client, or a client column and a 1/0 column per time, "
    "or the columns client, start and end."
)
_TIME_ADVICE = "Write seconds throughout, or timestamps such as 2024-01-31 08:00 or 2024-01-31T08:00+01:00."


class TraceFile:
    """A file whose form and clients are known."""

    def __init__(self, path: Path) -> None:
        self.table = table = read_table(path, Spelling(), _TIME + _START)
        self.wide = not (self._find(_START) and self._find(_END))
        """Whether the file has a state for each client and time."""
        time = self._find(_TIME)
        self._first = time or self._find([""]) or table.columns[0]
        others = (column for column in table.columns if column is not self._first)
        self._states = [column for column in others if not _REMARKS.fullmatch(name_key(column.name))]
        self.transposed = self.wide and self._has_row_per_client(named_time=time is not None)
        if self.wide and not self.transposed:
            ids = [self._header_id(column) for column in self._states]
        else:
            column = self._first if self.wide else self._column(_CLIENT)
            ids = np.array(list(map(unescape_cell, column.ids())), object)[column.codes].tolist()
        if not self.wide:
            self._row_ids, distinct = pd.factorize(np.array(ids, object))
            ids = distinct.tolist()
        self.ids = tuple(ids)
        """Every spelling that occurs, in the file's order."""
        if not self.ids:
            raise InputError(f"{path} has no column for any client. {_FORMS}")

    def clients(self) -> tuple[str, ...]:
        """The ids, if they can serve as a roster."""
        seen: dict[str, str] = {}
        for client in self.ids:
            if (key := name_key(client)) in seen:
                raise InputError(
                    f"{self.table.source} has both {seen[key]!r} and {client!r}. If they are one client, "
                    "keep one column or spelling. If not, rename one or list both in clients.names."
                )
            seen[key] = client
        return self.ids

    def intervals(self, owners: dict[int, int], round_seconds: float) -> Intervals:
        """The intervals of a roster. `owners` maps an index in `ids` to an index in the roster."""
        return (self._wide if self.wide else self._long)(owners, round_seconds)

    def _has_row_per_client(self, named_time: bool) -> bool:
        """Whether the times are in the header. Raises if that is in doubt, or if the form is unknown."""
        source, first, names = self.table.source, self._first, [column.name for column in self._states]
        key = name_key(first.name)
        if is_number(key) or parse_time(key):
            raise InputError(f"{source} has no header: its first row begins with {first.name!r}. {_FORMS}")
        numbers = bool(names) and all(map(is_number, names))
        timestamps = bool(names) and all(map(parse_time, names))
        holds_ids = not any(is_number(text) or parse_time(text) for text in first.texts[:20])
        names_ids = re.split(r" ?[/\\] ?", key)[0].removesuffix("s") in _CLIENT  # Also "client/round".
        if timestamps or (numbers and (names_ids or (holds_ids and (named_time or not key)))):
            return True
        if numbers and holds_ids:
            raise InputError(
                f"{source} seems to have no header. If its first row holds the times and each other row is a "
                f'client, name the first column "client". {_FORMS}'
            )
        if names_ids or self._find(["client", "client id", "device", "device id"]):
            raise InputError(f"{source} has the columns {listing(self.table.names)}. {_FORMS}")
        steps = bool(names) and all(_TIME_STEP.fullmatch(name_key(name)) for name in names)
        if (numbers or steps) and not named_time and not _surely_times(first):
            raise InputError(
                f"{source} may have a row for each time ({len(names):,} clients) or a row for each client "
                f'({len(first.codes):,} clients). Name its first column "time" or "client".'
            )
        return False

    def _header_id(self, column: Column) -> str:
        try:
            return unescape_cell(normal_id(column.name))
        except ValueError as error:
            raise InputError(
                f"{self.table.source}, column {column.position + 1}: {column.name!r} {error}. Remove it."
            ) from None

    def _header_times(self) -> Column:
        """The header as a column. In "client/round" the second word gives the unit."""
        name = re.split(r"[/\\]", self._first.name)[-1].strip()
        times = pa.array([column.name for column in self._states], pa.large_string())
        numbers = np.array([column.position + 1 for column in self._states])
        return replace(
            self.table, names=(name,), rows=numbers, cells=lambda _: times, in_header=True
        ).columns[0]

    def _find(self, names: Iterable[str]) -> Column | None:
        """The column with the earliest of these names, which a unit may follow."""
        bare = [_UNIT.sub("", key).rstrip(" ([") or key for key in self.table.keys]
        return next((self.table.columns[bare.index(name)] for name in names if name in bare), None)

    def _column(self, names: Sequence[str]) -> Column:
        if not (column := self._find(names)):
            raise InputError(f"{self.table.source} has no column {names[0]!r}. {_FORMS}")
        return self.table[column.name]  # Refuses a name that two columns have.

    def _wide(self, owners: dict[int, int], round_seconds: float) -> Intervals:
        column = _expanded(self._header_times() if self.transposed else self._first)
        column.refuse(column.among(BLANK), "gives no time. Fill it in or delete the row.")
        ticks = _ticks([column], round_seconds)[0].astype(np.int64)
        first = parse_time(column.texts[0])
        if first and not first.dated:
            backwards = np.diff(ticks, prepend=0) < 0
            column.refuse(backwards, "is earlier than the time before it. Give the times their dates.")
        if self.transposed:
            states = _online(self._states).T[list(owners)]
        else:
            states = _online([self._states[index] for index in owners])
        times, rows, same_time = np.unique(ticks, return_index=True, return_inverse=True)
        if (clash := np.flatnonzero((states != states[:, rows[same_time]]).any(axis=0))).size:
            other = column.place(rows[same_time[clash[0]]])
            raise column.error(
                clash[0],
                f"is also the time of {other}, which says otherwise. "
                "Delete one. If the clocks went back, give each time its offset, as in 02:30+01:00.",
            )
        if len(times) < 2:
            raise InputError(
                f"{self.table.source} has one time only. Add a row, so that the trace has a length."
            )
        times = np.append(times, 2 * times[-1] - times[-2])
        client, edge = np.nonzero(np.diff(states[:, rows], prepend=False, append=False))
        clients = np.array(list(owners.values()), np.int64)
        return Intervals(clients[client[::2]], times[edge[::2]], times[edge[1::2]], int(times[-1]))

    def _long(self, owners: dict[int, int], round_seconds: float) -> Intervals:
        starts, ends = _expanded(self._column(_START)), _expanded(self._column(_END))
        days = self._find(["start date", "date", "day"]), self._find(["end date"])
        first_day, last_day = (_expanded(column) if column else None for column in days)
        for column in starts, ends:
            self._refuse_parts_of(column, first_day, last_day)
        overnight = _has_dates_for(starts, first_day) and not last_day
        starts, ends = _dated(starts, first_day), _dated(ends, last_day or first_day)
        start, end = _ticks([starts, ends], round_seconds)
        end[(end < start) & overnight] += DAY * TICKS
        start, end = np.array([start, end]) - np.nanmin([start, end])
        starts.refuse(np.isnan(start) & ~np.isnan(end), "gives no start. Fill it in or delete the row.")
        ends.refuse(end < start, "is before the start. Correct it, or give both times their dates and zones.")
        length = np.nanmax([start, end])
        is_open = np.isnan(end)
        end[is_open] = length
        client = np.array([owners.get(index, -1) for index in range(len(self.ids))])[self._row_ids]
        keep = (client >= 0) & (end > start)
        if self._find(_STATE):
            keep &= _online([self._column(_STATE)])[0]
        latest = pd.Series(start).groupby(self._row_ids).transform("max").to_numpy()
        if rows := list(map(str, self.table.rows[keep & is_open & (start < latest)])):
            logger.warning(
                "%s: row %s has no end, though its client has a later row. The client counts as online until "
                "the trace ends. If the end was lost, fill it in.",
                self.table.source,
                listing(rows),
            )
        return Intervals(client[keep], start[keep].astype(np.int64), end[keep].astype(np.int64), int(length))

    def _refuse_parts_of(self, times: Column, first_day: Column | None, last_day: Column | None) -> None:
        """Refuse a column that holds the day or the zone of the times, and that would be skipped."""
        parsed = next(filter(None, map(parse_time, times.texts[:20])), None)
        joined = [day.position for day in (first_day, last_day) if day and _has_dates_for(times, first_day)]
        for column, key in zip(self.table.columns, self.table.keys, strict=True):
            if len(column.texts) < 2 or column.position in (times.position, *joined):
                continue
            holds_day = not joined and (_DAY.search(key) or _holds_dates(_expanded(column)))
            lacks_zone = parsed and not parsed.zoned
            if (holds_day and _may_lack_day(times, parsed)) or (lacks_zone and _ZONE.search(key)):
                raise InputError(
                    f"{self.table.source}: the column {column.name!r} seems to hold a part of the times in "
                    f"{times.name!r}. Write each whole, as in 2024-01-31T08:00+01:00, or delete the column."
                )


def _names_unit(column: Column) -> bool:
    """Whether its name says what it counts. A column named "hour" or "day" may also hold 0800 or a date."""
    key = name_key(column.name)
    return key == "round" or bool(_UNIT.search(key) and not key.endswith(("hour", "day")))


def _may_lack_day(times: Column, first: Time | None) -> bool:
    """Numbers may count from each row's own midnight, and a night shift may then run past 24 hours."""
    if first:
        return not first.dated
    seconds = _counted_seconds(times, 1)
    return bool((seconds < 2 * DAY).any() and not (seconds >= 2 * DAY).any())


def _expanded(column: Column) -> Column:
    return column if _names_unit(column) else expand_dates(column)


def _dated(times: Column, days: Column | None) -> Column:
    """Times of day, joined to the dates in a column of their own."""
    if days is None or not _has_dates_for(times, days):
        return times
    day, time = (np.array(column.texts, object)[column.codes] for column in (days, times))
    return times.with_cells(np.where(times.among(BLANK), time, day + " " + time))


def _holds_dates(column: Column) -> bool:
    return any(time and time.dated for time in map(parse_time, column.texts[:20]))


def _has_dates_for(times: Column, days: Column | None) -> bool:
    is_clock = any(map(parse_time, times.texts[:20])) and not _holds_dates(times)
    return is_clock and days is not None and _holds_dates(days)


def _surely_times(column: Column) -> bool:
    """Whether the cells cannot be ids: they are timestamps, or go up from 0 in equal steps other than 1."""
    values = column.either_mark[0]
    steps = np.unique(np.diff(values).round(6))
    return bool(parse_time(column.texts[0])) or (values[0] == 0 and len(steps) == 1 and steps[0] != 1)


def _online(columns: Sequence[Column]) -> Mask:
    """Whether each cell says online, by column and row. Empty is offline only where nothing else says so."""
    words = [[_NO_DECIMALS.sub("", name_key(text)) for text in column.texts] for column in columns]
    explicit = not all(map(_OFFLINE.isdisjoint, words))
    online = np.empty((len(columns), len(columns[0].codes)), bool)
    for row, column, own in zip(online, columns, words, strict=True):
        row[:] = np.array([word in _ONLINE for word in own])[column.codes]
        unclear = np.array([word not in _OFFLINE and (explicit or word != "") for word in own])[column.codes]
        column.refuse(unclear & ~row, f"says neither online nor offline. Write 1 or 0. {_FORMS}")
    return online


def _ticks(columns: Sequence[Column], round_seconds: float) -> Floats:
    """Whole ticks since the earliest time in any of the columns, by column and row, or NaN for no time."""
    if any(parse_time(text) for column in columns for text in column.texts[:20]):
        seconds = timestamps(columns, BLANK, _TIME_ADVICE, elapsed=True)
    else:
        check_seconds([column for column in columns if not _names_unit(column)])
        seconds = np.array([_counted_seconds(column, round_seconds) for column in columns])
    if np.isnan(seconds).all():
        raise columns[0].error(0, f"gives no time, nor does any other row. {_TIME_ADVICE}")
    ticks = np.rint(seconds * TICKS)
    return ticks - float(np.nanmin(ticks))


def _counted_seconds(column: Column, round_seconds: float) -> Floats:
    values = column.numbers
    column.refuse(~np.isfinite(values) & ~column.among(BLANK), f"is not a time. {_TIME_ADVICE}")
    key = name_key(column.name)
    given = values[~np.isnan(values)]
    if unit := _UNIT.search(key):
        values = values * list(_UNITS.values())[(unit.lastindex or 0) - 1]
    elif key == "round":
        values = values * round_seconds
    elif len(given) and given.min() >= 36_526 and np.ptp(given) < 1000:
        # Spreadsheets count days from 1900, and a cell that has lost its date format shows that count.
        column.refuse(
            (values < 60_000) & ((values % 1 > 0) | ("date" in key)),
            "looks like a spreadsheet's count of days. Format the column as dates, or say what it counts "
            f'in its name: "{column.name} (days)" or "{column.name} (s)".',
        )
    column.refuse(
        np.abs(values) > 1e11,
        f'is too large for seconds. Name a column of milliseconds "{column.name} (ms)".',
    )
    return values
