"""How the round's direction d moves the model x, over a window of P rounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtide_strategies.round import Round, StageState
from fedtide_strategies.stages.aggregation import plus


@dataclass(frozen=True)
class Window:
    """x ← x + d, and when the window closes x ← x₀ + η (x − x₀), where x₀ is the model at its start."""

    amplification: float = 1.0

    def step(
        self, state: StageState, round: Round, model: Tensor, direction: Tensor | None
    ) -> tuple[Tensor, StageState]:
        moved = model if direction is None else plus(model, direction)
        if self.amplification == 1:
            return moved, state
        start = state.get("start", model)
        if round.closes_window:
            return torch.lerp(start, moved, self.amplification), {}
        return moved, {"start": start}


class HeldWindow(Window):
    """x stays fixed while each client trains once, and takes all the directions when the window closes."""

    def step(
        self, state: StageState, round: Round, model: Tensor, direction: Tensor | None
    ) -> tuple[Tensor, StageState]:
        pending = state.get("pending", model)
        pending = pending if direction is None else plus(pending, direction)
        return (pending, {}) if round.closes_window else (model, {"pending": pending})
