"""One round of any recipe: `plan` chooses the requests, and `commit` applies the replies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.periods.windows import WindowSchedule
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import (
    Base,
    Declared,
    Floats,
    History,
    Indices,
    Mask,
    Miss,
    Missed,
    Need,
    Notes,
    Phase,
    Plan,
    Round,
    Stage,
    StageState,
    Step,
    Sum,
    changed,
)
from fedtide_strategies.stages.influence import Influence
from fedtide_strategies.stages.screening import Screening
from fedtide_strategies.state import State

SCHEDULE = "window schedule"
"""The slot of the stage that opens and closes windows, which is added to every recipe."""
INFLUENCE = "influence"
"""The slot of the stage that adds up how much each client has moved the model, which is added likewise."""


class Report(NamedTuple):
    """An update without its tensors."""

    norm: float
    loss: float
    steps: int
    metrics: Mapping[str, float]
    steps_spread: float

    @classmethod
    def of_each(cls, updates: Mapping[int, Update]) -> dict[int, "Report"]:
        return {n: cls(u.norm, u.loss, u.steps, u.metrics, u.steps_spread) for n, u in updates.items()}


@dataclass(frozen=True)
class RoundResult:
    """What a round did."""

    plan: Plan
    state: State
    """After the round."""
    weights: dict[int, float]
    """Each counted client's weight q."""
    reports: dict[int, Report]
    """Of each valid update, whether or not it was then set aside."""
    believed: dict[int, Report]
    """Of each counted update, as far as the stages believe it. A loss is NaN if they do not."""
    missed: Mapping[int, Miss]
    notes: Notes
    set_aside: Indices
    """Everybody who is set aside after the round."""
    staleness: dict[int, int]
    """For each late update, the rounds since it was asked for."""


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
    excluded: int = 0
    """How many of `clients` can no longer be asked."""
    warmup: int = 0
    """Rounds of plain FedAvg, with the recipe's selection, before the recipe starts."""
    declared: Declared = field(default_factory=Declared)
    dtype: torch.dtype = torch.float32
    """The precision in which models and updates travel."""
    in_place: bool = False
    """Whether `commit` may use up the state that it is given, which then must not be read again."""

    @cached_property
    def schedule(self) -> WindowSchedule:
        sweep = -(-(self.clients - self.excluded) // self.per_round)
        return WindowSchedule(
            self.recipe.period or self.declared.cycle or sweep, sweep, self.warmup, self.recipe.learns_cycle
        )

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return self.recipe.stages | {SCHEDULE: self.schedule, INFLUENCE: Influence()}

    def init(self, start: ModelState) -> State:
        model = start.to(torch.float64)
        stages = {slot: stage.init(self.clients) for slot, stage in self.stages.items()}
        return State(0, model, model, History.blank(self.clients), True, stages)

    def plan(
        self,
        state: State,
        reachable: Mask,
        target: Floats,
        busy: Sequence[int] = (),
        at_work: int = 0,
        examples: Floats | None = None,
    ) -> Plan:
        """Choose a round's requests. The `busy` have an open one, and `at_work` of them fill a place."""
        number, states = state.round + 1, self._states(state)
        round = Round(
            number=number,
            model=state.model,
            dtype=self.dtype,
            reachable=reachable,
            target=target,
            cohort=self.per_round + self.over_select,
            members=self.clients - self.excluded,
            history=state.history,
            window_start=states[SCHEDULE]["start"],
            window_end=states[SCHEDULE]["end"],
            holds_model=Need.HELD_MODEL in self.recipe.needs and number > self.warmup,
            learnt_cycle=self.schedule.learnt_cycle(states[SCHEDULE]),
            declared=self.declared if state.as_declared else Declared(self.declared.cycle),
            seed=self.seed,
            in_place=self.in_place,
            warms_up=number <= self.warmup,
            examples=examples,
            owed=Influence.owed(states[INFLUENCE]),
        )
        narrowed, stages = round, self._active_stages(number)
        if busy:
            places = max(0, round.cohort - at_work)
            free = changed(reachable, np.array(busy), False) & (places > 0)
            narrowed = replace(round, reachable=free, cohort=places)
        for slot, stage in stages.items():
            if (eligible := stage.eligible(states[slot], narrowed)) is not narrowed.reachable:
                narrowed = replace(narrowed, reachable=eligible)
        plan = Plan(narrowed, np.zeros(0, np.int64), self.work(number))
        for slot, stage in stages.items():
            plan = stage.prepare(states[slot], plan)
        return replace(plan, round=round)

    def commit(
        self,
        state: State,
        plan: Plan,
        replies: Mapping[int, Update] | Sum[Update],
        missed: Mapping[int, Miss] | None = None,
        late: Mapping[int, Base] | None = None,
    ) -> RoundResult:
        """The round's result. Updates are summed in roster order, however they arrived."""
        round, states, late = plan.round, self._states(state), late or {}
        updates: dict[int, Update]
        if isinstance(replies, Sum):
            shares = dict(zip(replies.members, replies.weights, strict=True))
            mean: Update = replies.value
            updates = dict.fromkeys(sorted(shares), mean)
        else:
            shares, updates = None, {n: replies[n] for n in sorted(replies)}
        if plan.parameters is not None:
            late = dict.fromkeys(updates, Base(round.number, plan.parameters.to(self.dtype))) | dict(late)
        late = {n: base._replace(lr=self.work(base.round).lr) for n, base in late.items()}
        step = Step(plan, updates, state.model, state.average, late, dict(missed or {}), shares)
        if self.in_place:
            step.reusable = lambda tensor: not _holds(states, tensor)
        reports = None
        for slot, stage in self._active_stages(round.number).items():
            if reports is None and stage.phase > Phase.PROTECT:
                reports = Report.of_each(step.updates)
            if stage.phase > Phase.STEP:
                step.direction = None  # For a large model, making the average is the peak in memory.
            states[slot] = stage.apply(states[slot], step)
            while step.to_forget:
                states = self._forgotten(states, step.to_forget.pop(), Phase.AGGREGATE)
        _check_shares(step)
        counted = step.counted
        after = State(
            round=round.number,
            model=step.model,
            average=step.average,
            history=state.history.after(round.number, round.reachable, plan.asked, counted),
            as_declared=state.as_declared
            and all(miss.reason == Missed.LOST for miss in step.missed.values()),
            stages={
                slot: stage.update(states[slot], round, plan.asked, counted)
                for slot, stage in self.stages.items()
            },
        )
        return RoundResult(
            plan=plan,
            state=after,
            weights=dict(zip(step.updates, step.weights.tolist(), strict=True)),
            reports=reports or {},
            believed=Report.of_each(step.updates),
            missed=dict(sorted(step.missed.items())),
            notes=step.notes,
            set_aside=self.set_aside(after),
            staleness={n: age for n in step.updates if n in late and (age := round.number - late[n].round)},
        )

    def weigh(self, state: State, plan: Plan, clients: Sequence[int]) -> dict[int, float]:
        """The weights that these clients would get if just they replied, found without their updates."""
        blank = Update(torch.zeros(0), torch.zeros(0), torch.zeros(0), examples=1, loss=0.0)
        step = Step(plan, dict.fromkeys(clients, blank), state.model, state.average)
        states = self._states(state)
        for slot, stage in self._active_stages(plan.round.number).items():
            if stage.phase == Phase.WEIGH:
                stage.apply(states[slot], step)
        return dict(zip(clients, step.weights.tolist(), strict=True))

    def set_aside(self, state: State) -> Indices:
        screens = {slot: stage for slot, stage in self.stages.items() if isinstance(stage, Screening)}
        states = self._states(state)
        return np.flatnonzero(sum(stage.set_aside(states[slot]) for slot, stage in screens.items()))

    def grow(self, state: State, added: int) -> State:
        """The state with more clients at the end of the roster, for an Algorithm with that many."""
        stages = {slot: self.stages[slot].grow(own, added) for slot, own in self._states(state).items()}
        return replace(state, history=state.history.grown(added, state.round), stages=stages)

    def forget(self, state: State, client: int) -> State:
        """The state in which nothing that this client has sent goes on acting."""
        return replace(state, stages=self._forgotten(self._states(state), client))

    def _forgotten(
        self, states: dict[str, StageState], client: int, only: Phase | None = None
    ) -> dict[str, StageState]:
        return {
            slot: stage.forget(states[slot], client) if only in (None, stage.phase) else states[slot]
            for slot, stage in self.stages.items()
        }

    def _states(self, state: State) -> dict[str, StageState]:
        return {
            slot: state.stages[slot] if slot in state.stages else stage.init(self.clients)
            for slot, stage in self.stages.items()
        }

    def _active_stages(self, round: int) -> dict[str, Stage]:
        return self.stages if round > self.warmup else self._warmup_stages

    @cached_property
    def _warmup_stages(self) -> dict[str, Stage]:
        return Recipe(**{slot: stage for slot, stage in self.stages.items() if stage.in_warmup}).stages  # type: ignore[arg-type]


def _check_shares(step: Step) -> None:
    if step.shares and step.updates:
        shares = np.array([step.shares[client] for client in step.updates])
        if not np.allclose(step.weights * shares.sum(), shares * step.weights.sum(), rtol=1e-6, atol=0):
            raise InputError(
                f"The weighting gave {step.weights} in round {step.round.number}, and [privacy] had averaged "
                f"the updates in the proportions {shares}. Use a weighting in which the ratio of two "
                "clients' weights does not depend on who else replies."
            )


def _holds(tree: object, tensor: torch.Tensor) -> bool:
    if isinstance(tree, Mapping):
        return any(_holds(branch, tensor) for branch in tree.values())
    array = tree.numpy() if isinstance(tree, torch.Tensor) else tree
    return isinstance(array, np.ndarray) and np.may_share_memory(array, tensor.numpy())
