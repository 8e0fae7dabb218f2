"""FedAvg's convergence bounds, and the step sizes that amplification needs (Wang and Ji, 2022).

The bounds are for equal weights, uniform sampling without replacement, equally many steps and plain SGD.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Assumptions:
    smoothness: float
    """L, which must hold for every client's loss."""
    zeta_squared: float
    sigma_squared: float
    gap: float
    """D = f(x₀) − inf f."""
    clients: int
    per_round: int
    steps: int
    batch_size: float
    """Infinite for full batches."""
    rounds: int

    @property
    def chi(self) -> float:
        """A cohort's mean gradient has variance χ ζ²."""
        size, cohort = self.clients, self.per_round
        return (size - cohort) / (cohort * (size - 1)) if size > 1 else 0.0


class Term(NamedTuple):
    """coefficient × γ^power"""

    coefficient: float
    power: int


@dataclass(frozen=True)
class Bound:
    """A sum of terms in the step size γ, which holds for γ up to `limit`."""

    terms: dict[str, Term]
    limit: float

    def holds(self, lr: float) -> bool:
        return _at_most(lr, self.limit)

    def at(self, lr: float) -> dict[str, float]:
        return {name: term.coefficient * lr**term.power for name, term in self.terms.items()}

    def total(self, lr: float) -> float:
        return sum(self.at(lr).values())

    def coefficient(self, power: int) -> float:
        return sum(term.coefficient for term in self.terms.values() if term.power == power)

    def best_step(self) -> float | None:
        """The γ that minimises c₀/γ + c₁ γ + c₂ γ². None if c₀ = 0 and every smaller step is better."""
        c0, c1, c2 = map(self.coefficient, (-1, 1, 2))
        if c1 * self.limit**2 + 2 * c2 * self.limit**3 <= c0:
            return self.limit
        if c0 == 0:
            return None
        # Either term alone puts the root too high, and from above Newton's method only descends.
        lr = min(math.sqrt(c0 / c1) if c1 else math.inf, math.cbrt(c0 / (2 * c2)) if c2 else math.inf)
        while (lower := lr - (c1 * lr**2 + 2 * c2 * lr**3 - c0) / (2 * c1 * lr + 6 * c2 * lr**2)) < lr:
            lr = lower
        return lr


def error_floor(problem: Assumptions) -> Bound:
    """The error term A, which both of the general bounds share."""
    L, steps, zeta = problem.smoothness, problem.steps, problem.zeta_squared
    noise = problem.sigma_squared / problem.batch_size
    terms = {
        "sampling": Term(L * steps * problem.chi * zeta, 1),
        "gradient_noise": Term(L * noise / problem.per_round, 1),
        "noise_drift": Term(5 * L**2 * (steps - 1) * noise, 2),
        "heterogeneity_drift": Term(10 * L**2 * (steps - 1) ** 2 * zeta, 2),
    }
    return Bound(terms, 1 / (8 * L * steps))


def stationarity(problem: Assumptions) -> Bound:
    """On the mean of E|∇f|² over the rounds: 4D/(γ I T) + 4A, or for one step the tighter drift-free form."""
    floor = error_floor(problem)
    if problem.steps == 1:
        terms = {name: term for name, term in floor.terms.items() if term.power == 1}
        return Bound({"start": Term(2 * problem.gap / problem.rounds, -1)} | terms, 1 / problem.smoothness)
    terms = {name: Term(4 * term.coefficient, term.power) for name, term in floor.terms.items()}
    return Bound({"start": Term(4 * problem.gap / (problem.steps * problem.rounds), -1)} | terms, floor.limit)


@dataclass(frozen=True)
class StronglyConvex:
    """E[f(x_T) − f*] ≤ r^T D + (2A/μ)(1 − r^T), with r = 1 − γ I μ/2."""

    problem: Assumptions
    mu: float
    lr: float

    @property
    def floor(self) -> float:
        return 2 * error_floor(self.problem).total(self.lr) / self.mu

    @property
    def log_rate(self) -> float:
        """ln r, since r itself rounds to 1 for small steps."""
        return math.log1p(-self.lr * self.problem.steps * self.mu / 2)

    def gap(self, rounds: int) -> float:
        decay = rounds * self.log_rate
        return math.exp(decay) * self.problem.gap - math.expm1(decay) * self.floor

    def rounds_to(self, target: float) -> int | None:
        """The fewest rounds from which on the gap is at most `target`, or None if there is no guarantee."""
        if target <= self.floor:
            return None
        if self.problem.gap <= target:
            return 0
        return math.ceil(math.log((target - self.floor) / (self.problem.gap - self.floor)) / self.log_rate)

    def step_with_floor(self, target: float) -> float:
        """The γ below which the floor is under `target`. The floor must not be zero."""
        floor, allowed = error_floor(self.problem), target * self.mu / 2
        c1, c2 = floor.coefficient(1), floor.coefficient(2)
        return 2 * allowed / (c1 + math.sqrt(c1**2 + 4 * c2 * allowed))


class Condition(NamedTuple):
    formula: str
    value: float
    limit: float

    @property
    def met(self) -> bool:
        return _at_most(self.value, self.limit)


def amplification_conditions(problem: Assumptions, lr: float, period: int, factor: float) -> list[Condition]:
    scale = problem.smoothness * problem.steps * period
    return [
        Condition("γ ≤ 1/(12 L I P)", lr, 1 / (12 * scale)),
        Condition("γ η ≤ 1/(2 L I P)", lr * factor, 1 / (2 * scale)),
        Condition("P ≤ T/2", period, problem.rounds / 2),
    ]


def _at_most(value: float, limit: float) -> bool:
    """A limit that was typed back in, or worked out in another order, still counts as met."""
    return value <= limit * (1 + 1e-12)
