"""Divides a cohort between workers."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median

NOISE = 1.5
"""A client that seems faster or slower than the usual one by less than this factor counts as usual."""
SLACK = 1.05
"""How much longer a round may take so that clients stay with the workers that have loaded their data."""
EVIDENCE_SECONDS = 0.05
"""The work that has to be timed before more of it is predicted."""


class Pace:
    """The seconds that one kind of request has taken, for each unit of its expected size."""

    def __init__(self) -> None:
        self._of_client: dict[str, float] = {}
        self._recent: deque[float] = deque(maxlen=15)
        self._seconds = 0.0

    def note(self, clients: Sequence[str], size: float, seconds: float) -> None:
        if seconds:
            self._seconds += seconds
            self._recent.append(rate := seconds / size)
            if len(clients) == 1:  # The least, since a busy machine only ever adds time.
                self._of_client[clients[0]] = min(rate, self._of_client.get(clients[0], rate))

    @property
    def usual(self) -> float:
        """It is 0 until enough has been timed."""
        return median(self._recent) if self._seconds >= EVIDENCE_SECONDS else 0.0

    def factors(self, clients: Sequence[str]) -> list[float]:
        """How many times as slow as the others each client is, as with longer sequences or its own loop."""
        rates = [self._of_client.get(client) for client in clients]
        usual = median([*filter(None, rates)] or [1.0])
        return [rate / usual if rate and not 1 / NOISE < rate / usual < NOISE else 1.0 for rate in rates]


def assign(costs: Sequence[float], holders: Sequence[int], workers: int) -> Mapping[int, list[int]]:
    """The positions that each worker takes: the longest first, each to the worker that has least to do.

    `holders` has, for each position, a bit for each worker that has its data already.
    """

    def plan(limit: float) -> tuple[float, dict[int, list[int]]]:
        loads, shares = [0.0] * workers, defaultdict(list)
        for position in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
            held, room = holders[position] if limit else 0, limit - costs[position]
            staying = [
                place for place in range(held.bit_length()) if held >> place & 1 and loads[place] <= room
            ]
            place = min(staying, key=loads.__getitem__) if staying else loads.index(min(loads))
            loads[place] += costs[position]
            shares[place].append(position)
        return max(loads), dict(shares)

    shortest, balanced = plan(0.0)
    longest, staying = plan(shortest)
    return staying if longest <= SLACK * shortest else balanced
