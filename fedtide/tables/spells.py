"""A trace file of either form, as the spells during which each client is online."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide.tables.escaping import unescape_cell
from fedtide.tables.files import read_sheet
from fedtide.tables.numbers import NO, YES, numbers
from fedtide.tables.sheet import BLANK, Column, name_key
from fedtide.tables.times import DAY, moment, seconds
from fedtide_proto.errors import InputError

TICKS = 1_000_000
"""In a second."""

_CLIENT = ["client", "device", "site", "node", "user"]
_CLIENT += [*(f"{word}{tail}" for word in _CLIENT for tail in (" id", "id", " name")), "id", "name"]
_START = ["start", "start time", "started", "started at", "begin", "from", "online from"]
_END = ["end", "end time", "ended", "ended at", "stop", "to", "until", "online until"]
_STATE = ["online", "available", "state", "status"]
_TIME = ["time", "timestamp", "datetime", "date time", "date", "seconds", "t", "round", "hour", "minute"]
_UNITS = {"ms|milliseconds?": 1e-3, "s|secs?|seconds?": 1, "mins?|minutes?": 60, "h|hours?": 3600}
_UNITS |= {"(?<!of )days?": DAY}
_UNIT = re.compile(rf"\b(?:{'|'.join(f'({words})' for words in _UNITS)})[)\]]?$")
_ONLINE = YES | {"1", "y", "x", "on", "online", "up", "available"}
_OFFLINE = NO | {"0", "n", "off", "offline", "down", "unavailable"}
_NO_DECIMALS = re.compile(r"(?<=^[01])([.,]0+)?(e\+?0+)?$")
_REMARKS = re.compile(r"(note|remark|comment)s?|")
_FORMS = "A trace has a time column and a 1/0 column per client, or the columns client, start and end."
_TIME_CURE = "Write seconds throughout, or timestamps such as 2024-01-31 08:00 or 2024-01-31T08:00+01:00."


class Spells(NamedTuple):
    """The roster's `client[i]` is online from `start[i]` up to `end[i]`, in ticks from the first time."""

    client: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    length: int


class TraceFile:
    """A file whose form and clients are known."""

    def __init__(self, path: Path) -> None:
        self.sheet = sheet = read_sheet(path, _TIME + _START)
        self.wide = self._find(_START) is None or self._find(_END) is None
        if self.wide:
            if self._find(["client", "client id", "device", "device id"]) is not None:
                raise InputError(f"{path} has the columns {', '.join(sheet.names[:8])}. {_FORMS}")
            at = self._find(_TIME)
            self._time = at if at is not None else sheet.names.index("") if "" in sheet.names else 0
            if re.fullmatch(r"[\d.,]+", title := sheet.names[self._time]) or moment(title):
                raise InputError(f"{path} has no header: its first row begins with {title!r}. {_FORMS}")
            self._positions = [
                at
                for at, name in enumerate(sheet.names)
                if at != self._time and not _REMARKS.fullmatch(name_key(name))
            ]
            names = [sheet.names[at] for at in self._positions]
        else:
            self._ids = self._column(_CLIENT)
            self._ids.refuse(
                self._ids.among(frozenset({""})), "names no client. Fill it in or delete the row."
            )
            names = self._ids.texts
        self.ids = tuple(map(unescape_cell, names))
        """Every spelling that occurs, in the file's order."""
        if not self.ids:
            raise InputError(f"{path} has no column for any client. {_FORMS}")

    def clients(self) -> tuple[str, ...]:
        """The ids, if they can serve as a roster."""
        seen: dict[str, str] = {}
        for client in self.ids:
            if (key := name_key(client)) in seen:
                raise InputError(
                    f"{self.sheet.source} has both {seen[key]!r} and {client!r}. If they are one client, "
                    "keep one column or spelling. If not, rename one or list both in clients.names."
                )
            seen[key] = client
        return self.ids

    def spells(self, owners: dict[int, int], round_seconds: float) -> Spells:
        """The spells of a roster. `owners` leads from places in `ids` to places in the roster."""
        return (self._wide if self.wide else self._long)(owners, round_seconds)

    def _find(self, names: Iterable[str]) -> int | None:
        """The position of the column with the earliest of these names, which a unit may follow."""
        keys = [name_key(name) for name in self.sheet.names]
        bare = [_UNIT.sub("", key).rstrip(" ([") or key for key in keys]
        return next((bare.index(name) for name in names if name in bare), None)

    def _column(self, names: Sequence[str]) -> Column:
        if (at := self._find(names)) is None:
            raise InputError(f"{self.sheet.source} has no column {names[0]!r}. {_FORMS}")
        return self.sheet.column(self.sheet.names[at])

    def _wide(self, owners: dict[int, int], round_seconds: float) -> Spells:
        column = self.sheet.column_at(self._time)
        column.refuse(column.among(BLANK), "gives no time. Fill it in or delete the row.")
        (elapsed,) = _elapsed([column], round_seconds)
        ticks = elapsed.astype(np.int64)
        first = moment(column.texts[0])
        if first and not first.days and (back := np.flatnonzero(np.diff(ticks) < 0)).size:
            raise column.fault(back[0] + 1, "is earlier than the row above. Give the times their dates.")
        states = _states([self.sheet.column_at(self._positions[place]) for place in owners])
        times, rows, same_time = np.unique(ticks, return_index=True, return_inverse=True)
        if (clash := np.flatnonzero((states != states[:, rows[same_time]]).any(axis=0))).size:
            other = self.sheet.rows[rows[same_time[clash[0]]]]
            raise column.fault(
                clash[0],
                f"is also the time of row {other}, which says otherwise. "
                "Delete one. If the clocks went back, give each time its offset, as in 02:30+01:00.",
            )
        if len(times) < 2:
            raise InputError(
                f"{self.sheet.source} has one time only. Add a row, so that the trace has a length."
            )
        times = np.append(times, 2 * times[-1] - times[-2])
        client, edge = np.nonzero(np.diff(states[:, rows], prepend=False, append=False))
        clients = np.array(list(owners.values()), np.int64)
        return Spells(clients[client[::2]], times[edge[::2]], times[edge[1::2]], int(times[-1]))

    def _long(self, owners: dict[int, int], round_seconds: float) -> Spells:
        columns = [self._column(_START), self._column(_END)]
        start, end = _elapsed(columns, round_seconds)
        if (wrong := np.flatnonzero(np.isnan(start) & ~np.isnan(end))).size:
            raise columns[0].fault(wrong[0], "gives no start. Fill it in or delete the row.")
        if (wrong := np.flatnonzero(end < start)).size:
            raise columns[1].fault(
                wrong[0], "is before the start. Correct it, or give both times their dates and zones."
            )
        length = np.nanmax([start, end])
        end[np.isnan(end)] = length
        client = np.array([owners.get(place, -1) for place in range(len(self.ids))])[self._ids.codes]
        keep = (client >= 0) & (end > start)
        if self._find(_STATE) is not None:
            keep &= _states([self._column(_STATE)])[0]
        return Spells(client[keep], start[keep].astype(np.int64), end[keep].astype(np.int64), int(length))


