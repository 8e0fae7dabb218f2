"""How long clients stay away, as one number that needs no cycle."""

import numpy as np

from fedtide_strategies.round import Round

_RECENT = 5
"""The mean is over the last fifth or so of the run."""


def usual_absence(before: float, round: Round) -> float:
    """Update the mean length of a client's current absence, over time and weighted by the target.

    A client that is reachable adds 0. An absence is counted once it has ended, so joiners and leavers add
    nothing. If G groups take turns, this is (1 − 1/G)² of the cycle.
    """
    last = round.history.last_reachable
    back = np.flatnonzero(round.reachable & (last < round.number - 1) & (last > 0))
    ended = float((round.target[back] * (round.number - 1.0 - last[back]) ** 2).sum())
    return before + (ended - before) * min(1.0, _RECENT / round.number)
