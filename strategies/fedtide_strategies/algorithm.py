"""One round of any recipe: `plan` chooses the requests, and `commit` applies the replies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.periods.windows import WindowSchedule
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import (
    Base,
    Declared,
    Floats,
    History,
    Mask,
    Miss,
    Missed,
    Need,
    Plan,
    Round,
    Stage,
    StageState,
    Step,
)
from fedtide_strategies.state import State

SCHEDULE = "window schedule"
"""The slot of the stage that opens and closes windows, which is added to every recipe."""


class Report(NamedTuple):
    """An update without its tensors."""

    loss: float
    steps: int
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class RoundResult:
    """What a round did."""

    plan: Plan
    state: State
    """After the round."""
    weights: dict[int, float]
    """Each counted client's weight q."""
    reports: dict[int, Report]
    """What each counted client said of its training."""
    missed: Mapping[int, Miss]
    update_norm: float
    basis: str | None
    """Where the weighting's inclusion probabilities came from."""
    imbalance: float | None
    """Set if the round closed a window."""
    amplified: bool


@dataclass(frozen=True)
class Algorithm:
    """A recipe applied to a roster."""

    recipe: Recipe
    clients: int
    per_round: int
    work: Callable[[int], LocalWork]
    """The local training of each round."""
    seed: int = 0
    over_select: int = 0
    warmup: int = 0
    """Rounds of plain FedAvg, with the recipe's selection, before the recipe starts."""
    declared: Declared = field(default_factory=Declared)
    dtype: torch.dtype = torch.float32
    """The precision in which models and updates travel."""

    @cached_property
    def schedule(self) -> WindowSchedule:
        sweep = -(-self.clients // self.per_round)
        return WindowSchedule(self.recipe.period or self.declared.cycle or sweep, sweep, self.warmup)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return self.recipe.stages | {SCHEDULE: self.schedule}

    def init(self, start: ModelState) -> State:
        model = start.to(torch.float64)
        stages = {slot: stage.init(self.clients) for slot, stage in self.stages.items()}
        return State(0, model, model, History.blank(self.clients), True, stages)

    def plan(self, state: State, reachable: Mask, target: Floats) -> Plan:
        number, states = state.round + 1, self._states(state)
        round = Round(
            number=number,
            model=state.model,
            dtype=self.dtype,
            reachable=reachable,
            target=target,
            cohort=self.per_round + self.over_select,
            history=state.history,
            window_start=states[SCHEDULE]["start"],
            window_end=states[SCHEDULE]["end"],
            holds_model=Need.HELD_MODEL in self.recipe.needs and number > self.warmup,
            learnt_cycle=self.schedule.learnt_cycle(states[SCHEDULE]),
            declared=self.declared if state.as_declared else Declared(self.declared.cycle),
            seed=self.seed,
        )
        narrowed, stages = round, self._acting(number)
        for slot, stage in stages.items():
            if (eligible := stage.eligible(states[slot], narrowed)) is not narrowed.reachable:
                narrowed = replace(round, reachable=eligible)
        plan = Plan(narrowed, np.zeros(0, np.int64), self.work(number))
        for slot, stage in stages.items():
            plan = stage.prepare(states[slot], plan)
        return Plan(round, plan.asked, plan.work, plan.shifts)

    def commit(
        self,
        state: State,
        plan: Plan,
        updates: Mapping[int, Update],
        missed: Mapping[int, Miss] | None = None,
        late: Mapping[int, Base] | None = None,
    ) -> RoundResult:
        """The round's result. Updates are summed in roster order, however they arrived."""
        round, states, missed = plan.round, self._states(state), missed or {}
        step = Step(
            plan, round, {n: updates[n] for n in sorted(updates)}, state.model, state.average, late or {}
        )
        for slot, stage in self._acting(round.number).items():
            states[slot] = stage.apply(states[slot], step)
        counted = step.counted
        after = State(
            round=round.number,
            model=step.model,
            average=step.average,
            history=state.history.after(round.number, round.reachable, plan.asked, counted),
            as_declared=state.as_declared and all(miss.reason == Missed.LOST for miss in missed.values()),
            stages={
                slot: stage.update(states[slot], round, plan.asked, counted)
                for slot, stage in self.stages.items()
            },
        )
        weights = dict(zip(step.updates, step.weights.tolist(), strict=True))
        reports = {n: Report(update.loss, update.steps, update.metrics) for n, update in step.updates.items()}
        return RoundResult(
            plan,
            after,
            weights,
            reports,
            missed,
            step.update_norm,
            step.basis,
            step.imbalance,
            step.amplified,
        )

    def grow(self, state: State, added: int) -> State:
        """The state with more clients at the end of the roster, for an Algorithm with that many."""
        stages = {slot: self.stages[slot].grow(own, added) for slot, own in self._states(state).items()}
        return replace(state, history=state.history.grown(added), stages=stages)

    def forget(self, state: State, client: int) -> State:
        """The state in which nothing that this client has sent goes on acting."""
        stages = {slot: self.stages[slot].forget(own, client) for slot, own in self._states(state).items()}
        return replace(state, stages=stages)

    def _states(self, state: State) -> dict[str, StageState]:
        return {
            slot: state.stages[slot] if slot in state.stages else stage.init(self.clients)
            for slot, stage in self.stages.items()
        }

    def _acting(self, round: int) -> dict[str, Stage]:
        return self.stages if round > self.warmup else self._warmup_stages

    @cached_property
    def _warmup_stages(self) -> dict[str, Stage]:
        return Recipe(**{slot: stage for slot, stage in self.stages.items() if stage.in_warmup}).stages  # type: ignore[arg-type]