def _states(columns: Sequence[Column]) -> NDArray[np.bool_]:
    """Columns by rows: whether the cell says online. Empty is offline only where nothing else says so."""
    states = np.empty((len(columns), len(columns[0].codes)), bool)
    gap, explicit = None, False
    for row, column in zip(states, columns, strict=True):
        words = [_NO_DECIMALS.sub("", name_key(text)) for text in column.texts]
        known = [not word or word in _ONLINE or word in _OFFLINE for word in words]
        column.refuse(~np.array(known), f"is not 1 or 0, true or false, or yes or no. {_FORMS}")
        row[:] = np.array([word in _ONLINE for word in words])[column.codes]
        explicit = explicit or not _OFFLINE.isdisjoint(words)
        gap = gap or (column if "" in words else None)
    if gap and explicit:
        gap.refuse(gap.among(frozenset({""})), "says neither online nor offline. Write 1 or 0.")
    return states


def _elapsed(columns: Sequence[Column], round_seconds: float) -> list[NDArray[np.float64]]:
    """Each row's whole ticks since the earliest time in any of the columns, or NaN where it has none."""
    if any(moment(text) for column in columns for text in column.distinct[:20].to_pylist()):
        values = seconds(columns, BLANK, _TIME_CURE, durations=True)
    else:
        values = [_counted_seconds(column, round_seconds) for column in columns]
    ticks = [np.rint(own * TICKS)[column.codes] for column, own in zip(columns, values, strict=True)]
    if np.isnan(ticks).all():
        raise columns[0].fault(0, f"gives no time, nor does any other row. {_TIME_CURE}")
    return [own - np.nanmin(ticks) for own in ticks]


def _counted_seconds(column: Column, round_seconds: float) -> NDArray[np.float64]:
    values = numbers(column)
    column.refuse(~np.isfinite(values) & ~column.among(BLANK), f"is not a time. {_TIME_CURE}")
    key = name_key(column.name)
    if unit := _UNIT.search(key):
        values = values * list(_UNITS.values())[(unit.lastindex or 0) - 1]
    elif key == "round":
        values = values * round_seconds
    elif (
        len(given := values[~np.isnan(values)]) and 36_526 <= given.min() <= given.max() < given.min() + 1000
    ):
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
