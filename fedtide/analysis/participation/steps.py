"""From a ledger's rounds to the steps that the model took: its rounds, or windows if it is held in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedtide.analysis.participation.chunks import Chunk, accumulate, chunk_length
from fedtide.analysis.participation.method import Method
from fedtide_strategies.round import Floats


class Steps(NamedTuple):
    size: Floats
    """For each step, its step size times its amplification."""
    weights: Floats
    """By step and client, the influence in units of that size and of the usual number of local steps."""
    target: Floats


class ModelSteps:
    """Give each method every chunk once, in order."""

    def __init__(self, method: Method, clients: int) -> None:
        self._method = method
        self._held_replies, self._held_influence = _Windows(clients), _Windows(clients)
        self.longest_span = 1
        """The most rounds that one record of influence has covered."""
        self._span, self._span_size, self._span_target = 0, 0.0, np.zeros(clients)

    def replies(self, chunk: Chunk) -> Floats:
        """The weights q."""
        return self._held_replies.sums(chunk, chunk.weights) if self._method.traits.holds else chunk.weights

    def influence(self, chunk: Chunk) -> Iterator[Steps]:
        method, target = self._method, chunk.interval.target
        if method.traits.holds:
            ends = chunk.closes_window
            influence = self._held_influence.sums(chunk, chunk.influence)
            yield self._steps(chunk.rounds[ends], chunk.lr[ends], influence, target)
        elif chunk.recorded.all() and not self._span:
            yield self._steps(chunk.rounds, chunk.lr, chunk.influence, target)
        else:
            yield from self._spread(chunk)

    def _steps(self, rounds: np.ndarray, lr: Floats, influence: Floats, target: Floats) -> Steps:
        method = self._method
        # An unfinished last window has not been amplified.
        gain = np.where(rounds <= method.last_window_end, method.traits.amplification, 1.0)
        return Steps(
            gain * lr, influence / np.where(lr > 0, lr * method.usual_steps, np.inf)[:, None], target
        )

    def _spread(self, chunk: Chunk) -> Iterator[Steps]:
        """On a large roster a record covers several rounds, and each of them gets an equal part."""
        start, target = 0, chunk.interval.target
        for end in (np.flatnonzero(chunk.recorded) + 1).tolist():
            self._extend_span(chunk.lr[start:end], target)
            span, size, row = self._span, self._span_size, slice(end - 1, end)
            mean_target = self._span_target / size if size else target
            one = self._steps(chunk.rounds[row], np.array([size]), chunk.influence[row], mean_target)
            for done in range(0, span, most := chunk_length(len(target))):
                rows = min(most, span - done)
                yield Steps(one.size.repeat(rows) / span, one.weights.repeat(rows, 0), mean_target)
            self.longest_span, start = max(self.longest_span, span), end
            self._span, self._span_size, self._span_target = 0, 0.0, np.zeros(len(target))
        self._extend_span(chunk.lr[start:], target)

    def _extend_span(self, lr: Floats, target: Floats) -> None:
        self._span, self._span_size = self._span + len(lr), self._span_size + float(lr.sum())
        self._span_target += lr.sum() * target


class _Windows:
    def __init__(self, clients: int) -> None:
        self._pending = np.zeros(clients)

    def sums(self, chunk: Chunk, rows: Floats) -> Floats:
        """For each window that closes in the chunk."""
        sums = accumulate(np.add, self._pending, rows)
        at_ends = sums[chunk.closes_window]
        self._pending = sums[-1] - at_ends[-1] if len(at_ends) else sums[-1]
        return np.diff(at_ends, axis=0, prepend=0)
