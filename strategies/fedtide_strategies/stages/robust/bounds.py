"""Statistics that f clients cannot move out of the range of the others. They need no torch."""

import numpy as np

from fedtide_strategies.round import Floats, Indices


def ranked(values: Floats | Indices, attackers: int) -> float:
    """The (f + 1)-th largest, which is at most an honest client's."""
    return float(np.sort(values)[-attackers - 1])


def winsorised(values: Floats, attackers: int) -> Floats:
    """In each column, the f largest and the f smallest values become the next one.

    All then lie in the range of the honest rows. With under 2 f + 1 rows, f is the largest that they bear.
    """
    if not (cut := min(attackers, (len(values) - 1) // 2)):
        return values
    low, high = np.sort(values, 0)[[cut, -cut - 1]]
    # A buffer may hold NaN by design. It sorts last, and so counts as the largest value.
    return np.asarray(np.maximum(np.fmin(values, high), low))


def top_share(weights: Floats, clients: int) -> float:
    """The largest share of the weights that so many clients have."""
    return float(np.sort(weights)[::-1][:clients].sum() / (weights.sum() or 1.0))
