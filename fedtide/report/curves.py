"""Learning curves, pooled over seeds and thinned to a line with a band that keeps every extreme."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtide.analysis.run_log import RunLog
from fedtide_strategies.round import Floats

POINTS_IN_ALL = 20_000
MOST_POINTS = 600
POINTS_A_CYCLE = 8
"""A cycle keeps its shape with this many points, and fewer would alias it."""


def curves_of(groups: Sequence[Sequence[RunLog]]) -> list[dict[str, Any]]:
    """For each group and metric the `whole` run, and if any had to be thinned, also a `close` view."""
    names = {name for seeds in groups for log in seeds for name in log.curves}
    most = min(max(POINTS_IN_ALL // (len(groups) * len(names) or 1), 30), MOST_POINTS)
    # The same rounds for every group: the last that most of them reached.
    end = sorted(max(log.rounds for log in seeds) for seeds in groups)[len(groups) // 2]
    cycles = [next((log.cycle for log in seeds if log.cycle), None) for seeds in groups]
    start = end - max(map(close_up_rounds, cycles))
    curves = []
    for seeds, cycle in zip(groups, cycles, strict=True):
        views = {}
        for name in sorted({name for log in seeds for name in log.curves}):
            points = np.concatenate([log.curves[name] for log in seeds if name in log.curves])
            views[name] = {"whole": thinned(points, most, cycle)}
            last = points[(start < points[:, 0]) & (points[:, 0] <= end)]
            if start > 0 and len(np.unique(last[:, 0])) > 1:
                views[name]["close"] = thinned(last, most, cycle)
        curves.append(views)
    return curves


def thinned(points: Floats, most: int, cycle: int | None) -> dict[str, Any]:
    """`points` are rows of round, steps, time and value, from any number of seeds."""
    points = points[np.argsort(points[:, 0], kind="stable")]
    rounds, values = points[:, 0], points[:, 3]
    few = len(np.unique(rounds)) <= most
    width = 1 if few else bucket_width(int(rounds[-1] - rounds[0]) + 1, most, cycle)
    # Counted from the end, so that the bucket cut short is the first, where the curve is steep anyway.
    starts = np.flatnonzero(np.diff((rounds[-1] - rounds) // width, prepend=np.inf))
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    # Where a slow seed ends early, the mean time of the others would step back.
    steps, time = np.maximum.accumulate(means[:, 1:3]).T
    return {
        "width": width,
        "round": means[:, 0].round().astype(int).tolist(),
        "steps": steps.round().astype(int).tolist(),
        "time": rounded(time),
        "mean": rounded(means[:, 3]),
        "low": rounded(np.minimum.reduceat(values, starts)),
        "high": rounded(np.maximum.reduceat(values, starts)),
    }


def rounded(values: Floats | list[float], digits: int = 5) -> list[float]:
    """Round, and clip to what JSON and a chart can hold."""
    return [float(f"{value:.{digits}g}") for value in np.nan_to_num(values).clip(-1e300, 1e300).tolist()]


def rounded_or_none(values: Floats, digits: int = 5) -> list[float | None]:
    return [
        own if known else None
        for own, known in zip(rounded(values, digits), np.isfinite(values), strict=True)
    ]


def bucket_width(rounds: int, most: int, cycle: int | None) -> int:
    """Rounds for each point: few enough to follow the cycle, or else whole cycles, which cannot alias."""
    width = -(-rounds // most)
    if cycle and width > max(1, cycle / POINTS_A_CYCLE):
        return -(-width // cycle) * cycle
    return width


def close_up_rounds(cycle: int | None) -> int:
    """The number of last rounds that are also shown apart, so that a cycle can be seen in any run."""
    return max(5 * (cycle or 0), 120)
