"""The rule of `auto`: stored updates stand in for absent clients, and respond to where the model goes.

With h_k a stored update, x_k the model at which it was computed, and w_k the share of the target that it
stands in for:

    a_k(y) = ⟨h_k, y − x_k⟩ / |h_k|²          how many times the model has taken the step h_k since
    g_k(y) = max(0, 1 − λ a_k(y)) h_k         the update that those clients would send at y
    d      = η (f Σ_S q_n Δ_n + Σ_k w_k g_k(x + d))

f = 1 − Σ w is the share that the round's own updates carry. d is on both sides: the stored updates are
evaluated where the step will end, which keeps a large η stable. See docs/explanation/strategies.md.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedtide_strategies.periods.absences import have_departed, longest_absences
from fedtide_strategies.round import (
    Attribution,
    Floats,
    Mask,
    Need,
    Round,
    StageState,
    Step,
    changed,
)
from fedtide_strategies.stages import client_table
from fedtide_strategies.stages.aggregation import WeightedSum, norm
from fedtide_strategies.stages.client_table import ClientTable
from fedtide_strategies.stages.cohorts import FEW_CLIENTS, fits_table, represented
from fedtide_strategies.stages.response import Response
from fedtide_strategies.stages.stand_in_rule import LARGEST_FRESH_SHARE, Shares, divide_or_zero
from fedtide_strategies.stages.stored_step import StoredStep
from fedtide_strategies.stages.stored_updates import StoredUpdates
from fedtide_strategies.stages.table_step import TableStep

RECENCY = 5
"""A stand-in weighs the update of step t by t to this power, so it spans the last fifth or so of a run."""
EARLIER_STAYS = 0.5
"""When a client returns, the weight of its earlier updates is multiplied by this."""
NOT_DRAWN = 0.1
"""What a cohort's mean counts for in the stand-in of a client that was reachable but not in it."""
COPIES = 24
"""How many cohort means are stored on a large roster."""
SPARE_COPIES = 16
"""Stored updates beyond one for each client, on a small roster."""
LEAST_COPIES, NEGLIGIBLE_GIGABYTES = 12, 0.05
"""Under any budget this many cohort means are kept, as long as they take no more than that."""
FULL_ROUND_STRIDE = 8
"""While nobody is absent the memory is not used, and only one round in this many is stored."""


