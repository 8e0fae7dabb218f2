"""How the round's direction d moves the model x."""

from dataclasses import dataclass

import torch

from fedtide_strategies.round import Mask, Need, Phase, Round, Stage, StageState, Step
from fedtide_strategies.stages.aggregation import plus


@dataclass(frozen=True)
class Window(Stage):
    """x ← x + d, and when the window closes x ← x₀ + η (x − x₀), where x₀ is the model at its start."""

    phase = Phase.STEP
    per_client = ()

    amplification: float = 1.0

    def apply(self, state: StageState, step: Step) -> StageState:
        before = step.model.parameters
        after = before if step.direction is None else plus(before, step.direction)
        step.direction = None  # For a large model, making the average is the peak in memory.
        if self.amplification != 1:
            state = {"start": state.get("start", before)}
            if step.round.closes_window:
                after, state = torch.lerp(state["start"], after, self.amplification), {}
                step.amplified = True
        step.model = step.model._replace(parameters=after)
        return state


class HeldWindow(Window):
    """x stays fixed while each client trains once, and takes all the directions when the window closes."""

    needs = Need.HELD_MODEL | Need.FRESH_UPDATES

    def eligible(self, state: StageState, round: Round) -> Mask:
        return round.reachable & (round.history.last_counted < round.window_start)

    def apply(self, state: StageState, step: Step) -> StageState:
        pending = state.get("pending", step.model.parameters)
        pending = pending if step.direction is None else plus(pending, step.direction)
        if not step.round.closes_window:
            return {"pending": pending}
        step.model = step.model._replace(parameters=pending)
        return {}
