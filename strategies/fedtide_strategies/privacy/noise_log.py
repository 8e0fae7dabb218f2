"""Tells the log how much noise the model gets, at the start and whenever the roster changes that."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fedtide_strategies.privacy.adaptive_clip import COUNT_SHARE, AdaptiveNoisyMean
from fedtide_strategies.privacy.stages import NoisyMean
from fedtide_strategies.round import Indices, Phase, Plan, Round, Stage, StageState

log = logging.getLogger("fedtide")

WARNING_SHARE = 0.25
"""A run warns if the noise's norm is this share of the furthest that the updates can move the model."""


@dataclass(frozen=True)
class NoiseLog(Stage):
    """Its state has the divisor of `noisy_mean`, by the round from which that held."""

    phase = Phase.SELECT
    in_warmup = True
    per_client = ()

    noisy_mean: NoisyMean
    rounds: int
    _said: list[object] = field(default_factory=lambda: [None, None], compare=False)
    """The divisors and the words of this process's last message."""

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        round = plan.round
        divisors = {int(first): value for first, value in self._with(state, round).items()}
        if divisors != self._said[0]:
            self.announce(divisors, round.members, len(round.model.parameters))
        return plan

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        return self._with(state, round)

    def announce(self, divisors: Mapping[int, float], members: int, parameters: int) -> None:
        mean, adaptive = self.noisy_mean, isinstance(self.noisy_mean, AdaptiveNoisyMean)
        noise = mean.mechanism.noise_in_model(self.rounds, divisors) / math.sqrt(1 - COUNT_SHARE * adaptive)
        furthest = min(self.rounds, members * mean.mechanism.limits.turns / min(mean.cohort, members))
        share = noise * math.sqrt(parameters) / furthest
        amount = f"{noise:.2g} times the clip norm" if adaptive else f"{noise * mean.clip:.2g}"
        size = (
            f"It adds about {amount} to each parameter. Its norm is {share:.0%} of the furthest that the "
            "updates can move the model"
        )
        if size != self._said[1] and share < WARNING_SHARE:
            log.info("The noise should not drown the signal. %s.", size)
        elif size != self._said[1]:
            log.warning(
                'The noise will drown the signal. %s. Use more clients, a smaller model or unit = "example".',
                size,
            )
        self._said[:] = divisors, size

    def _with(self, state: StageState, round: Round) -> StageState:
        divisor = self.noisy_mean.divisor(round.target, round.members)
        if state and math.isclose(divisor, state[max(state, key=int)], rel_tol=0.01):
            return state
        return {**state, str(round.number if state else 1): divisor}
