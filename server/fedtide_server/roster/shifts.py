"""What the clients' online hours mean for an unpaced run, which must not spend its rounds on one shift."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedtide_server.roster.roster import Roster
from fedtide_server.transport.grid import Hours
from fedtide_strategies.round import Floats, Mask

_MOMENTS = 2_000
_SHORTEST_OVERLAP = 0.05
"""The share of a period for which clients must be online together to count as overlapping."""


class Shifts(NamedTuple):
    period: float
    overlap: bool
    """Whether nearly everybody is online together for a while in each period."""
    staffed: float
    """The share of the period in which anybody is online."""


def find_shifts(roster: Roster, hours: Mapping[str, Hours], now: float, tolerated: float) -> Shifts | None:
    """None if the clients with hours are at most the `tolerated` share of the objective."""
    shares: dict[Hours, float] = defaultdict(float)
    for id, own in hours.items():
        shares[own] += roster.target[roster.position[id]] if id in roster.position else 0
    if sum(shares.values()) <= tolerated:
        return None
    period = max(own.period for own, share in shares.items() if share)
    moments = now + np.linspace(0, period, _MOMENTS, endpoint=False)
    away = np.sum([share * ~_online(own, moments) for own, share in shares.items()], axis=0)
    return Shifts(period, np.mean(away <= tolerated) >= _SHORTEST_OVERLAP, float(np.mean(away < 1 - 1e-9)))


def off_duty(roster: Roster, hours: Mapping[str, Hours], now: float) -> Mask:
    """The absent clients that are outside their hours, and so will come back."""
    online = {own: bool(_online(own, np.array([now]))[0]) for own in set(hours.values())}
    off = np.zeros(len(roster.ids), bool)
    clients = [roster.position[id] for id, own in hours.items() if not online[own] and id in roster.position]
    off[clients] = True
    return off & roster.absent


def _online(hours: Hours, moments: Floats) -> Mask:
    online = np.zeros(len(moments), bool)
    for start, length in hours.spans:
        online |= (moments - start) % hours.period < length
    return online
