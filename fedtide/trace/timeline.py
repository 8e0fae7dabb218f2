"""A trace in memory: who is online in each round."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.errors import InputError

TICKS = 1_000_000
"""Ticks in a second."""


class Intervals(NamedTuple):
    """The roster's `client[i]` is online from `start[i]` up to `end[i]`, in ticks from the first time."""

    client: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    length: int


class Trace:
    """Who is online in each round. Times are whole microseconds, so that repeats never drift."""

    def __init__(self, clients: Sequence[str], intervals: Intervals, step: int) -> None:
        self.clients = tuple(clients)
        self.rounds = -(-intervals.length // step)
        """Rounds in one pass, rounded up."""
        self._step, self._length = step, intervals.length
        # The clients' timelines lie end to end on one axis, so that one search answers for them all.
        self._times = np.unique(np.concatenate([[0], intervals.start, intervals.end]))
        self._origins = np.arange(len(clients)) * len(self._times)
        start, end = (
            np.sort(self._origins[intervals.client] + np.searchsorted(self._times, times))
            for times in (intervals.start, intervals.end)
        )
        # Intervals that overlap or touch become one. Starts and ends then alternate.
        edges = np.stack([start, end], axis=1).ravel()
        keep = np.ones(len(edges), bool)
        keep[1:-1] = np.repeat(start[1:] > end[:-1], 2)
        self._edges = edges[keep]

    def online(self, round: int) -> NDArray[np.bool_]:
        """Each client's state at the start of a round, counted from 1."""
        instant = (int(round) - 1) * self._step % self._length
        index = np.searchsorted(self._times, instant, side="right") - 1
        return np.asarray(np.searchsorted(self._edges, self._origins + index, side="right") % 2 == 1)

    def rates(self) -> NDArray[np.float64]:
        """Each client's share of rounds online in the long run."""
        # Over many passes, rounds start equally often at each multiple of this spacing, and nowhere else.
        spacing = math.gcd(self._step, self._length)
        client, index = np.divmod(self._edges, len(self._times))
        before = -(-self._times[index] // spacing)
        hits = np.bincount(client[::2], before[1::2] - before[::2], minlength=len(self.clients))
        return np.asarray(hits / (self._length // spacing), np.float64)


def round_ticks(round_seconds: float) -> int:
    if not 1e-6 <= round_seconds <= 1e9:
        raise InputError(f"round_seconds is {round_seconds}. Give a number from 0.000001 to 1e9.")
    return round(round_seconds * TICKS)
