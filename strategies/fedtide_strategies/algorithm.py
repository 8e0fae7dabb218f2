"""One round of any recipe: `plan` chooses the orders, and `commit` applies the replies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies import buffers
from fedtide_strategies.periods.windows import WindowSchedule, imbalance
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Declared, Floats, History, Indices, Mask, Round
from fedtide_strategies.stages.aggregation import norm
from fedtide_strategies.stages.server_optimizer import HeldWindow
from fedtide_strategies.state import State


@dataclass(frozen=True)
class Plan:
    round: Round
    asked: Indices
    work: LocalWork
    shifts: Mapping[int, Tensor]


@dataclass(frozen=True)
class Outcome:
    """What a round did, for the record."""

    weights: dict[int, float]
    update_norm: float
    basis: str | None
    imbalance: float | None
    """Set when the round closed a window."""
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
    """The precision in which shifts travel."""

    @cached_property
    def calendar(self) -> WindowSchedule:
        sweep = -(-self.clients // self.per_round)
        return WindowSchedule(self.recipe.period or self.declared.cycle or sweep, sweep, self.warmup)

    def init(self, start: ModelState) -> State:
        recipe, size = self.recipe, start.parameters.numel()
        model = start.to(torch.float64)
        return State(
            round=0,
            model=model,
            average=model,
            history=History.blank(self.clients),
            as_declared=True,
            calendar=self.calendar.init(self.clients),
            selection=recipe.selection.init(self.clients),
            weighting=recipe.weighting.init(self.clients),
            memory=recipe.memory.init(self.clients, size),
            correction=recipe.correction.init(self.clients, size) if recipe.correction else {},
            window={},
        )

    def plan(self, state: State, reachable: Mask, target: Floats) -> Plan:
        round = Round(
            number=state.round + 1,
            reachable=reachable,
            target=target,
            cohort=self.per_round + self.over_select,
            history=state.history,
            window_start=state.calendar["start"],
            window_end=state.calendar["end"],
            learnt_cycle=self.calendar.learnt_cycle(state.calendar),
            declared=self.declared if state.as_declared else Declared(self.declared.cycle),
            seed=self.seed,
        )
        recipe = self._recipe_for(round)
        asked = self._select(recipe, state, round)
        shifts = (
            recipe.correction.shifts(state.correction, round, asked, self.dtype) if recipe.correction else {}
        )
        return Plan(round, asked, replace(self.work(round.number), mu=recipe.mu), shifts)

    def commit(self, state: State, plan: Plan, replies: Mapping[int, Update]) -> tuple[State, Outcome]:
        """The state after the round. Replies are summed in roster order, however they arrived."""
        round, recipe = plan.round, self._recipe_for(plan.round)
        counted = np.array(sorted(replies), np.int64)
        deltas = {client: replies[client].delta for client in counted.tolist()}

        weights, direction, memory = np.zeros(0), None, state.memory
        if deltas:
            weights = _checked(recipe.weighting.weigh(state.weighting, round, counted), counted)
            direction, memory = recipe.memory.direction(state.memory, round, weights, deltas)
        parameters, window = recipe.window.step(state.window, round, state.model.parameters, direction)
        update_norm = 0.0 if direction is None else norm(direction)
        del direction  # For a large model, making the average is the peak in memory.
        model = ModelState(parameters, *_blend_buffers(state.model, round, counted, replies))

        correction = state.correction
        if recipe.correction:
            correction = recipe.correction.update(correction, round, plan.work, plan.shifts, deltas)
        calendar, sums = self.calendar.update(state.calendar, round, counted, weights)
        after = State(
            round=round.number,
            model=model,
            average=_averaged(state.average, model, self.recipe.average.rate(round)),
            history=state.history.after(round.number, round.reachable, plan.asked, counted),
            as_declared=state.as_declared,
            calendar=calendar,
            # These two also learn from the warm-up.
            selection=self.recipe.selection.update(state.selection, round, plan.asked, counted),
            weighting=self.recipe.weighting.update(state.weighting, round, plan.asked, counted),
            memory=memory,
            correction=correction,
            window=window,
        )
        steps = 1 if isinstance(recipe.window, HeldWindow) else round.window_end - round.window_start + 1
        return after, Outcome(
            weights=dict(zip(counted.tolist(), weights.tolist(), strict=True)),
            update_norm=update_norm,
            basis=recipe.weighting.basis(round),
            imbalance=imbalance(sums / steps, round.target) if round.closes_window else None,
            amplified=round.closes_window and recipe.window.amplification != 1,
        )

    def _recipe_for(self, round: Round) -> Recipe:
        return Recipe(selection=self.recipe.selection) if round.number <= self.warmup else self.recipe

    def _select(self, recipe: Recipe, state: State, round: Round) -> Indices:
        if isinstance(recipe.window, HeldWindow):
            round = replace(
                round, reachable=round.reachable & (round.history.last_counted < round.window_start)
            )
        if not round.reachable.any():
            return np.zeros(0, np.int64)
        chosen = np.asarray(recipe.selection.select(state.selection, round), np.int64)
        asked = np.array(listed := sorted(set(chosen.ravel().tolist())), np.int64)
        on_roster = not listed or 0 <= listed[0] <= listed[-1] < self.clients
        if not (chosen.size == len(asked) <= round.cohort and on_roster and round.reachable[asked].all()):
            raise InputError(
                f"The selection {type(recipe.selection).__name__} chose {chosen} in round {round.number}. "
                f"It must return the roster positions of at most {round.cohort} different, reachable clients."
            )
        return asked


def _checked(weights: Floats, counted: Indices) -> Floats:
    weights = np.asarray(weights, np.float64)
    if weights.shape != counted.shape or not np.isfinite(weights).all():
        raise InputError(
            f"The weighting gave {weights} for {len(counted)} replies. Each needs one finite number."
        )
    return weights


def _blend_buffers(
    old: ModelState, round: Round, counted: Indices, replies: Mapping[int, Update]
) -> tuple[Tensor, Tensor]:
    if not replies:
        return old.float_buffers, old.int_buffers
    updates, target = [replies[client] for client in counted.tolist()], round.target[counted]
    return (
        buffers.blend(old.float_buffers, [update.float_buffers for update in updates], target),
        buffers.blend(old.int_buffers, [update.int_buffers for update in updates], target),
    )


def _averaged(average: ModelState, model: ModelState, rate: float) -> ModelState:
    if rate == 1:
        return model
    float_buffers = model.float_buffers
    if float_buffers.numel():
        float_buffers = buffers.mix([1 - rate, rate], [average.float_buffers, float_buffers])
    return ModelState(
        torch.lerp(average.parameters, model.parameters, rate), float_buffers, model.int_buffers
    )
