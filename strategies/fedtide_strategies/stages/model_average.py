"""The running average x̄ ← x̄ + a (x − x̄), which never feeds back into training."""

from dataclasses import dataclass

from fedtide_strategies.round import Round


@dataclass(frozen=True)
class Average:
    """Looks back over a twentieth of the rounds done, and over at least a cycle.

    A shorter look would forget all but the last group of a long cycle.
    """

    def rate(self, round: Round) -> float:
        horizon = max(1.0, round.number / 20, round.declared.cycle or 0, round.learnt_cycle or 0)
        return 1 / min(horizon, round.number)


@dataclass(frozen=True)
class FixedAverage(Average):
    fixed_rate: float

    def rate(self, round: Round) -> float:
        return self.fixed_rate
