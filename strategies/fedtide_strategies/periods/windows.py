"""When windows open and close, and how evenly the weights fell in each."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedtide_strategies.periods import history
from fedtide_strategies.periods.absences import usual_absence
from fedtide_strategies.round import Floats, Phase, Round, Stage, StageState, Step, changed

Period = int | Literal["auto"]


def imbalance(mean_weights: Floats, target: Floats) -> float:
    """Σ (q̄_n − p_n)² / p_n: zero when every client had exactly its share."""
    wanted = target > 0
    return float(((mean_weights - target)[wanted] ** 2 / target[wanted]).sum())


@dataclass(frozen=True)
class WindowSchedule(Stage):
    """Windows of `period` rounds. The end of the warm-up also ends a window."""

    phase = Phase.AVERAGE
    in_warmup = True
    per_client = ("sums",)

    period: Period
    sweep: int
    """The rounds it takes to ask everybody once: the window until a cycle has been learnt."""
    warmup: int
    learns_cycle: bool = True
    """Without it, the period "auto" is long enough for the absent to come back."""

    @property
    def _searches(self) -> bool:
        return self.period == "auto" and self.learns_cycle

    def init(self, clients: int) -> StageState:
        return self._opened(1, clients, history.init(clients) if self._searches else {})

    def learnt_cycle(self, state: StageState) -> int | None:
        return self._cycle(state["learner"])

    def apply(self, state: StageState, step: Step) -> StageState:
        round, counted = step.round, step.counted
        sums = changed(state["sums"], counted, state["sums"][counted] + step.weights)
        learner = self._observed(state["learner"], round)
        if not round.closes_window:
            return {**state, "sums": sums, "learner": learner}
        steps = 1 if round.holds_model else round.window_end - round.window_start + 1
        step.notes.imbalance = imbalance(sums / steps, round.target)
        return self._opened(round.number + 1, len(sums), learner)

    def grow(self, state: StageState, added: int) -> StageState:
        """The cycle is learnt anew, because its sketches depend on the size of the roster."""
        return {
            **super().grow(state, added),
            "learner": self.init(len(state["sums"]) + added)["learner"],
        }

    def _observed(self, learner: StageState, round: Round) -> StageState:
        if self._searches:
            return history.observe(learner, round.reachable)
        return {"absence": usual_absence(learner.get("absence", 0.0), round)} if self.period == "auto" else {}

    def _cycle(self, learner: StageState) -> int | None:
        return history.learnt(learner) if self._searches else None

    def _opened(self, start: int, clients: int, learner: StageState) -> StageState:
        if self._searches:
            # Whole cycles, and enough of them for everybody to have a turn.
            cycle = self._cycle(learner) or 1
            length = cycle * -(-self.sweep // cycle)
        elif self.period == "auto":
            length = max(self.sweep, math.ceil(2 * learner.get("absence", 0.0)))
        else:
            length = self.period
        end = start + length - 1
        if start <= self.warmup:
            end = min(end, self.warmup)
        return {"start": start, "end": end, "sums": np.zeros(clients), "learner": learner}
