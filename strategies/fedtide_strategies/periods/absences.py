"""How long clients stay away, as one number that needs no cycle."""

import numpy as np

from fedtide_strategies.round import Indices, Mask, Round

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


def is_overdue(absence: Indices, longest: Indices) -> Mask:
    """Whether each absence is over twice the client's `longest` before, and twice that of most clients."""
    usual = np.partition(longest, len(longest) // 2)[len(longest) // 2] if absence.any() else 0
    return np.asarray(absence > 2 * np.maximum(longest, usual))


def longest_absences(round: Round, before: Indices) -> Indices:
    """The longest that each client has come back from."""
    return np.maximum(before, (round.number - 1 - round.history.last_reachable) * round.reachable)


def have_departed(round: Round, longest: Indices) -> Mask:
    """Who has been away for a tenth of the run, and for far longer than ever before."""
    absence = round.number - 1 - round.history.last_reachable
    return np.asarray(~round.reachable & (absence > round.number / 10) & is_overdue(absence, longest))
