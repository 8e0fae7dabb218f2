"""From the weights q in a ledger to each client's weight in the steps that the model really took."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtide.analysis.participation.chunks import Chunk, accumulate
from fedtide.analysis.run_log import RunLog
from fedtide_strategies.round import Floats


@dataclass(frozen=True)
class UpdateRule:
    """What a strategy does with the weights. The defaults are FedAvg."""

    name: str = "fedavg"
    first_round: int = 1
    """The first after the warm-up, which is plain FedAvg and says nothing about the strategy."""
    memory: float = 0.0
    """The share β of a client's latest update, or control variate, that acts while it is away."""
    amplification: float = 1.0
    period: int | None = None
    """The window's length, if the experiment gives a number."""
    windows: int = 0
    last_window_end: int = 0

    @classmethod
    def of(cls, log: RunLog) -> Self:
        experiment = log.run.experiment
        period = experiment.strategy.period if isinstance(experiment.strategy.period, int) else None
        if log.rounds <= experiment.warmup.rounds:
            return cls(period=period)
        keys = experiment.strategy.model_extra or {}
        return cls(
            experiment.strategy.name,
            experiment.warmup.rounds + 1,
            keys.get("beta", 1.0) if log.run.metadata.get("remembers_clients") else 0.0,
            keys.get("amplification", 1.0),
            period,
            log.windows,
            log.last_window_end,
        )

    @property
    def holds_model(self) -> bool:
        return self.name == "wait-for-all"


class EffectiveWeights:
    """Turns rounds into steps of the model. A step is a round, or a window if the model is held during it."""

    def __init__(self, rule: UpdateRule, target: Floats) -> None:
        self._rule, self._target = rule, target
        self._pending = np.zeros(len(target))
        self._heard = self._remembered = np.zeros(len(target), bool)

    def steps(self, chunk: Chunk) -> tuple[Floats, Floats, Floats]:
        """For each step: its amplification, the weights q on replies, and the effective weights."""
        if self._rule.holds_model:
            ends = chunk.rounds[chunk.closes_window]
            replies = effective = self._whole_windows(chunk)
        else:
            ends, replies = chunk.rounds, chunk.weights
            effective = self._with_memory(chunk) if self._rule.memory else replies
        # An unfinished last window has not been amplified.
        return np.where(ends <= self._rule.last_window_end, self._rule.amplification, 1.0), replies, effective

    def _whole_windows(self, chunk: Chunk) -> Floats:
        sums = accumulate(np.add, self._pending, chunk.weights)
        at_ends = sums[chunk.closes_window]
        self._pending = sums[-1] - at_ends[-1] if len(at_ends) else sums[-1]
        return np.diff(at_ends, axis=0, prepend=0)

    def _with_memory(self, chunk: Chunk) -> Floats:
        """In d = β Σ p h + Σ q (Δ − β h), a remembered client weighs β p + (1 − β) q, and any other q.

        Control variates act alike, with β = 1, but only through the replies: in proportion to Σ q.
        auto divides p among the clients that have replied. Its staleness decay is not in the ledger.
        """
        name, beta, weights = self._rule.name, self._rule.memory, chunk.weights
        heard = accumulate(np.logical_or, self._heard, chunk.counted)
        stores = chunk.closes_window | (name != "amplified-scaffold")
        latest_store = np.maximum.accumulate(np.where(stores, np.arange(1, len(stores) + 1), 0))
        remembered = np.vstack([self._remembered, heard])[np.append(0, latest_store)]
        self._heard, self._remembered = heard[-1], remembered[-1]
        scale = weights.sum(1) if name.endswith("scaffold") else chunk.counted.any(1)
        if name == "auto":
            scale = scale / np.einsum("tn,n->t", heard, self._target).clip(1e-300)
        return np.where(remembered[:-1], np.outer(beta * scale, self._target) + (1 - beta) * weights, weights)
