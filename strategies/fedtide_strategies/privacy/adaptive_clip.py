"""A clip norm that follows the updates' median norm (Andrew et al., 2021, arXiv 1905.03871).

In place of its update, a client adds (√(1 − s) clip(Δ) / C, √s b) to the sum, where C is the round's clip
norm and b is 1 if Δ was longer than that. The norm of this is at most 1, and it is 0 for an update of 0. So
the noise and the guarantee are those of a fixed clip norm of 1. The next C follows from the noisy sum alone:

    C ← C exp(rate × (the share of clients with b = 1, less a half))
"""

import logging
import math
from dataclasses import dataclass, replace

from torch import Tensor

from fedtide_proto import secret_randomness
from fedtide_proto.messages.privacy import CLIPPED
from fedtide_strategies.privacy.stages import NoisyMean, add_clipped
from fedtide_strategies.round import Floats, Plan, StageState, Step

log = logging.getLogger("fedtide")

FIRST_CLIP = 0.1
COUNT_SHARE = 0.05
"""s. It makes the noise in the model 2.6% larger."""
FIRST_RATE, LAST_RATE, SETTLING_ROUNDS = 1.0, 0.02, 10
"""The rate falls as 1 / round, because noise cancels less well across rounds whose clip norms differ."""
TOLERATED_NOISE = 0.25
"""In a small cohort the share has more noise than this, and the rate is lowered so that C does not wander."""


@dataclass(frozen=True)
class AdaptiveNoisyMean(NoisyMean):
    """`clip` is the first round's."""

    clients_clip: bool = False
    """Whether the clients must be told the clip norm, as the server sees only their sum."""

    def current_clip(self, state: StageState) -> float:
        return float(state.get("clip", self.clip))

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        """Log the clip norm ten times in a run. Only now is the round that chose it safely stored."""
        if plan.round.number % -(-self.mechanism.limits.rounds // 10) == 0:
            log.info("Privacy: the clip norm is now %.2g.", self.current_clip(state))
        return replace(plan, clip=self.current_clip(state)) if self.clients_clip else plan

    def _noisy_sum(self, state: StageState, step: Step, weights: Floats) -> tuple[Tensor, StageState]:
        round, clip, deviation = step.round, self.current_clip(state), self.mechanism.deviation
        total, buffers = self._noise(state.get("buffers", {}), len(round.model.parameters) + 1, deviation)
        unit = clip / math.sqrt(1 - COUNT_SHARE)
        for client, update in step.updates.items():
            was_clipped = add_clipped(total[:-1], update.delta, clip, weights[client] / unit)
            # In a secure sum the clients have clipped their own updates, and this is the mean of their bits.
            bit = update.metrics.get(CLIPPED, 0.5) if step.shares else was_clipped
            total[-1] += math.sqrt(COUNT_SHARE) * weights[client] * min(max(bit, 0), 1)
        secret_randomness.rounded(total, deviation)

        divisor = self.divisor(round.target, round.members)
        excess = (float(total[-1]) / math.sqrt(COUNT_SHARE) - weights[step.counted].sum() / 2) / divisor
        rate = max(LAST_RATE, FIRST_RATE / (1 + round.number / SETTLING_ROUNDS))
        rate /= max(1.0, deviation / math.sqrt(COUNT_SHARE) / divisor / TOLERATED_NOISE)
        return total[:-1].mul_(unit), {"buffers": buffers, "clip": clip * math.exp(rate * excess)}
