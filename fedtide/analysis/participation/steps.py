"""From a ledger's rounds to the steps that the model took: its rounds, or windows if it is held in them."""

from collections.abc import Iterator

import numpy as np

from fedtide.analysis.participation.chunks import Chunk, accumulate, chunk_length
from fedtide.analysis.participation.method import Method
from fedtide_strategies.round import Floats, Mask


class ModelSteps:
    """Give each method every chunk once, in order."""

    def __init__(self, method: Method, clients: int) -> None:
        self._method, self._most = method, chunk_length(clients)
        self._replies, self._influence, self._spans = _Sums(clients), _Sums(clients), _Sums(2)
        self.longest_span = 1
        """The most rounds that one record of influence has covered."""

    def replies(self, chunk: Chunk) -> Floats:
        """The weights q."""
        holds = self._method.traits.holds
        return self._replies.until(chunk.closes_window, chunk.weights) if holds else chunk.weights

    def influence(self, chunk: Chunk) -> Iterator[tuple[Floats, Floats]]:
        """Each step's amplified size, and the influence in units of that and of the usual local steps."""
        method = self._method
        ends = chunk.closes_window if method.traits.holds else chunk.recorded
        lr, spans = chunk.lr[ends], np.ones(np.count_nonzero(ends))
        if not method.traits.holds:  # On a large roster a record covers several rounds, which share it.
            lr, spans = self._spans.until(ends, np.stack([chunk.lr, np.ones(len(ends))], 1)).T
        unit = np.where(lr > 0, lr * method.usual_steps, np.inf)
        weights = self._influence.until(ends, chunk.influence) / unit[:, None]
        # An unfinished last window has not been amplified.
        gain = np.where(chunk.rounds[ends] <= method.last_window_end, method.traits.amplification, 1.0)
        self.longest_span = int(spans.max(initial=self.longest_span))
        steps = np.arange(len(spans)).repeat(spans.astype(int))
        for start in range(0, len(steps), self._most):
            rows = steps[start : start + self._most]
            yield (gain * lr / spans)[rows], weights[rows]


class _Sums:
    def __init__(self, columns: int) -> None:
        self._pending = np.zeros(columns)

    def until(self, ends: Mask, rows: Floats) -> Floats:
        """For each end, the sum of the rows since the end before it, which may be in an earlier chunk."""
        if ends.all() and not self._pending.any():
            return rows
        sums = accumulate(np.add, self._pending, rows)
        at_ends = sums[ends]
        self._pending = sums[-1] - at_ends[-1] if len(at_ends) else sums[-1]
        return np.diff(at_ends, axis=0, prepend=0)
