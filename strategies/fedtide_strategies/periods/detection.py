"""The lag at which availability comes back: an exact repeat, or else a peak in its autocorrelation.

Chance, Markov chains, joiners and leavers only make rounds less alike the further apart they are. So the
evidence for a cycle is a rise: rounds a cycle apart are more alike than rounds at some shorter distance.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedtide_strategies.round import Floats

Checksums = NDArray[np.uint32]
Sketches = NDArray[np.float32]

_FEWEST_BITS = 15.0
"""An exact repeat counts if its chance under random availability is below 2^−bits."""
_CERTAIN, _LIKELY = 5.0, 3.0
"""The standard errors that a rise needs to prove a cycle, and to be a candidate for its length."""
_WIDESPREAD = 2.5
"""A rise must rest on at least the square of this many rows."""
_COMPARABLE = 0.6
"""A shorter lag wins if its rise is this share of the greatest, since a cycle's multiples rise as well."""
_SHORTEST_LAG, _LONGEST_LAG = 8, 32
"""In rows of one level. Other lags show better at other levels."""


class _Peak(NamedTuple):
    rounds: float
    rise: float
    score: float


def find(checksums: Checksums, levels: Sequence[Sketches]) -> int | None:
    """The cycle in rounds. A row of `levels[k]` is the mean sketch of 2^k rounds."""
    exact = _exact_period(checksums)
    if exact == 1:
        return None
    if exact and _bits_of_repeat(checksums, exact, levels) >= _FEWEST_BITS:
        # A replayed trace repeats exactly, as a week does, but its cycle is the day inside it.
        inner = _rough_period(
            [rows[len(rows) - min(len(rows), exact >> k) :] for k, rows in enumerate(levels)]
        )
        return _refined(inner, checksums) if inner and inner < exact / 4.5 else exact
    rough = _rough_period(levels)
    return _refined(rough, checksums) if rough else None


