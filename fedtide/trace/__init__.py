"""Availability traces: who was online when. docs/traces.md describes the two forms of file."""

import csv
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedtide.tables import escape_cell, name_key
from fedtide.tables.spells import TICKS, Spells, TraceFile
from fedtide_proto.errors import InputError, listing

__all__ = ["Trace", "escape_cell", "read_trace", "trace_clients", "write_trace"]

logger = logging.getLogger(__name__)


class Trace:
    """Who is online in each round. Times are whole microseconds, so that repeats never drift."""

    def __init__(self, clients: Sequence[str], spells: Spells, step: int) -> None:
        self.clients = tuple(clients)
        self.rounds = -(-spells.length // step)
        """Rounds in one pass, rounded up."""
        self._step, self._length = step, spells.length
        # The clients' timelines lie end to end on one axis, so that one search answers for them all.
        self._times = np.unique(np.concatenate([[0], spells.start, spells.end]))
        self._origins = np.arange(len(clients)) * len(self._times)
        start, end = (
            np.sort(self._origins[spells.client] + np.searchsorted(self._times, times))
            for times in (spells.start, spells.end)
        )
        # Spells that overlap or touch become one. Starts and ends then alternate.
        edges = np.stack([start, end], axis=1).ravel()
        keep = np.ones(len(edges), bool)
        keep[1:-1] = np.repeat(start[1:] > end[:-1], 2)
        self._edges = edges[keep]

    def online(self, round: int) -> NDArray[np.bool_]:
        """Each client's state at the start of a round, counted from 1."""
        instant = (int(round) - 1) * self._step % self._length
        place = np.searchsorted(self._times, instant, side="right") - 1
        return np.asarray(np.searchsorted(self._edges, self._origins + place, side="right") % 2 == 1)

    def rates(self) -> NDArray[np.float64]:
        """Each client's share of rounds online in the long run."""
        # Over many passes, rounds start equally often at each multiple of this spacing, and nowhere else.
        spacing = math.gcd(self._step, self._length)
        client, place = np.divmod(self._edges, len(self._times))
        before = -(-self._times[place] // spacing)
        hits = np.bincount(client[::2], before[1::2] - before[::2], minlength=len(self.clients))
        return np.asarray(hits / (self._length // spacing), np.float64)


def read_trace(path: Path, round_seconds: float, clients: Sequence[str] | None = None) -> Trace:
    """The trace in a file, for the given roster or else for the file's own clients."""
    step = _step(round_seconds)
    file = TraceFile(path)
    roster = file.clients() if clients is None else clients
    spells = file.spells(_match(file, roster), round_seconds)
    if spells.length < step:
        raise InputError(
            f"{path} lasts {spells.length / TICKS:g} seconds, less than one round of {round_seconds:g}. "
            "Lower round_seconds, or give the times in seconds or as timestamps."
        )
    return Trace(roster, spells, step)


def trace_clients(path: Path) -> tuple[str, ...]:
    """The ids in a trace, in the file's order."""
    return TraceFile(path).clients()


def write_trace(
    path: Path,
    clients: Sequence[str],
    changes: Iterable[tuple[int, Sequence[str], Sequence[str]]],
    rounds: int,
    round_seconds: float,
) -> None:
    """Write the long form. Changes come in order, each (round, who came online, who went offline)."""
    step = _step(round_seconds)
    if rounds < 1:
        raise InputError(f"No round has finished, so there is no trace to write to {path}.")
    edges: dict[str, list[int]] = {client: [] for client in clients}
    for round, came, went in changes:
        for online, ids in (False, went), (True, came):
            for client in ids:
                if round <= rounds and len(edges[client]) % 2 != online:
                    edges[client].append(round - 1)

    def seconds(elapsed_rounds: int) -> str:
        whole, part = divmod(elapsed_rounds * step, TICKS)
        return f"{whole}.{part:06d}".rstrip("0").rstrip(".")

    # A spell of no length says that a client exists, or that the trace reaches that far.
    rows = [(clients[0], 0, 0)]
    for client, own in edges.items():
        spells = zip(own[::2], [*own[1::2], rounds], strict=False) if own else [(0, 0)]
        rows += [(client, start, end) for start, end in spells]
    rows.append((clients[0], rounds, rounds))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["client", "start", "end"])
        writer.writerows((escape_cell(client), seconds(start), seconds(end)) for client, start, end in rows)


def _step(round_seconds: float) -> int:
    if not 1e-6 <= round_seconds <= 1e9:
        raise InputError(f"round_seconds is {round_seconds}. Give a number from 0.000001 to 1e9.")
    return round(round_seconds * TICKS)


def _match(file: TraceFile, roster: Sequence[str]) -> dict[int, int]:
    """From places among the file's ids to places in the roster."""
    ids, path = file.ids, file.sheet.source
    exact = {client: at for at, client in enumerate(roster)}
    loose = {name_key(client): at for at, client in enumerate(roster)}
    found = (exact.get(client, loose.get(name_key(client))) for client in ids)
    owners = {place: owner for place, owner in enumerate(found) if owner is not None}
    matched = set(owners.values())
    unknown = [client for place, client in enumerate(ids) if place not in owners]
    absent = [client for at, client in enumerate(roster) if at not in matched]
    counted = list(roster) == [str(number) for number in range(len(roster))]
    by_position = counted and unknown and 0 not in matched
    if by_position or (file.wide and len(matched) < len(owners)):
        file.clients()  # Refuses two spellings of one id.

    if by_position:
        if len(ids) < len(roster):
            raise InputError(
                f"{path} has {len(ids):,} clients, but the roster has {len(roster):,}. "
                "Lower clients.count, or leave it out to take the trace's clients."
            )
        numbered = all(client.isdecimal() for client in ids)
        order = sorted(range(len(ids)), key=lambda at: float(ids[at]) if numbered else at)[: len(roster)]
        logger.warning(
            "Clients 0 to %d follow the first %d of the %d in %s: %s.",
            *(len(roster) - 1, len(roster), len(ids), path, listing([ids[at] for at in order])),
        )
        return {place: owner for owner, place in enumerate(order)}
    # In the long form an id without rows was never online, unless a stray id suggests a misspelling.
    if absent and (file.wide or (unknown and not counted)):
        strays = f" It has {listing(unknown)}, which the roster lacks." if unknown else ""
        raise InputError(
            f"{path} has no {'column' if file.wide else 'row'} for {listing(absent)}.{strays} "
            "Use the same ids in both, or leave out the roster to take the trace's clients."
        )
    if absent:
        logger.warning("Never online, for want of a row in %s: %s.", path, listing(absent))
    if unknown:
        logger.warning("In %s but not in the roster, so left out: %s.", path, listing(unknown))
    return owners
