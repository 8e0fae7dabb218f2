"""95% confidence intervals that keep their coverage on the few dozen rows that a small site holds out."""

import math

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
Floats = NDArray[np.float64]

_NORMAL = 1.959964


def of_share(share: float, count: float) -> Interval:
    """Wilson's interval for the share of `count` trials that succeeded."""
    spread = _NORMAL**2 / count
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    centre = share + spread / 2
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def of_auc(auc: float, positives: float, negatives: float) -> Interval:
    """Newcombe's (2006) fifth method: all true values whose own variance makes `auc` plausible."""
    true = np.linspace(0, 1, 10_001)
    spread = 1 + ((positives + negatives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variance = true * (1 - true) * spread / (positives * negatives)
    plausible = np.append(true[(true - auc) ** 2 <= _NORMAL**2 * variance], auc)
    return float(plausible.min()), float(plausible.max())


def of_mean(parts: Floats, weights: Floats, tail: float = 0.025) -> Interval | None:
    """For the weighted mean of independent parts. None if they are too few, or not all finite.

    A loss is small on most rows and large on a few, so Student's interval covers it only 80 to 90% of the
    time. Hall's (1992) transformation widens it on the side of the long tail.
    """
    from scipy.special import stdtrit  # It takes a fifth of a second to import.

    parts, weights = parts[weights > 0], weights[weights > 0]
    if (count := len(parts)) < 2 or not np.isfinite(parts).all():
        return None
    mean = float(np.average(parts, weights=weights))
    deviations = (parts - mean) * weights / weights.mean()
    if not (deviation := float(deviations.std(ddof=1))):
        return mean, mean
    skew = float(np.mean((deviations / deviation) ** 3)) / math.sqrt(count)
    quantiles = stdtrit(count - 1, np.array([tail, 1 - tail]))
    root = np.cbrt(1 + skew * (quantiles - skew / 6))
    skewed = 3 * (quantiles - skew / 6) / (root**2 + root + 1)
    ends = mean - deviation / math.sqrt(count) * np.r_[quantiles, skewed]
    return float(ends.min()), float(ends.max())
