"""The running average x̄ ← x̄ + a (x − x̄), which never feeds back into training."""

from dataclasses import dataclass

import numpy as np
import torch

from fedtide_proto.model_layout import ModelState
from fedtide_strategies.periods.absences import usual_absence
from fedtide_strategies.round import Missed, Phase, Stage, StageState, Step
from fedtide_strategies.stages.aggregation import convex_sum
from fedtide_strategies.stages.robust.bounds import top_share

NEW_OBJECTIVE = 0.1
"""A change of this share of the target makes the average start afresh, and a smaller one partly so."""


@dataclass(frozen=True)
class RunningAverage(Stage):
    """Unless a `rate` is given, it averages over a twentieth of the rounds done, and over at least a cycle.

    A shorter span would forget all but the last group of a long cycle.
    """

    phase = Phase.AVERAGE
    in_warmup = True

    rate: float | None = None

    def apply(self, state: StageState, step: Step) -> StageState:
        round = step.round
        horizon = max(1.0, round.number / 20, round.declared.cycle or 0, round.learnt_cycle or 0)
        rate = self.rate or 1 / min(horizon, round.number)
        step.average = _move_toward(step, step.average, step.model, rate)
        return state


@dataclass(frozen=True)
class AverageOverAbsences(Stage):
    """Averages over a twentieth of the rounds done, and over more if clients stay away for longer.

    It then averages twice in a row, which evens out a long cycle with less lag than one longer average.
    Models from the warm-up, or from before clients joined or were removed, served another objective,
    and are soon forgotten.
    """

    phase = Phase.AVERAGE
    in_warmup = True

    attackers: int = 0
    """So many clients cannot make it start afresh, by coming late or changing their number of examples."""

    def working_vectors(self, members: int, cohort: int) -> int:
        return 2

    def grow(self, state: StageState, added: int) -> StageState:
        return {**state, "served": np.pad(state["served"], (0, added))} if "served" in state else state

    def forget(self, state: StageState, client: int) -> StageState:
        return state

    def apply(self, state: StageState, step: Step) -> StageState:
        round, model = step.round, step.model
        absence = usual_absence(state.get("absence", 0.0), round)
        served = round.target * (round.reachable | (round.history.first_reachable > 0))
        served[[client for client, miss in step.missed.items() if miss.reason == Missed.SET_ASIDE]] = 0
        served /= served.sum() or 1.0
        change = float(np.abs(served - state.get("served", served)).sum()) / 2
        if self.attackers and change:
            change = max(
                0.0, change - max(top_share(own, self.attackers) for own in (served, state["served"]))
            )
        steady = state.get("steady", round.number - 1) * max(0.0, 1 - (change / NEW_OBJECTIVE) ** 2) + 1
        if state.get("warms_up") and not round.warms_up:
            steady = 1.0
        number = min(round.number, 2 * steady)
        # The limit keeps one long outage from holding the average back.
        span = min(0.55 * absence, number / 8)
        after: dict[str, object] = {"absence": absence, "served": served, "steady": steady}
        after["warms_up"] = round.warms_up
        if span > max(1.0, number / 40):
            first = (
                ModelState(**state["first"])
                if "first" in state
                else ModelState(*map(torch.clone, step.average))
            )
            model = _move_toward(step, first, model, 1 / span)
            after["first"] = model._asdict()
        step.average = _move_toward(step, step.average, model, 1 / max(1.0, number / 20, span))
        return after


def _move_toward(step: Step, average: ModelState, model: ModelState, rate: float) -> ModelState:
    if rate < 1:
        old = average.parameters
        out = old if old is not model.parameters and step.reusable(old) else None
        model = model._replace(parameters=torch.lerp(old, model.parameters, rate, out=out))
    if rate < 1 and model.float_buffers.numel():
        buffers = convex_sum([1 - rate, rate], [average.float_buffers, model.float_buffers])
        model = model._replace(float_buffers=buffers)
    return model
