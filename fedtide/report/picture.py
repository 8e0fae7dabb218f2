"""Who was online, asked and missed, as a picture of client by round whose size does not grow with the run."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtide.analysis.participation.chunks import Chunk
from fedtide.report.abbreviation import TICK_LENGTH, short_names
from fedtide.report.curves import bucket_width, close_up_rounds
from fedtide_strategies.round import Floats

CELLS_IN_ALL = 1_500_000
MOST_ROWS, MOST_COLUMNS = 256, 600
LEVELS = 6
"""Shades each of online, asked and missed, so that a cell fits in a byte."""
OTHER_STATES = ("at work", "set aside", "not on the roster")
"""A cell that is mostly in one of these states has a code of its own, after those of the shades."""


class Rows:
    """A row for each client, or for each block of neighbours on a long roster."""

    def __init__(self, ids: Sequence[str], most: int) -> None:
        self.starts = np.arange(0, len(ids), -(-len(ids) // most))
        self.sizes = np.diff(self.starts, append=len(ids))
        firsts, lasts = (
            [ids[n] for n in own.tolist()] for own in (self.starts, self.starts + self.sizes - 1)
        )
        self.names = [a if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True)]
        short_lasts = (short_names([first, last], 6)[1] for first, last in zip(firsts, lasts, strict=True))
        self.ticks = [
            f"{first} to {last}" if size > 1 else first
            for first, last, size in zip(
                short_names(firsts, TICK_LENGTH), short_lasts, self.sizes, strict=True
            )
        ]

    def largest(self, values: Floats) -> Floats:
        largest: Floats = np.fmax.reduceat(values, self.starts)
        return largest

    def means(self, values: Floats) -> Floats:
        means: Floats = np.add.reduceat(values, self.starts, axis=-1) / self.sizes
        return means


class Pictures:
    """The `whole` run, and where that blurs single rounds, a `close` view of its end."""

    def __init__(self, ids: Sequence[str], rounds: int, cycle: int | None, groups: int) -> None:
        cells = CELLS_IN_ALL // (2 * groups)
        self.rows = Rows(ids, min(MOST_ROWS, max(cells // 200, 16)))
        columns = min(MOST_COLUMNS, max(cells // len(self.rows.names), 60))
        self._views = {"whole": _Picture(self.rows, 1, rounds, bucket_width(rounds or 1, columns, cycle))}
        span = close_up_rounds(cycle)
        if rounds > max(columns, span):
            width = bucket_width(span, columns, cycle)
            self._views["close"] = _Picture(self.rows, rounds - span + 1, rounds, width)

    def record(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Add each chunk to the pictures, and pass it on."""
        for chunk in chunks:
            for view in self._views.values():
                view.add(chunk)
            yield chunk

    def to_json(self) -> dict[str, Any]:
        return {name: view.to_json() for name, view in self._views.items()}


class _Picture:
    def __init__(self, rows: Rows, first: int, last: int, width: int) -> None:
        self._rows, self._width = rows, width
        # Part of a cycle would show as a difference between clients, so every column is full.
        columns = max((last - first + 1) // width, 1)
        self._first = last - columns * width + 1
        self._shares = np.zeros((3 + len(OTHER_STATES), columns, len(rows.names)))

    def add(self, chunk: Chunk) -> None:
        if chunk.rounds[-1] < self._first:
            return
        chunk = chunk.since(self._first)
        outside = np.broadcast_to(~chunk.interval.members, chunk.online.shape)
        planes = chunk.online, chunk.counted, chunk.missed, chunk.working, chunk.set_aside, outside
        used = [place for place, plane in enumerate(planes) if place < 3 or plane.any()]
        columns, starts = np.unique((chunk.rounds - self._first) // self._width, return_index=True)
        parts = np.split(np.stack([planes[place] for place in used]), starts[1:], axis=1)
        for column, part in zip(columns, parts, strict=True):
            self._shares[used, column] += self._rows.means(part.sum(1)) / self._width

    def to_json(self) -> dict[str, Any]:
        online, counted, missed, working, set_aside, outside = self._shares
        asked = counted + missed
        shares = online, asked / (asked.max() or 1), missed / np.where(asked > 0, asked, 1)
        # Whatever happened at all gets at least the palest shade.
        levels = [np.maximum((share * (LEVELS - 1)).round(), share > 0) for share in shares]
        codes = levels[0] + LEVELS * levels[1] + LEVELS**2 * levels[2]
        for code, share in enumerate((working * (asked == 0), set_aside, outside), LEVELS**3):
            codes[share > 0.5] = code
        cells = codes.T.astype(np.uint8)
        return {"first": self._first, "width": self._width, "cells": b64encode(cells.tobytes()).decode()}
