"""Reads a trace, and matches its ids to a roster."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedtide.tables.ids import normal_id
from fedtide.tables.words import name_key
from fedtide.trace.file import TraceFile
from fedtide.trace.timeline import TICKS, Trace, round_ticks
from fedtide_proto.errors import InputError, listing

logger = logging.getLogger(__name__)


def read_trace(path: Path, round_seconds: float, clients: Sequence[str] | None = None) -> Trace:
    """The trace in a file, for the given roster or else for the file's own clients."""
    step = round_ticks(round_seconds)
    file = TraceFile(path)
    roster = file.clients() if clients is None else clients
    intervals = file.intervals(_match(file, roster), round_seconds)
    if intervals.length < step:
        raise InputError(
            f"{path} lasts {intervals.length / TICKS:g} seconds, less than one round of {round_seconds:g}. "
            "Lower round_seconds, or give the times in seconds or as timestamps."
        )
    return Trace(roster, intervals, step)


def trace_clients(path: Path) -> tuple[str, ...]:
    """The ids in a trace, in the file's order."""
    return TraceFile(path).clients()


def _match(file: TraceFile, roster: Sequence[str]) -> dict[int, int]:
    """The index in the roster for each index among the file's ids that has one."""
    ids, path = file.ids, file.table.source
    exact = {normal_id(client): at for at, client in enumerate(roster)}
    loose = {name_key(client): at for at, client in enumerate(roster)}
    found = (exact.get(client, loose.get(name_key(client))) for client in ids)
    owners = {index: owner for index, owner in enumerate(found) if owner is not None}
    matched = set(owners.values())
    unknown = [client for index, client in enumerate(ids) if index not in owners]
    absent = [client for at, client in enumerate(roster) if at not in matched]
    roster_is_numbered = list(roster) == [str(number) for number in range(len(roster))]
    by_position = roster_is_numbered and unknown and 0 not in matched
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
        return {index: owner for owner, index in enumerate(order)}
    # In the long form an id without rows was never online, unless an unknown id suggests a misspelling.
    if absent and (file.wide or (unknown and not roster_is_numbered)):
        part = "column" if file.wide and not file.transposed else "row"
        extra = f" It has {listing(unknown)}, which the roster lacks." if unknown else ""
        raise InputError(
            f"{path} has no {part} for {listing(absent)}.{extra} "
            "Use the same ids in both, or leave out the roster to take the trace's clients."
        )
    if absent:
        logger.warning("Never online, because %s has no row for them: %s.", path, listing(absent))
    if unknown:
        logger.warning("In %s but not in the roster, so left out: %s.", path, listing(unknown))
    return owners
