"""Rounds as matrices of round by client, read in chunks so that memory does not grow with the run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide.analysis.run_log import RECORD_ERRORS, StoredRun
from fedtide_strategies.round import Floats, Indices, Mask

CELLS = 200_000
"""The size of a chunk, which keeps its matrices in the processor's cache."""


class Chunk(NamedTuple):
    rounds: Indices
    online: Mask
    counted: Mask
    missed: Mask
    weights: Floats
    closes_window: Mask

    def since(self, round: int) -> "Chunk":
        skipped = max(0, round - int(self.rounds[0]))
        return Chunk._make(rows[skipped:] for rows in self)


def chunks_of_run(run: StoredRun, rounds: int) -> Iterator[Chunk]:
    """The first `rounds` rounds only, because a live run may have written more since they were counted."""
    records, online = islice(run.records(), rounds), np.zeros(len(run.ids), bool)
    for first in records:
        chunk = _read_chunk(run, chain([first], islice(records, _length(len(run.ids)) - 1)), online)
        online = chunk.online[-1]
        yield chunk


def chunks_of_trace(online_in: Callable[[int], Mask], clients: int, rounds: int) -> Iterator[Chunk]:
    """One pass, with the weights that FedAvg gives on average: an equal share for each online client."""
    for first in range(1, rounds + 1, _length(clients)):
        numbers = np.arange(first, min(first + _length(clients), rounds + 1))
        online = np.array([online_in(round) for round in numbers.tolist()])
        weights = online / online.sum(1, keepdims=True).clip(1)
        yield Chunk(numbers, online, online, np.zeros_like(online), weights, np.ones(len(numbers), bool))


def accumulate(operation: np.ufunc, start: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`operation.accumulate` from a start. NumPy's own goes column by column, which is slow for wide rows."""
    result = np.empty_like(rows)
    for row, out in zip(rows, result, strict=True):
        start = operation(start, row, out)
    return result


def _length(clients: int) -> int:
    return min(max(CELLS // clients, 4), 1024)


def _read_chunk(run: StoredRun, records: Iterable[Mapping[str, Any]], online_before: Mask) -> Chunk:
    rounds, closes_window, values = [], [], list[float]()
    # For each ledger key: the clients that it names, and how many it names in each round.
    named = {key: (list[int](), list[int]()) for key in ("online", "offline", "weights", "missed")}
    try:
        for record in records:
            rounds.append(record["round"])
            closes_window.append("window" in record)
            values.extend(record["weights"].values())
            for key, (clients, sizes) in named.items():
                clients.extend(map(run.position.__getitem__, record[key]))
                sizes.append(len(record[key]))
        rows = np.arange(len(rounds))
        cells = {key: (rows.repeat(sizes), np.array(clients, int)) for key, (clients, sizes) in named.items()}
        weights = np.zeros((len(rounds), len(online_before)))
        weights[cells["weights"]] = values
    except RECORD_ERRORS as error:
        raise run.damaged(rounds[-1], error) from None
    came, went, counted, missed = masks = np.zeros((4, *weights.shape), bool)
    for mask, own in zip(masks, cells.values(), strict=True):
        mask[own] = True
    online = accumulate(np.logical_xor, online_before, came | went)
    return Chunk(np.array(rounds), online, counted, missed, weights, np.array(closes_window))