@dataclass(frozen=True)
class StandIns(WeightedSum):
    """A small model's stand-ins are a table with a row for each client. Any other's are stored updates: each
    client's own up to `few_clients`, and cohort means beyond. With 0 for that, only sums are used.
    """

    in_warmup = True
    per_client = ("mass", "present", "barred", "longest_absence", "presence")

    few_clients: int = FEW_CLIENTS
    most: int = FEW_CLIENTS + SPARE_COPIES
    """How many stored updates the memory budget allows."""
    noisy: bool = False
    """Whether updates hold privacy noise. The model follows that too, which makes stand-ins fade too soon."""

    @property
    def needs(self) -> Need:  # type: ignore[override]
        return Need.SINGLE_UPDATES if self.few_clients else Need.NOTHING

    def vectors(self, members: int) -> int:
        if members > self.few_clients:
            return min(self.most, COPIES)
        return max(members + 2, min(self.most, max(COPIES, members + SPARE_COPIES)))

    def traits(self) -> dict[str, Any]:
        return {"memory": 1.0, "stand_ins": {"few_clients": self.few_clients, "copies": self.most}}

    def within(self, budget: float, size: float) -> Self:
        """With as many stored updates as fit the budget."""
        least = min(LEAST_COPIES, NEGLIGIBLE_GIGABYTES / size)
        return replace(self, most=int(np.clip(max(budget / size, least), 1, self.most)))

    def init(self, clients: int) -> StageState:
        return {
            "stored": StoredUpdates.empty(clients).to_state(),
            "table": {},  # Only one of the two holds anything.
            "response": Response()._asdict(),
            "mass": np.zeros(clients),  # How many rounds each client's stand-in averages over.
            "present": np.zeros(clients, bool),  # In the last step.
            "barred": np.zeros(clients, bool),  # Forgotten, and not counted since.
            "longest_absence": np.zeros(clients, np.int64),
            "presence": np.zeros(clients, np.int64),  # The rounds in which each has been reachable.
            "steps": 0,
            "fit": np.zeros(4),
            "lr": 0.0,
        }

    def grow(self, state: StageState, added: int) -> StageState:
        stored = {**state["stored"], "shares": np.pad(state["stored"]["shares"], ((0, 0), (0, added)))}
        table = client_table.grown(state["table"], added)
        return {**super().grow(state, added), "stored": stored, "table": table}

    def forget(self, state: StageState, client: int) -> StageState:
        stored, table, where = StoredUpdates.from_state(state["stored"]), state["table"], np.array([client])
        stored.forget(client)
        if table:  # The rows of undrawn clients may hold its updates too.
            table = client_table.emptied(table, changed(~table["own"], where, True))
        return {
            **state,
            "stored": stored.to_state(),
            "table": table,
            "mass": state["mass"] * (table["own"] if table else stored.shares.any(0)),
            "present": changed(state["present"], where, False),
            "barred": changed(state["barred"], where, True),
        }

    def apply(self, state: StageState, step: Step) -> StageState:
        round, counted = step.round, step.counted
        longest = longest_absences(round, state["longest_absence"])
        state = {**state, "longest_absence": longest, "presence": state["presence"] + round.reachable}
        if not round.target[counted].any():
            return state
        state = self._in_its_form(state, step)
        barred = changed(state["barred"], counted, False)
        shares = self.shares(state, step, barred)
        if _needs_no_memory(state, step, shares):
            response = Response(**state["response"])
            step.notes.contraction, step.notes.extrapolates = response.contraction(step), response.is_exact
            return super().apply(state, step)

        state = {**state, "steps": state["steps"] + 1}
        memory = (_step_from_table if state["table"] else self._step_from_stored)(state, step, shares)
        if round.warms_up and not step.late:  # A plain mean of stale updates is unstable.
            super().apply(state, step)
            step.attribution = None
        assert step.direction is not None
        step.notes.update_norm = norm(step.direction)
        lr = step.plan.work.lr or state["lr"]
        return {**state, **memory, "present": shares.present, "barred": barred, "lr": lr}

    def shares(self, state: StageState, step: Step, barred: Mask) -> Shares:
        """Divide the target between the round's updates and the stand-ins. The step follows from this."""
        round, counted, table = step.round, step.counted, state["table"]
        present = represented(step, barred, own=not table and round.members <= self.few_clients)
        if table:
            present = changed(present & ~table["own"], counted, True)
        departed = ~present if self.noisy else have_departed(round, state["longest_absence"])
        fresh = 0.0 if Response(**state["response"]).is_close else LARGEST_FRESH_SHARE
        return Shares.of(round.target, counted, present, state["mass"] > 0, departed, fresh)

    def _step_from_stored(self, state: StageState, step: Step, shares: Shares) -> StageState:
        round, lr = step.round, step.plan.work.lr
        stored, fit = StoredUpdates.from_state(state["stored"]), state["fit"]
        if round.in_place:  # Each stored update is then freed as soon as it is merged.
            state["stored"]["vectors"].clear()
        if lr and state["lr"] and lr != state["lr"]:
            stored.rescale(lr / state["lr"])
            fit = fit * [lr / state["lr"], 1, 1, 1]
        weights, fresh = shares.size * stored.weights(shares.absent), shares.size * shares.fresh
        influence = stored.influence(weights)
        solver = StoredStep(stored, step, own=round.members <= self.few_clients)
        fit = shares.refitted(fit, solver.fit_terms())
        step.direction, left = solver.direction(fresh, weights, shares.decay(fit, step))
        if shares.departed.any():
            influence[shares.departed] *= np.einsum(
                "k,kn->n", left.clip(0, 1), stored.shares[:, shares.departed]
            )
        influence[step.counted] += fresh * step.weights
        due = shares.size * shares.target * ~shares.departed if round.members > self.few_clients else None
        step.attribution = Attribution(influence, due)
        del solver  # It holds a copy of the model, and merging is the peak in memory.
        mass, parts = _masses(
            state, shares, _kept(state), changed(np.where(shares.present, NOT_DRAWN, 0.0), step.counted, 1.0)
        )
        stored.assign(parts, shares.target, self.vectors(round.members))
        return {"stored": stored.to_state(), "fit": fit, "mass": mass}

    def _in_its_form(self, state: StageState, step: Step) -> StageState:
        """Move the memory to or from a table, if the roster or the budget now calls for that."""
        round, table, stored = step.round, state["table"], state["stored"]
        few = round.members <= self.few_clients
        fits = self.few_clients and fits_table(round)
        if fits and not table and not (few and stored["vectors"]):
            model = round.model.parameters.to(round.dtype).numpy()
            work = state["lr"], float(step.steps.mean())
            table = vars(ClientTable.of(StoredUpdates.from_state(stored), model, *work))
            return {**state, "table": table, "stored": StoredUpdates.empty(len(round.target)).to_state()}
        if table and not fits:
            heard = _by_last_turn(round, state["mass"] > 0)
            groups = np.array_split(heard, min(len(heard), self.vectors(round.members))) if len(heard) else []
            made = ClientTable(**table).to_stored(groups, round.target, state["lr"])
            return {**state, "table": {}, "stored": made.to_state(), "response": Response()._asdict()}
        return state


