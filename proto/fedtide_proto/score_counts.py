"""A classifier's scores as counts in fixed bins. Counts add, so they describe one site or many."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedtide_proto import intervals
from fedtide_proto.intervals import Floats, Interval

Counts = NDArray[np.int64]

SCORES = 1 / (1 + np.exp(-np.linspace(-10, 10, 201)))
"""The probability that each bin stands for. Equal steps of the log odds also resolve rare outcomes."""
SIZE = 2 * (len(SCORES) + 2)
CALIBRATION_BINS = 10


def auc(counts: Counts) -> float:
    """From a row of negatives and positives for each score, in rising order. A tie counts as a half."""
    negatives, positives = counts.T.astype(float)
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))


def exact_auc(scores: Floats, positive: NDArray[np.bool_]) -> float:
    """The area under the ROC curve. NaN if the rows have only one class."""
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return math.nan
    return auc(count_by(np.unique(scores, return_inverse=True)[1], positive))


def count_by(keys: NDArray[np.integer], positive: NDArray[np.bool_], size: int = 0) -> Counts:
    """A row of negatives and positives for each key."""
    counts = np.bincount(2 * keys + positive, minlength=2 * max(size, int(keys.max()) + 1))
    return counts.reshape(-1, 2)


@dataclass(frozen=True)
class ScoreCounts:
    """With more than two classes, a score is the confidence in a prediction, and positive means correct."""

    bins: Counts
    confusion: Counts
    """Two classes: the negatives and positives under the threshold, and those from it. Otherwise zeros."""

    @classmethod
    def of(
        cls,
        scores: Floats,
        positive: NDArray[np.bool_],
        groups: Counts,
        threshold: float | None,
        min_rows: int,
    ) -> Self:
        """Neighbouring bins are merged until each has `min_rows`, and then stand at their mean score.

        Rows with the same number in `groups` count as one for that.
        """
        fine, bins = _bin_of(scores), np.zeros((len(SCORES), 2), np.int64)
        first = 0
        for last in np.unique(fine):
            merged = (first <= fine) & (fine <= last)
            size, left = (len(np.unique(groups[rows])) for rows in (merged, fine > last))
            if size >= min_rows and not 0 < left < min_rows:
                bins[_bin_of(scores[merged].mean())] += np.bincount(positive[merged], minlength=2)
                first = last + 1
        if threshold is None:
            return cls(bins, np.zeros((2, 2), np.int64))
        return cls(bins, count_by((scores >= threshold).astype(np.int64), positive, 2))

    @classmethod
    def from_list(cls, values: list[int]) -> Self:
        rows = np.array(values, np.int64).reshape(-1, 2)
        return cls(rows[:-2], rows[-2:])

    def to_list(self) -> list[int]:
        return list(map(int, np.append(self.bins, self.confusion)))

    def metrics(self, independent: float = 1.0) -> dict[str, tuple[float, Interval | None]]:
        """Each with its interval, for which only the `independent` share of the rows counts."""
        (true_negatives, missed), (false_alarms, found) = self.confusion.tolist()
        negatives, positives = true_negatives + false_alarms, missed + found
        shares = {
            "sensitivity": (found, positives),
            "specificity": (true_negatives, negatives),
            "precision": (found, found + false_alarms),
        }
        metrics: dict[str, tuple[float, Interval | None]] = {
            name: (part / whole, intervals.of_share(part / whole, whole * independent))
            for name, (part, whole) in shares.items()
            if whole
        }
        if curve := self.calibration():
            gaps = [abs(point["score"] - point["rate"]) for point in curve]
            metrics["calibration_error"] = float(np.average(gaps, weights=[p["rows"] for p in curve])), None
        if positives and negatives and self.bins.sum(0).all():
            area = auc(self.bins)
            metrics["auc"] = area, intervals.of_auc(area, positives * independent, negatives * independent)
        return metrics

    def calibration(self) -> list[dict[str, float]]:
        """For each tenth of the scale that has rows: their mean score, and the rate of positives."""
        tenth, rows = (SCORES * CALIBRATION_BINS).astype(np.int64), self.bins.sum(1)
        sums = (np.bincount(tenth, values).tolist() for values in (SCORES * rows, self.bins[:, 1], rows))
        return [
            {"score": round(score / count, 4), "rate": round(positives / count, 4), "rows": int(count)}
            for score, positives, count in zip(*sums, strict=True)
            if count
        ]


def _bin_of(scores: Floats) -> NDArray[np.int64]:
    return np.searchsorted((SCORES[1:] + SCORES[:-1]) / 2, scores)
