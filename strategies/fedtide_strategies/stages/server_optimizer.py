"""How the round's direction d moves the model x: through an optimiser, if there is one, and then a window."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedtide_strategies.round import Mask, Need, Phase, Round, Stage, StageState, Step
from fedtide_strategies.stages.aggregation import plus


class ServerOptimizer(Stage, ABC):
    """Turns the round's direction into the step that the model takes.

    >>> class Halved(ServerOptimizer):
    ...     def step(self, state, round, direction):
    ...         return direction / 2, state
    >>> fedtide.simulate("demo", overrides={"rounds": 2}, recipe=fedtide.Recipe(optimizer=Halved())).rounds
    2
    """

    phase = Phase.OPTIMIZE
    per_client = ()

    @abstractmethod
    def step(self, state: StageState, round: Round, direction: Tensor) -> tuple[Tensor, StageState]:
        """The step and the next state. It is not called in a round with no replies."""

    def apply(self, state: StageState, step: Step) -> StageState:
        # A held model moves once a window, so the optimiser takes one step on the window's sum.
        if step.round.holds_model:
            if (held := state.get("held")) is not None:
                step.direction = held if step.direction is None else held + step.direction
            if not step.round.closes_window:
                state, step.direction = {**state, "held": step.direction}, None
                return state
            state = {**state, "held": None}
        if step.direction is not None:
            step.direction, state = self.step(state, step.round, step.direction)
        return state


@dataclass(frozen=True)
class Momentum(ServerOptimizer):
    """m ← β m + d, and the step is lr m (Hsu et al., 2019)."""

    lr: float = 1.0
    beta: float = 0.9

    def working_vectors(self, members: int, cohort: int) -> int:
        return 2

    def step(self, state: StageState, round: Round, direction: Tensor) -> tuple[Tensor, StageState]:
        m = self.beta * state.get("m", 0.0) + direction
        return self.lr * m, {"m": m}


@dataclass(frozen=True)
class Adam(ServerOptimizer):
    """m ← β₁ m + (1 − β₁) d and v ← β₂ v + (1 − β₂) d², and the step is lr m / (√v + τ) (Reddi et al., 2021).

    v starts at τ², and there is no bias correction.
    """

    lr: float
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def working_vectors(self, members: int, cohort: int) -> int:
        return 6

    def step(self, state: StageState, round: Round, direction: Tensor) -> tuple[Tensor, StageState]:
        m = self.beta1 * state.get("m", 0.0) + (1 - self.beta1) * direction
        v = self.second_moment(state.get("v", self.tau**2), direction.square())
        return self.lr * m / (v.sqrt() + self.tau), {"m": m, "v": v}

    def second_moment(self, v: Tensor | float, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square


class Yogi(Adam):
    """Adam with v ← v − (1 − β₂) d² sign(v − d²), which lets v fall only slowly."""

    def second_moment(self, v: Tensor | float, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * torch.sign(v - square)


@dataclass(frozen=True)
class Window(Stage):
    """x ← x + d, and when the window closes x ← x₀ + η (x − x₀), where x₀ is the model at its start."""

    phase = Phase.STEP
    per_client = ()

    amplification: float = 1.0

    def __post_init__(self) -> None:
        if self.amplification != 1:
            object.__setattr__(self, "needs", self.needs | Need.FRESH_UPDATES)

    def working_vectors(self, members: int, cohort: int) -> int:
        return 0 if self.amplification == 1 else 4

    def traits(self) -> dict[str, Any]:
        return {"amplification": self.amplification, "holds": Need.HELD_MODEL in self.needs}

    def apply(self, state: StageState, step: Step) -> StageState:
        before = step.model.parameters
        # The window's start and the average may be this very tensor.
        unshared = self.amplification == 1 and before is not step.average.parameters and step.reusable(before)
        after = before if step.direction is None else plus(before, step.direction, in_place=unshared)
        if self.amplification != 1:
            state = {"start": state.get("start", before)}
            if step.round.closes_window:
                after, state = torch.lerp(state["start"], after, self.amplification), {}
                step.notes.amplified = True
        step.model = step.model._replace(parameters=after)
        return state


class HeldWindow(Window):
    """x stays fixed while each client trains once, and takes all the directions when the window closes."""

    needs = Need.HELD_MODEL | Need.FRESH_UPDATES

    def working_vectors(self, members: int, cohort: int) -> int:
        return 4

    def eligible(self, state: StageState, round: Round) -> Mask:
        return round.reachable & (round.history.last_counted < round.window_start)

    def apply(self, state: StageState, step: Step) -> StageState:
        pending = state.get("pending", step.model.parameters)
        pending = pending if step.direction is None else plus(pending, step.direction)
        if not step.round.closes_window:
            return {"pending": pending}
        step.model = step.model._replace(parameters=pending)
        return {}
