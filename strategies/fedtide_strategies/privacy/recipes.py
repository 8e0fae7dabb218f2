"""What `auto` is under client-level privacy.

Stored updates would give the rounds uneven weights, and the rounds' noise would then no longer cancel. A
linear filter gives every round the same total weight.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Round, StageState
from fedtide_strategies.stages.local_steps import EqualSteps
from fedtide_strategies.stages.selection import Balanced
from fedtide_strategies.stages.server_optimizer import ServerOptimizer


@dataclass(frozen=True)
class CycleFilter(ServerOptimizer):
    """A notch filter: it removes the part of the direction d that repeats with the learnt cycle of P rounds.

    With b the cosines and sines of the cycle's first J harmonics in this round, and A their amplitudes:

        e = (d − bᵀA) / (1 + J / P)     the divisor lets a constant d pass unchanged
        A ← A + (2 / P) b eᵀ            which follows a change within about one cycle

    The step is lr e. With the cycle removed, updates stay large, and a shorter step lets in less noise.
    """

    lr: float = 0.7
    harmonics: int = 4

    def working_vectors(self, members: int, cohort: int) -> int:
        return 4 * self.harmonics + 1

    def step(self, state: StageState, round: Round, direction: Tensor) -> tuple[Tensor, StageState]:
        if not (cycle := round.learnt_cycle):
            return direction, {}
        count = min(self.harmonics, cycle // 2)
        # A cycle that is only refined keeps what has been learnt about it.
        if not state or abs(state["cycle"] - cycle) > cycle / 10:
            state = {"phase": 0.0, "amplitudes": direction.new_zeros(2 * count, len(direction))}
        angles = state["phase"] * torch.arange(1, count + 1).to(direction)
        waves = torch.cat([angles.cos(), angles.sin()])
        rest = (direction - waves @ state["amplitudes"]) / (1 + count / cycle)
        return self.lr * rest, {
            "cycle": cycle,
            "phase": (state["phase"] + math.tau / cycle) % math.tau,
            "amplitudes": torch.addr(state["amplitudes"], waves, rest, alpha=2 / cycle),
        }


def private_auto() -> Recipe:
    return Recipe(
        selection=Balanced(), steps=EqualSteps(), optimizer=CycleFilter(), period="auto", uses_schedule=False
    )
