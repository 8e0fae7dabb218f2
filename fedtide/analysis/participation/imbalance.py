"""imbalance(P) = Σ (q̄_n − p_n)² / p_n, with q̄ the mean weights of P steps, averaged over the run."""

from collections.abc import Iterable

import numpy as np

from fedtide.analysis.participation.chunks import accumulate
from fedtide_strategies.round import Floats


def periods(steps: int, of_interest: Iterable[int | None]) -> list[int]:
    """Round numbers up to the run's length, with the given lengths and their halves and doubles."""
    round_numbers = {digit * 10**power for power in range(len(str(steps))) for digit in (1, 2, 3, 5)}
    near = {int(period * factor) for period in of_interest if period for factor in (0.5, 1, 1.5, 2)}
    return sorted(period for period in {*round_numbers, *near, steps} if 1 <= period <= steps)


class Imbalance:
    """Accumulates chunks of steps. Windows do not overlap, and an unfinished one is left out."""

    def __init__(self, periods: Iterable[int], target: Floats, rounds_a_step: float = 1) -> None:
        """`periods` are in steps. The results are keyed by rounds."""
        self._rounds_a_step = rounds_a_step
        self._inverse = np.divide(1, target, out=np.zeros(len(target)), where=target > 0)
        self._wanted = (target > 0).astype(np.float64)
        self._steps = 0
        self._total = np.zeros(len(target))
        self._total_at_opening = dict.fromkeys(periods, self._total)
        # Over the finished windows: their number, and the sums of Σ q̄²/p, of Σ q̄ and of (Σ q̄)².
        self._moments = {period: np.zeros(4) for period in self._total_at_opening}

    def add(self, weights: Floats) -> None:
        totals = accumulate(np.add, self._total, weights)
        for period, opening in self._total_at_opening.items():
            ends = totals[(-self._steps - 1) % period :: period]
            if len(ends):
                sums = np.empty_like(ends)
                np.subtract(ends[0], opening, sums[0])
                np.subtract(ends[1:], ends[:-1], sums[1:])
                # Not `@`, whose threads cost more than these small products.
                mass = np.einsum("tn,n->t", sums, self._wanted) / period
                squares = np.einsum("tn,tn,n->", sums, sums, self._inverse) / period**2
                self._moments[period] += len(ends), squares, mass.sum(), np.square(mass).sum()
                self._total_at_opening[period] = ends[-1].copy()
        self._steps += len(weights)
        self._total = totals[-1].copy()

    def values(self) -> dict[int, float]:
        return {
            round(period * self._rounds_a_step): _above_rounding((squares - 2 * mass) / windows + 1)
            for period, (windows, squares, mass, _) in self._moments.items()
            if windows
        }

    def normalised_values(self) -> dict[int, float]:
        """The same for weights scaled to sum to 1, so that empty rounds alone do not count as imbalance."""
        return {
            round(period * self._rounds_a_step): _above_rounding(squares / squared_mass - 1)
            for period, (_, squares, _, squared_mass) in self._moments.items()
            if squared_mass
        }


def _above_rounding(value: float) -> float:
    """The ledger has four digits of each influence."""
    return float(value) if value > 1e-6 else 0.0
