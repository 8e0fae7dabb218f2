"""Rounds as matrices of round by client, a stretch at a time so that memory does not grow with the run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedtide.analysis.run_log import MISSHAPEN, StoredRun
from fedtide_strategies.round import Floats, Indices, Mask

if TYPE_CHECKING:
    from fedtide.trace import Trace

_Cell = TypeVar("_Cell", bound=np.generic)

CELLS = 200_000
"""The size of a stretch, which keeps its matrices in the processor's cache."""


@dataclass(frozen=True)
class Stretch:
    rounds: Indices
    online: Mask
    counted: Mask
    missed: Mask
    weights: Floats
    closes_window: Mask

    def since(self, round: int) -> Self:
        skipped = max(0, round - int(self.rounds[0]))
        return type(self)(*(rows[skipped:] for rows in vars(self).values()))


def stretches_of_run(run: StoredRun, rounds: int) -> Iterator[Stretch]:
    """The first `rounds`, however far a live run has got since they were counted."""
    records, clients = islice(run.records(), rounds), len(run.ids)
    online = np.zeros(clients, bool)
    while stretch := _stretch(run, islice(records, _length(clients)), online):
        online = stretch.online[-1]
        yield stretch


def stretches_of_trace(trace: "Trace") -> Iterator[Stretch]:
    """One pass, with the weights that FedAvg gives on average: an equal share for whoever is online."""
    length = _length(len(trace.clients))
    for first in range(1, trace.rounds + 1, length):
        rounds = np.arange(first, min(first + length, trace.rounds + 1))
        online = np.array([trace.online(round) for round in rounds.tolist()])
        weights = online / online.sum(1, keepdims=True).clip(1)
        yield Stretch(rounds, online, online, np.zeros_like(online), weights, np.ones(len(rounds), bool))


def running(operation: np.ufunc, start: NDArray[_Cell], rows: NDArray[_Cell]) -> NDArray[_Cell]:
    """`operation.accumulate` from a start. NumPy's own goes column by column, which is slow for wide rows."""
    result = np.empty_like(rows)
    for row, out in zip(rows, result, strict=True):
        start = operation(start, row, out)
    return result


def _length(clients: int) -> int:
    return min(max(CELLS // clients, 4), 1024)


def _stretch(run: StoredRun, records: Iterable[Mapping[str, Any]], before: Mask) -> Stretch | None:
    changed, counted, missed = (_Cells(run.position) for _ in range(3))
    rounds: list[int] = []
    closes: list[bool] = []
    values: list[float] = []
    try:
        for record in records:
            rounds.append(record["round"])
            closes.append("window" in record)
            changed.add_row(record["online"] + record["offline"])
            counted.add_row(record["weights"])
            missed.add_row(record["missed"])
            values.extend(record["weights"].values())
        if not rounds:
            return None
        weights, replies = np.zeros((len(rounds), len(before))), counted.places()
        weights[replies] = values
    except MISSHAPEN as error:
        raise run.damaged(rounds[-1], error) from None
    online, was_counted, was_missed = np.zeros((3, *weights.shape), bool)
    online[changed.places()] = was_counted[replies] = was_missed[missed.places()] = True
    online = running(np.logical_xor, before, online)
    return Stretch(np.array(rounds), online, was_counted, was_missed, weights, np.array(closes))


class _Cells:
    """The clients that each round names."""

    def __init__(self, position: Mapping[str, int]) -> None:
        self._position = position.__getitem__
        self._clients: list[int] = []
        self._ends = [0]

    def add_row(self, ids: Iterable[str]) -> None:
        self._clients.extend(map(self._position, ids))
        self._ends.append(len(self._clients))

    def places(self) -> tuple[Indices, Indices]:
        rows = np.repeat(np.arange(len(self._ends) - 1), np.diff(self._ends))
        return rows, np.fromiter(self._clients, np.int64, len(self._clients))
