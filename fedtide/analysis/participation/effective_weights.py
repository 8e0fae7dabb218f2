"""From the weights q in a ledger to each client's weight in the steps that the model really took."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from fedtide.analysis.participation.chunks import Chunk, accumulate, chunks_of_run
from fedtide.analysis.participation.stand_ins import StandInReplay, StandInSettings
from fedtide.analysis.redaction import shown
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide_strategies.round import Floats


class Traits(NamedTuple):
    """What a method does with the weights, as `method` in `run.json` has it. The defaults are FedAvg."""

    memory: float = 0.0
    """The share β of a client's latest update, or control variate, that acts while it is away."""
    variates: bool = False
    """Whether memory acts only through the replies, as control variates do."""
    per_window: bool = False
    """Whether memory changes only when a window closes."""
    holds: bool = False
    """Whether the model stays fixed through a window."""
    amplification: float = 1.0
    stand_ins: StandInSettings | None = None
    """Set only for `auto`."""
    remembers_buffers: bool = False

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        """Read the traits from `run.json`. Any that it lacks follow from the strategy's name and keys."""
        name, keys = run.experiment.strategy.name, run.experiment.strategy.model_extra or {}
        memory = keys.get("beta", 1.0) if name == "fedstale" else 1.0
        factor = keys.get("amplification", 1.0)
        by_name = cls(
            memory=memory if run.metadata.get("remembers_clients") else 0.0,
            variates=name in ("scaffold", "amplified-scaffold"),
            per_window=name == "amplified-scaffold",
            holds=name == "wait-for-all",
            amplification=factor if isinstance(factor, int | float) else 1.0,
        )
        recorded = dict(run.metadata.get("method", {}))
        if settings := recorded.get("stand_ins"):
            recorded["stand_ins"] = StandInSettings(*(settings[key] for key in StandInSettings._fields))
        return by_name._replace(**{trait: recorded[trait] for trait in cls._fields if trait in recorded})


@dataclass(frozen=True)
class UpdateRule:
    """A method, and how far a run has got with it."""

    name: str = "fedavg"
    traits: Traits = field(default_factory=Traits)
    first_round: int = 1
    """The first after the warm-up, which is plain FedAvg and says nothing about the strategy."""
    period: int | None = None
    """The window's length, if the experiment gives a number."""
    windows: int = 0
    last_window_end: int = 0
    cohort_rates: Floats | None = None
    """The result of `StandInReplay.cohort_rates`, if cohort means stood in for clients."""

    @classmethod
    def of(cls, log: RunLog) -> Self:
        experiment = log.run.experiment
        period = experiment.strategy.period if isinstance(experiment.strategy.period, int) else None
        if log.rounds <= experiment.warmup.rounds:
            return cls(period=period)
        name, traits = shown(experiment.strategy.name), Traits.of(log.run)
        first, clients, rates = experiment.warmup.rounds + 1, len(log.run.ids), None
        if traits.stand_ins and any(
            interval.members.sum() > traits.stand_ins.few_clients for interval in log.intervals()
        ):
            chunks = (chunk.since(first) for chunk in chunks_of_run(log) if chunk.rounds[-1] >= first)
            rates = StandInReplay(clients, traits.stand_ins).cohort_rates(chunks)
        return cls(name, traits, first, period, log.windows, log.last_window_end, rates)

    @property
    def memory(self) -> float:
        return self.traits.memory

    @property
    def remembers_each_client(self) -> bool:
        return self.memory > 0 and self.cohort_rates is None

    @property
    def holds_model(self) -> bool:
        return self.traits.holds


class EffectiveWeights:
    """Turns rounds into steps of the model. A step is a round, or a window if the model is held during it."""

    def __init__(self, rule: UpdateRule, clients: int) -> None:
        self._rule = rule
        self._pending = np.zeros(clients)
        self._heard = self._remembered = np.zeros(clients, bool)
        self._stand_ins = StandInReplay(clients, rule.traits.stand_ins) if rule.traits.stand_ins else None

    def steps(self, chunk: Chunk) -> tuple[Floats, Floats, Floats]:
        """For each step: its amplification, the weights q on replies, and the effective weights."""
        size: Floats | float = 1.0
        if self._rule.holds_model:
            ends = chunk.rounds[chunk.closes_window]
            replies = effective = self._whole_windows(chunk)
        elif self._stand_ins:
            ends, replies = chunk.rounds, chunk.weights
            size, effective = self._stand_ins.weights(chunk, self._rule.cohort_rates)
        else:
            ends, replies = chunk.rounds, chunk.weights
            effective = self._with_memory(chunk) if self._rule.memory else replies
        # An unfinished last window has not been amplified.
        gain = np.where(ends <= self._rule.last_window_end, self._rule.traits.amplification, 1.0)
        return gain * size, replies, effective

    def _whole_windows(self, chunk: Chunk) -> Floats:
        sums = accumulate(np.add, self._pending, chunk.weights)
        at_ends = sums[chunk.closes_window]
        self._pending = sums[-1] - at_ends[-1] if len(at_ends) else sums[-1]
        return np.diff(at_ends, axis=0, prepend=0)

    def _with_memory(self, chunk: Chunk) -> Floats:
        """In d = β Σ p h + Σ q (Δ − β h), a remembered client weighs β p + (1 − β) q, and any other q.

        Control variates act alike, with β = 1, but only through the replies: in proportion to Σ q.
        The auto of version 0.1 divided p among the clients that had replied.
        """
        traits, weights, target = self._rule.traits, chunk.weights, chunk.interval.target
        if chunk.rounds[0] == chunk.interval.first:
            self._heard = self._heard & ~chunk.interval.forgotten
            self._remembered = self._remembered & self._heard
        heard, remembered = np.empty((2, *weights.shape), bool)
        with_set_aside = set(np.flatnonzero(chunk.set_aside.any(1)).tolist())
        for row, stores in enumerate(chunk.closes_window | (not traits.per_window)):
            if row in with_set_aside:
                self._heard = self._heard & ~chunk.set_aside[row]
                self._remembered = self._remembered & self._heard
            remembered[row] = self._remembered
            self._heard = np.logical_or(self._heard, chunk.counted[row], heard[row])
            self._remembered = self._heard if stores else self._remembered
        beta, scale = traits.memory, weights.sum(1) if traits.variates else chunk.counted.any(1)
        if self._rule.name == "auto":
            scale = scale / np.einsum("tn,n->t", heard, target).clip(1e-300)
        return np.where(remembered, np.outer(beta * scale, target) + (1 - beta) * weights, weights)
