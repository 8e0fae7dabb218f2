"""The stages that [privacy] adds to a recipe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from fedtide_proto import secret_randomness
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import Update
from fedtide_strategies.round import Mask, Missed, Need, Phase, Round, Stage, StageState, Step, changed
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
    """m. The number of replies in its place would keep the noise of different rounds from cancelling."""

    def working_vectors(self, members: int, cohort: int) -> int:
        return 4 * len(self.mechanism.noise.decays) + 8

    def apply(self, state: StageState, step: Step) -> StageState:
        round, limits = step.round, self.mechanism.limits
        if round.number > limits.rounds or step.late or not may_take_turn(limits, round)[step.counted].all():
            raise InputError(
                f"Round {round.number} would break the limits on turns that [privacy] relies on. A stage "
                "must not ask clients that `round.reachable` leaves out."
            )
        fresh = secret_randomness.normal(len(round.model.parameters), self.mechanism.deviation * self.clip)
        total, buffers = self.mechanism.noise.step(list(state.values()), fresh)
        weights = round.target / round.target.max()
        for client, update in step.updates.items():
            delta = update.delta.double()
            if np.isfinite(length := norm(delta)):
                total.add_(delta, alpha=weights[client] * self.clip / max(self.clip, length))
        # The rounding also hides the last bits of the floating-point noise, which could betray the sum.
        mean = total.div_(self.cohort * weights.sum() / round.members).to(torch.float32).to(round.dtype)

        # A round with no replies takes its step too, since later rounds will subtract this noise.
        step.direction, step.update_norm = mean, norm(mean)
        step.shares = {client: weights[client] for client in step.updates}
        _, floats, integers = round.model
        step.updates = dict.fromkeys(step.updates, Update(mean, floats, integers, examples=1, loss=0.0))
        # The buffers are secret, so none is kept once no round can follow.
        return {} if round.number == limits.rounds else {str(j): S for j, S in enumerate(buffers)}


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