def _step_from_table(state: StageState, step: Step, shares: Shares) -> StageState:
    solver = TableStep(ClientTable(**state["table"]), step, shares, state["presence"])
    response, fit = solver.observe(Response(**state["response"])), state["fit"]
    if state["lr"]:
        fit = fit * [step.plan.work.lr / state["lr"], 1, 1, 1]
    fit = shares.refitted(fit, solver.fit_terms())
    if response.is_close or (response.is_usable and not solver.has_uneven_steps):
        solver.take_predicted_step(response)
    else:
        solver.take_step(shares.decay(fit, step))
    # A client's first update replaces those that stood in for it. If updates are predictable, old ones stand
    # in for the undrawn as well as new ones.
    own = state["table"]["own"]
    kept = np.where(own | (not response.is_usable), _kept(state), 1)
    kept[step.counted] *= own[step.counted]
    mass, parts = _masses(state, shares, kept, changed(NOT_DRAWN * solver.likeness, step.counted, 1))
    table = vars(solver.table_after(parts))
    return {"table": table, "response": response._asdict(), "fit": fit, "mass": mass}


def _kept(state: StageState) -> Floats:
    """What a client's earlier updates go on counting for, when another is added."""
    return np.asarray((1 - 1 / state["steps"]) ** RECENCY * np.where(state["present"], 1, EARLIER_STAYS))


def _masses(state: StageState, shares: Shares, kept: Floats, added: Floats) -> tuple[Floats, Floats]:
    """How many rounds each stand-in averages over once this one is `added`, and this one's part in it."""
    mass = np.where(shares.present, state["mass"] * kept + added, state["mass"])
    return mass, divide_or_zero(added, mass)


def _needs_no_memory(state: StageState, step: Step, shares: Shares) -> bool:
    """Whether everybody has replied, with equal steps, in a round that need not be stored."""
    number, counted = step.round.number, step.counted
    stride = min(FULL_ROUND_STRIDE, 1 + number // 10)
    if step.late or not number % stride or changed(shares.target, counted, 0).any():
        return False
    return bool(state["present"][counted].all()) and not (state["table"] and np.ptp(step.steps))


def _by_last_turn(round: Round, clients: Mask) -> np.ndarray:
    heard = np.flatnonzero(clients)
    return heard[np.argsort(round.history.last_reachable[heard], kind="stable")]
