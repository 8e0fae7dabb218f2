"""Writes a trace in the long form."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedtide.tables.escaping import escape_cell
from fedtide.trace.timeline import TICKS, round_ticks
from fedtide_proto.errors import InputError


def write_trace(
    path: Path,
    clients: Sequence[str],
    changes: Iterable[tuple[int, Sequence[str], Sequence[str]]],
    rounds: int,
    round_seconds: float,
) -> None:
    """Write the long form. Changes come in order, each (round, who came online, who went offline)."""
    step = round_ticks(round_seconds)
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

    # An interval of no length says that a client exists, or that the trace reaches that far.
    rows = [(clients[0], 0, 0)]
    for client, own in edges.items():
        intervals = zip(own[::2], [*own[1::2], rounds], strict=False) if own else [(0, 0)]
        rows += [(client, start, end) for start, end in intervals]
    rows.append((clients[0], rounds, rounds))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["client", "start", "end"])
        writer.writerows((escape_cell(client), seconds(start), seconds(end)) for client, start, end in rows)
