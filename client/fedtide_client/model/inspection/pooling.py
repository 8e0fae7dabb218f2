"""Pools a function's values on several batches into its value on all of them, without keeping any output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

from fedtide_client.errors import Attempt
from fedtide_client.model.inspection.watchers import Reductions

Function = Callable[[Any, Any], Any]
"""Maps outputs and targets to one number."""


class BatchValue(NamedTuple):
    """A function's value on one batch, and the sums and means that went into it."""

    rows: int
    value: float
    terms: list[tuple[float, float | None]]
    denominator: float | None
    """Set if the value is itself a mean."""
    failed: bool = False

    @classmethod
    def of(cls, result: Any, watcher: Reductions, rows: int) -> "BatchValue":
        terms = [(float(term.value), _number(term.denominator)) for term in watcher.terms]
        return cls(rows, float(result), terms, _number(watcher.denominator_of(result)))


def _number(value: SupportsFloat | None) -> float | None:
    return None if value is None else float(value)


def measure(function: Function, outputs: Any, targets: Any, rows: int) -> BatchValue:
    """A function may be undefined on a batch, as AUC is on one class. Its value is then NaN."""
    with Attempt():
        with Reductions() as watcher:
            result = function(outputs, targets)
        return BatchValue.of(result, watcher, rows)
    return BatchValue(rows, math.nan, [], None, failed=True)


def by_rows(values: list[BatchValue]) -> float:
    """Exact for a mean over examples."""
    return sum(batch.value * batch.rows for batch in values) / sum(batch.rows for batch in values)


def by_denominators(values: list[BatchValue]) -> float | None:
    """Exact for a mean over anything else that adds up, such as labelled tokens or class weights."""
    means = [(batch.value, batch.denominator) for batch in values if batch.denominator is not None]
    # A loss may return 0 or NaN at once for a batch with no label.
    others = [batch.value for batch in values if batch.denominator is None]
    return _pooled(means) if means and not any(v and not math.isnan(v) for v in others) else None


def mean(values: list[BatchValue]) -> float:
    pooled = by_denominators(values)
    return by_rows(values) if pooled is None else pooled


def by_terms(values: list[BatchValue], function: Function, batches: Sequence[Any]) -> float | None:
    """Exact for any formula of sums and means, such as F1 or perplexity.

    The function runs once more with the pooled terms in place of its own. It does so on `batches` of two
    sizes, to show that nothing else of a batch enters the formula.
    """
    if len({tuple(denominator is None for _, denominator in batch.terms) for batch in values}) > 1:
        return None
    pooled = [_pooled(list(term)) for term in zip(*(batch.terms for batch in values), strict=True)]
    results = set()
    with Attempt():
        for outputs, targets in batches:
            with Reductions(pooled):
                result = function(outputs, targets)
            results.add(float(result))
        return results.pop() if pooled and len(results) == 1 else None
    return None


def _pooled(term: list[tuple[float, Any]]) -> float:
    if term[0][1] is None:
        return sum(value for value, _ in term)
    total = sum(denominator for _, denominator in term)
    return float(sum(value * own for value, own in term if own) / total) if total else math.nan
