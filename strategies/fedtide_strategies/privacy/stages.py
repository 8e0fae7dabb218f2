"""The stages that [privacy] adds to a recipe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from fedtide_proto import secret_randomness
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import Update
from fedtide_strategies.round import (
    Floats,
    Mask,
    Missed,
    Need,
    Phase,
    Round,
    Stage,
    StageState,
    Step,
    changed,
)
from fedtide_strategies.stages.aggregation import norm

if TYPE_CHECKING:  # They import SciPy, which other runs do without.
    from fedtide_strategies.privacy.accounting import Mechanism
    from fedtide_strategies.privacy.noise import TurnBounds


def may_take_turn(limits: TurnBounds, round: Round) -> Mask:
    """It reads the history, which no stage can change and which outlasts a client's removal."""
    turns, last = round.history.times_counted, round.history.last_counted
    rested: Mask = (last == 0) | (round.number - last >= limits.separation)
    return rested & (turns < limits.turns)


@dataclass(frozen=True)
class TurnLimits(Stage):
    """Only a counted update is a turn, because no other enters the sum."""

    phase = Phase.SELECT
    in_warmup = True

    limits: TurnBounds

    def eligible(self, state: StageState, round: Round) -> Mask:
        return round.reachable & may_take_turn(self.limits, round)


@dataclass(frozen=True)
class NoisyMean(Stage):
    """Replaces every update by (Σ_S w_n clip(Δ_n) + e) / (m w̄), with w_n = p_n / max p and noise e.

    It comes first, so every other stage sees only the noisy mean and cannot weaken the guarantee.
    """

    phase = Phase.PROTECT
    needs = Need.FRESH_UPDATES
    in_warmup = True
    per_client = ()

    mechanism: Mechanism
    clip: float
    cohort: int
    """m, unless the roster is smaller. With the number of replies for m, the noise would not cancel."""

    def working_vectors(self, members: int, cohort: int) -> int:
        return 4 * len(self.mechanism.noise.decays) + 8

    def divisor(self, target: Floats, members: int) -> float:
        """m w̄."""
        return float(min(self.cohort, members) * target.sum() / target.max() / members)

    def apply(self, state: StageState, step: Step) -> StageState:
        round, limits = step.round, self.mechanism.limits
        if round.number > limits.rounds or step.late or not may_take_turn(limits, round)[step.counted].all():
            raise InputError(
                f"Round {round.number} would break the limits on turns that [privacy] relies on. A stage "
                "must not ask clients that `round.reachable` leaves out."
            )
        weights = round.target / round.target.max()
        total, state = self._noisy_sum(state, step, weights)
        mean = total.div_(self.divisor(round.target, round.members)).to(round.dtype)

        # A round with no replies takes its step too, since later rounds will subtract this noise.
        step.direction, step.notes.update_norm = mean, norm(mean)
        step.shares = {client: weights[client] for client in step.updates}
        step.scale = sum(step.shares.values()) / self.divisor(round.target, round.members)
        _, floats, integers = round.model
        steps, spread = _pooled_steps(step)
        noisy = Update(mean, floats, integers, examples=1, loss=0.0, steps=steps, steps_spread=spread)
        step.updates = dict.fromkeys(step.updates, noisy)
        # The buffers are secret, so none is kept once no round can follow.
        return {} if round.number == limits.rounds else state

    def _noisy_sum(self, state: StageState, step: Step, weights: Floats) -> tuple[Tensor, StageState]:
        deviation = self.mechanism.deviation * self.clip
        total, buffers = self._noise(state, len(step.round.model.parameters), deviation)
        for client, update in step.updates.items():
            add_clipped(total, update.delta, self.clip, weights[client])
        return secret_randomness.rounded(total, deviation), buffers

    def _noise(self, buffers: StageState, size: int, deviation: float) -> tuple[Tensor, StageState]:
        fresh = secret_randomness.normal(size, deviation)
        noise, after = self.mechanism.noise.step([buffers[j] for j in sorted(buffers)], fresh)
        return noise, {str(j): S for j, S in enumerate(after)}


def _pooled_steps(step: Step) -> tuple[int, float]:
    """Their mean and relative deviation. Clients tell their steps only if counts are disclosed."""
    weights, updates = step.round.target[step.counted], step.updates.values()
    steps, spreads = np.array([(update.steps, update.steps_spread) for update in updates]).reshape(-1, 2).T
    if not (weights * steps).any():
        return 0, 0.0
    mean = np.average(steps, weights=weights)
    variance = np.average((steps - mean) ** 2 + (steps * spreads) ** 2, weights=weights)
    return round(mean), float(np.sqrt(variance) / mean)


def add_clipped(total: Tensor, delta: Tensor, clip: float, weight: float) -> bool:
    """Add a clipped and weighted update, and tell whether it was too long. One with NaN counts as zero."""
    delta = delta.double()
    if not np.isfinite(length := norm(delta)):
        return False
    total.add_(delta, alpha=weight * clip / max(clip, length))
    return length > clip


def largest_share(target: Floats) -> Floats:
    """The most of a secure sum that each of its clients may have: a half, or more if the target says so."""
    return np.maximum(0.5, target / (target.sum() or 1.0))


class ShareLimit(Stage):
    """Lowers a weight that is over `largest_share`, or the secure sum would nearly be one update."""

    phase = Phase.WEIGH
    in_warmup = True

    def apply(self, state: StageState, step: Step) -> StageState:
        if len(step.updates) < 2:
            return state
        top = int(step.weights.argmax())
        if step.shares:  # The sum has been taken. Clients may have dropped out since the limit was set.
            shares = np.array([step.shares[client] for client in step.updates])
            most = shares[top] / shares.sum()
        else:
            most = largest_share(step.round.target[step.counted])[top]
        if step.weights[top] > (most + 1e-9) * step.weights.sum():
            others = step.weights.sum() - step.weights[top]
            step.weights = changed(step.weights, np.array([top]), others * most / (1 - most))
        return state


class SiteBudgets(Stage):
    """Stops asking a site that has said that its budget is spent. The site itself enforces the budget."""

    phase = Phase.SELECT
    in_warmup = True
    per_client = ("spent",)

    def init(self, clients: int) -> StageState:
        return {"spent": np.zeros(clients, bool)}

    def eligible(self, state: StageState, round: Round) -> Mask:
        return np.asarray(round.reachable & ~state["spent"])

    def apply(self, state: StageState, step: Step) -> StageState:
        spent = [client for client, miss in step.missed.items() if miss.reason == Missed.BUDGET_SPENT]
        return {"spent": changed(state["spent"], np.array(spent), True)} if spent else state
