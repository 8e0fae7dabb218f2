"""The running average x̄ ← x̄ + a (x − x̄), which never feeds back into training."""

from dataclasses import dataclass

import torch

from fedtide_strategies.round import Phase, Stage, StageState, Step
from fedtide_strategies.stages.aggregation import convex_sum


@dataclass(frozen=True)
class RunningAverage(Stage):
    """Unless a `rate` is given, it looks back over a twentieth of the rounds done, and over at least a cycle.

    A shorter look would forget all but the last group of a long cycle.
    """

    phase = Phase.AVERAGE
    in_warmup = True

    rate: float | None = None

    def apply(self, state: StageState, step: Step) -> StageState:
        round, model, average = step.round, step.model, step.average
        horizon = max(1.0, round.number / 20, round.declared.cycle or 0, round.learnt_cycle or 0)
        rate = self.rate or 1 / min(horizon, round.number)
        if rate < 1:
            old = average.parameters
            out = old if old is not model.parameters and step.reusable(old) else None
            model = model._replace(parameters=torch.lerp(old, model.parameters, rate, out=out))
        if rate < 1 and model.float_buffers.numel():
            buffers = convex_sum([1 - rate, rate], [average.float_buffers, model.float_buffers])
            model = model._replace(float_buffers=buffers)
        step.average = model
        return state