def _exact_period(checksums: Checksums) -> int | None:
    """The shortest period of the whole record, if the record holds it twice."""
    record, size = checksums.tobytes(), checksums.itemsize
    period = record.find(record[: -(-len(checksums) // 2) * size], size) // size
    return period if period > 0 and np.array_equal(checksums[period:], checksums[:-period]) else None


def _bits_of_repeat(checksums: Checksums, period: int, levels: Sequence[Sketches]) -> float:
    """The bits needed to encode the repeated rounds, as Markov chains or as independent draws."""
    repeated = checksums[period - 1 :]
    rounds = len(repeated) - 1
    changing = max(1, *(int((rows != rows[:1]).any(0).sum()) for rows in levels))
    changes = max(int((repeated[1:] != repeated[:-1]).sum()), 2 * changing * (rounds // period))
    rate = min(0.5, changes / (changing * rounds))
    counts = np.unique(checksums[:period], return_counts=True)[1]
    if 1 < counts.max() == period - 1 and rounds < 2 * period:
        return 0  # Any two one-round outages look like this.
    return changing * rounds * min(_entropy(np.array([rate, 1 - rate])), _entropy(counts / period))


def _entropy(shares: Floats) -> float:
    return float(-(shares * np.log2(shares)).sum())


def _rough_period(levels: Sequence[Sketches]) -> float | None:
    peaks = [peak for level, rows in enumerate(levels) for peak in _peaks(rows, 2**level)]
    best = max((peak for peak in peaks if peak.score >= _CERTAIN), key=lambda peak: peak.rise, default=None)
    if best is None:
        return None
    rivals = [
        peak
        for peak in peaks
        if peak.rise >= _COMPARABLE * best.rise
        and (peak.score >= _LIKELY or any(abs(k * peak.rounds / best.rounds - 1) < 0.05 for k in (2, 3, 4)))
    ]
    shortest = min(peak.rounds for peak in rivals)
    # Neighbouring levels see the same peak.
    return float(np.mean([peak.rounds for peak in rivals if peak.rounds < 1.2 * shortest]))


def _peaks(sketches: Sketches, block: int) -> Iterator[_Peak]:
    """The peaks of one level, whose rows stand for `block` rounds each."""
    first, last = 2 if block == 1 else _SHORTEST_LAG, min(_LONGEST_LAG, len(sketches) // 2)
    if last < first or (sketches == sketches[0]).all():
        return
    rows = sketches - sketches.mean(0)
    variance = float(np.square(rows).sum()) / len(rows)
    distances = _distances(rows, last + _peak_radius(last))
    likeness = 1 - np.nanmean(distances, 0) / (2 * variance)
    # Fisher's transform: chance seldom gives a correlation near ±1.
    fisher_z = np.arctanh(likeness.clip(-0.98, 0.98))
    spread = None
    for lag in range(first, last + 1):
        if not likeness[lag - 1] < likeness[lag] >= likeness[lag + 1]:
            continue
        start = lag - _peak_radius(lag)
        near = likeness[start : lag + _peak_radius(lag) + 1]
        if likeness[lag] < near.max():
            continue
        trough = 1 + int(likeness[1:lag].argmin())
        rise = likeness[lag] - likeness[trough]
        score = (fisher_z[lag] - fisher_z[trough]) * math.sqrt(max(0, len(rows) - lag - 3) / 2)
        if score * math.sqrt(rows.shape[1]) < _LIKELY:
            continue  # Too faint even for independent clients, whose spread is the least.
        spread = spread or _spread(rows, likeness, variance)
        score /= math.sqrt(spread)
        if not _widespread(distances[:-lag, trough] - distances[:-lag, lag]):
            score = 0
        top = (near - likeness[lag] + rise / 2).clip(0)
        centre = start + float((np.arange(len(top)) * top).sum() / top.sum())
        yield _Peak(centre * block, rise * variance, score)


def _peak_radius(lag: int) -> int:
    """How far to either side a peak must be the highest point."""
    return max(1, lag // 4)


def _distances(rows: Sketches, most: int) -> Floats:
    """[t, lag] is the squared distance from row t to row t + lag, or NaN past the end."""
    padded = np.concatenate([rows, np.full((most, rows.shape[1]), np.nan, np.float32)])
    squares = np.square(padded).sum(1, dtype=np.float64)
    windows = sliding_window_view(padded, most + 1, axis=0).swapaxes(1, 2)
    products = np.matmul(windows, rows[:, :, None])[:, :, 0]
    distances: Floats = squares[: len(rows), None] + sliding_window_view(squares, most + 1) - 2 * products
    return distances


def _spread(rows: Sketches, likeness: Floats, variance: float) -> float:
    """The variance of a correlation with no cycle, times the rows behind it (Bartlett, 1946).

    It grows when clients change slowly, and when they move together and so count as few.
    """
    # Not `@`: waking BLAS's threads for so small a product costs ten times the product.
    covariances = np.einsum("tj,tk->jk", rows, rows), np.einsum("tj,tk->jk", rows[1:], rows[:-1])
    same, adjacent = (np.square(matrix / (len(rows) * variance)).sum() for matrix in covariances)
    memory = np.minimum.accumulate(likeness[1:]).clip(0)
    together = min(1, adjacent / memory[0] ** 2) if memory[0] else 0
    return float(same + 2 * together * np.square(memory).sum())


def _widespread(rises: Floats) -> bool:
    """Whether many rows show the rise, and not only a few, as two outages some way apart would."""
    return bool(rises.sum() > _WIDESPREAD * np.sqrt(np.square(rises).sum()))


def _refined(rough: float, checksums: Checksums) -> int:
    """Refine a rough period to the nearby gap after which the same change of clients usually recurs."""
    times = np.flatnonzero(checksums[1:] != checksums[:-1])
    changes = checksums[times].astype(np.uint64) << np.uint64(32) | checksums[times + 1]
    order = np.argsort(changes, kind="stable")
    gaps = np.diff(times[order])[np.diff(changes[order]) == 0]
    near = gaps[abs(gaps - rough) <= rough / 16]
    if len(near) > 1 and (votes := np.bincount(near)).max() > len(near) / 2:
        return int(votes.argmax())
    return round(rough)
