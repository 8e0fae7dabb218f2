"""From the weights q in a ledger to each client's weight in the steps that the model really took."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtide.analysis.participation.chunks import Stretch, running
from fedtide.analysis.run_log import RunLog
from fedtide_strategies.round import Floats, Indices


@dataclass(frozen=True)
class UpdateRule:
    """What a strategy does with the weights. The defaults are FedAvg."""

    name: str = "fedavg"
    first_round: int = 1
    """The first after the warm-up, which is plain FedAvg and says nothing about the strategy."""
    memory: float = 0.0
    """The share β of a client's latest update, or control variate, that acts while it is away."""
    amplification: float = 1.0
    last_window_end: int = 0

    @classmethod
    def of(cls, history: RunLog) -> Self:
        experiment = history.run.experiment
        if history.rounds <= experiment.warmup.rounds:
            return cls()
        keys = experiment.strategy.model_extra or {}
        return cls(
            experiment.strategy.name,
            experiment.warmup.rounds + 1,
            keys.get("beta", 1.0) if history.run.facts.get("remembers_clients") else 0.0,
            keys.get("amplification", 1.0),
            history.last_window_end,
        )

    @property
    def holds_model(self) -> bool:
        return self.name == "wait-for-all"


@dataclass(frozen=True)
class Steps:
    """A row for each step of the model: a round, or a whole window where the model is held through it."""

    rounds: Indices
    """The round in which each step ends."""
    replies: Floats
    """q"""
    effective: Floats
    """The weight on each client's latest update, be that new or remembered."""


class Influence:
    def __init__(self, method: UpdateRule, target: Floats) -> None:
        self._method, self._target = method, target
        self._pending = np.zeros(len(target))
        self._heard = np.zeros(len(target), bool)
        self._remembered = self._heard

    def steps(self, stretch: Stretch) -> Steps:
        if self._method.holds_model:
            return self._whole_windows(stretch)
        effective = self._with_memory(stretch) if self._method.memory else stretch.weights
        return Steps(stretch.rounds, stretch.weights, effective)

    def _whole_windows(self, stretch: Stretch) -> Steps:
        sums = running(np.add, self._pending, stretch.weights)
        at_ends = sums[stretch.closes_window]
        self._pending = sums[-1] - at_ends[-1] if len(at_ends) else sums[-1]
        windows = np.diff(at_ends, axis=0, prepend=0)
        return Steps(stretch.rounds[stretch.closes_window], windows, windows)

    def _with_memory(self, stretch: Stretch) -> Floats:
        """In d = β Σ p h + Σ q (Δ − β h), a remembered client weighs β p + (1 − β) q, and any other q.

        Control variates act alike, with β = 1, but only through the replies: in proportion to Σ q.
        auto shares p out among the clients heard from. How far it wears their updates is not in the ledger.
        """
        name, beta, weights = self._method.name, self._method.memory, stretch.weights
        heard = running(np.logical_or, self._heard, stretch.counted)
        stores = stretch.closes_window | (name != "amplified-scaffold")
        latest_store = np.maximum.accumulate(np.where(stores, np.arange(1, len(stores) + 1), 0))
        remembered = np.vstack([self._remembered, heard])[np.append(0, latest_store)]
        self._heard, self._remembered = heard[-1], remembered[-1]
        scale = weights.sum(1) if name.endswith("scaffold") else stretch.counted.any(1)
        if name == "auto":
            scale = scale / np.einsum("tn,n->t", heard, self._target).clip(1e-300)
        return np.where(remembered[:-1], np.outer(beta * scale, self._target) + (1 - beta) * weights, weights)
