"""Rounds as matrices of round by client, read in chunks so that memory does not grow with the run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.roster_history import Interval
from fedtide_strategies.round import Floats, Indices, Mask

CELLS = 200_000
"""The size of a chunk, which keeps its matrices in the processor's cache."""


class Chunk(NamedTuple):
    interval: Interval
    """The roster and the objective, which are the same in all of these rounds."""
    rounds: Indices
    online: Mask
    counted: Mask
    missed: Mask
    working: Mask
    """Who has been asked, and is still at work when the round ends."""
    set_aside: Mask
    weights: Floats
    closes_window: Mask
    lr: Floats
    influence: Floats
    """Since the last `recorded` round. For a round that a release up to 0.2.0 wrote, q × lr × its steps."""
    recorded: Mask

    def since(self, round: int) -> "Chunk":
        skipped = max(0, round - int(self.rounds[0]))
        return Chunk._make([self.interval, *(rows[skipped:] for rows in self[1:])])


def chunks_of_run(log: RunLog) -> Iterator[Chunk]:
    run, length = log.run, chunk_length(len(log.run.ids))
    records, online = _lines(run, with_working=log.updates.has_late_updates), np.zeros(len(run.ids), bool)
    for interval, following in pairwise(chain(log.intervals(), [None])):
        assert interval is not None
        own = islice(records, (following.first if following else log.rounds + 1) - interval.first)
        for first in own:
            chunk = _read_chunk(log, interval, chain([first], islice(own, length - 1)), online)
            online = chunk.online[-1]
            yield chunk


def chunks_of_trace(online_in: Callable[[int], Mask], target: Floats, rounds: int) -> Iterator[Chunk]:
    """One pass, with the weights that FedAvg gives on average: an equal share for each online client."""
    interval, length = Interval(1, target > 0, target), chunk_length(len(target))
    for first in range(1, rounds + 1, length):
        numbers = np.arange(first, min(first + length, rounds + 1))
        online = np.array([online_in(round) for round in numbers.tolist()])
        weights, never = online / online.sum(1, keepdims=True).clip(1), np.zeros_like(online)
        always, lr = numbers > 0, np.ones(len(numbers))
        yield Chunk(
            interval, numbers, online, online, never, never, never, weights, always, lr, weights, always
        )


def accumulate(operation: np.ufunc, start: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`operation.accumulate` from a start. NumPy's own goes column by column, which is slow for wide rows."""
    result = np.empty_like(rows)
    for row, out in zip(rows, result, strict=True):
        start = operation(start, row, out)
    return result


def chunk_length(clients: int) -> int:
    return min(max(CELLS // clients, 4), 1024)


def _lines(run: StoredRun, *, with_working: bool) -> Iterator[tuple[RoundRecord, Collection[str]]]:
    """Each record, and who is still at work after it.

    A request ends with a weight or a reason, or when its client is removed or revoked.
    """
    working: set[str] = set()
    for record in run.ledger.records():
        if with_working:
            changes = record.changes or {}
            working = working.difference(changes.get("removed", ()), changes.get("revoked", ()))
            working.update(record.asked)
            working.difference_update(record.weights, record.missed)
        yield record, working


def _read_chunk(
    log: RunLog,
    interval: Interval,
    records: Iterable[tuple[RoundRecord, Collection[str]]],
    online_before: Mask,
) -> Chunk:
    run, lines, values, amounts = log.run, list[float](), list[float](), list[float]()
    # For each mask of a chunk, and the influence: the clients that it names, and how many in each round.
    named, position = [(list[int](), list[int]()) for _ in range(7)], run.roster.position.__getitem__
    with run.ledger.blamed():
        for record, working in records:
            moved = record.influence
            lines += record.round, bool(record.window), moved is not None, record.lr, record.steps or 1
            values.extend(record.weights.values())
            amounts.extend(moved.values() if moved else ())
            presence = record.online, record.offline
            groups = *presence, record.weights, record.missed, working, record.set_aside, moved
            for (clients, sizes), ids in zip(named, groups, strict=True):
                if ids:
                    clients.extend(map(position, ids))
                sizes.append(len(ids or ()))
        rounds, closes_window, recorded, lr, steps = np.array(lines, float).reshape(-1, 5).T
        rows = np.arange(len(rounds))
        *cells, with_influence = (
            (rows.repeat(sizes), np.array(clients, np.intp)) for clients, sizes in named
        )
        weights, influence = np.zeros((2, len(rounds), len(online_before)))
        weights[cells[2]], influence[with_influence] = values, amounts
    if (before := rounds < (log.updates.influence_from or np.inf)).any():
        influence[before] = weights[before] * (lr * steps)[before, None]
    came, went, counted, missed, at_work, set_aside = masks = np.zeros((len(cells), *weights.shape), bool)
    for mask, own in zip(masks, cells, strict=True):
        mask[own] = True
    states = accumulate(np.logical_xor, online_before, came | went), counted, missed, at_work, set_aside
    numbers = rounds.astype(np.int64)
    return Chunk(
        interval, numbers, *states, weights, closes_window > 0, lr, influence, before | (recorded > 0)
    )
