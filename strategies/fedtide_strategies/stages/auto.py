"""The rule of `auto`: stored updates stand in for absent clients, and respond to where the model goes.

With h_k a stored update, x_k the model at which it was computed, and w_k the share of the target that it
stands in for:

    a_k(y) = ⟨h_k, y − x_k⟩ / |h_k|²          how many times the model has taken the step h_k since
    g_k(y) = max(0, 1 − λ a_k(y)) h_k         the update that those clients would send at y
    d      = η (f Σ_S q_n Δ_n + Σ_k w_k g_k(x + d))

f = 1 − Σ w is the share that the round's own updates carry. d is on both sides: the stored updates are
evaluated where the step will end, which keeps a large η stable. docs/auto.md has the reasons.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from fedtide_strategies.round import Floats, Indices, Mask, Need, StageState, Step, changed
from fedtide_strategies.stages.aggregation import WeightedSum, dot, norm, weighted_sum
from fedtide_strategies.stages.cohorts import FEW_CLIENTS, represented
from fedtide_strategies.stages.stored_updates import SHARED, StoredUpdates

LARGEST_STEP = 4.0
"""The limit of η."""
BOOST = 0.5
"""The limit of η f is 1 + BOOST × the share of the target that did not reply."""
LARGEST_FRESH_SHARE = 1 / 3
"""A sampled cohort also carries the shares of undrawn clients, up to this share of the target in all.
Stored updates carry the rest, which smooths out the sampling noise."""
LEAST_DECAY, LEAST_DECAY_OF_ADAM = 0.4, 0.05
"""The floor of λ in many dimensions. Adam's updates keep their length as the gradient shrinks."""
RECENCY = 5
"""A stand-in weighs the update of step t by t to this power, so it spans the last fifth or so of a run."""
EARLIER_STAYS = 0.5
"""When a client returns, the weight of its earlier updates is multiplied by this."""
NOT_DRAWN = 0.1
"""What a cohort's mean counts for in the stand-in of a client that was reachable but not in it."""
FIT_FORGETTING = 0.95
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
    """Up to `few_clients`, each client has its own stored updates. Beyond, they are cohort means."""

    per_client = ("mass", "present", "barred")

    few_clients: int = FEW_CLIENTS
    most: int = FEW_CLIENTS + SPARE_COPIES
    """How many stored updates the memory budget allows."""

    @property
    def needs(self) -> Need:  # type: ignore[override]
        return Need.SINGLE_UPDATES if self.few_clients else Need.NOTHING

    def vectors(self, members: int) -> int:
        if members > self.few_clients:
            return min(self.most, COPIES)
        return max(members + 2, min(self.most, max(COPIES, members + SPARE_COPIES)))

    def traits(self) -> dict[str, Any]:
        settings = {
            "few_clients": self.few_clients,
            "copies": self.most,
            "not_drawn": NOT_DRAWN,
            "largest_step": LARGEST_STEP,
            "boost": BOOST,
            "largest_fresh_share": LARGEST_FRESH_SHARE,
        }
        return {"memory": 1.0, "stand_ins": settings}

    def within(self, budget: float, size: float) -> Self:
        """With as many stored updates as fit the budget."""
        least = min(LEAST_COPIES, NEGLIGIBLE_GIGABYTES / size)
        return replace(self, most=int(np.clip(max(budget / size, least), 1, self.most)))

    def init(self, clients: int) -> StageState:
        return {
            "stored": StoredUpdates.empty(clients).to_state(),
            "mass": np.zeros(clients),  # How many rounds each client's stand-in averages over.
            "present": np.zeros(clients, bool),  # In the last step.
            "barred": np.zeros(clients, bool),  # Forgotten, and not counted since.
            "steps": 0,
            "fit": np.zeros(4),
            "lr": 0.0,
        }

    def grow(self, state: StageState, added: int) -> StageState:
        shares = np.pad(state["stored"]["shares"], ((0, 0), (0, added)))
        return {**super().grow(state, added), "stored": {**state["stored"], "shares": shares}}

    def forget(self, state: StageState, client: int) -> StageState:
        stored = StoredUpdates.from_state(state["stored"])
        stored.forget(client)
        return {
            **state,
            "stored": stored.to_state(),
            "mass": state["mass"] * stored.shares.any(0),
            "present": changed(state["present"], np.array([client]), False),
            "barred": changed(state["barred"], np.array([client]), True),
        }

    def apply(self, state: StageState, step: Step) -> StageState:
        round, counted = step.round, step.counted
        if not round.target[counted].any():
            return state
        own = round.members <= self.few_clients
        barred = changed(state["barred"], counted, False)
        present, has_stand_in = represented(step, barred, own), state["mass"] > 0
        target = round.target * (present | has_stand_in)
        target /= target.sum()
        missing = float(changed(target, counted, 0).sum())
        stride = min(FULL_ROUND_STRIDE, 1 + round.number // 10)
        if not (missing or step.late) and round.number % stride and state["present"][counted].all():
            return super().apply(state, step)

        stored, fit, work = StoredUpdates.from_state(state["stored"]), state["fit"], step.plan.work
        if round.in_place:  # Each stored update is then freed as soon as it is merged.
            state["stored"]["vectors"].clear()
        if work.lr and state["lr"] and work.lr != state["lr"]:
            stored.rescale(work.lr / state["lr"])
            fit = fit * [work.lr / state["lr"], 1, 1, 1]
        solver = _StepSolver(stored, step, own)
        share_present = float(target[present].sum())
        fit = FIT_FORGETTING**share_present * fit + share_present * solver.fit_terms()

        absent = _absent_shares(target, counted, present, has_stand_in)
        # Clients that are merely not drawn will soon correct their stand-ins, so those need no floor.
        away = float(absent[~present].sum() / (absent.sum() or 1.0))
        decay = _decay(fit, away * (LEAST_DECAY if work.optimizer == "sgd" else LEAST_DECAY_OF_ADAM))
        fresh_share = max(1 - float(absent.sum()), 1e-12)
        size = min(LARGEST_STEP, (1 + BOOST * missing) / fresh_share)
        step.direction = solver.direction(size * fresh_share, size * stored.weights(absent), decay)
        step.update_norm = norm(step.direction)
        del solver  # It holds a copy of the model, and merging is the peak in memory.

        steps = state["steps"] + 1
        added = changed(present * NOT_DRAWN, counted, 1.0)
        kept = (1 - 1 / steps) ** RECENCY * np.where(state["present"], 1, EARLIER_STAYS)
        mass = np.where(present, state["mass"] * kept + added, state["mass"])
        stored.assign(added / mass.clip(NOT_DRAWN), target, self.vectors(round.members))
        return {
            "stored": stored.to_state(),
            "mass": mass,
            "present": present,
            "barred": barred,
            "steps": steps,
            "fit": fit,
            "lr": work.lr or state["lr"],
        }


class _StepSolver:
    """Appends the round's updates to the stored ones, and computes the fit of λ and the direction d."""

    def __init__(self, stored: StoredUpdates, step: Step, own: bool) -> None:
        self._stored, self._step, self._own = stored, step, own
        self._model = step.round.model.parameters.to(step.round.dtype)
        self._new = np.arange(len(stored), len(stored) + (len(step.updates) if own else 1))
        counted = step.counted
        bases = [step.late[n].parameters if n in step.late else self._model for n in step.updates]
        if own:
            anchors = list(map(dot, step.deltas.values(), bases))
            stored.append(list(step.updates.values()), np.array(anchors), counted, list(counted[:, None]))
            late = [n in step.late for n in step.updates]
        else:
            mean = weighted_sum(step.weights, step.deltas.values())
            late = [any(n in step.late for n in step.updates)]
            base = weighted_sum(step.weights / step.weights.sum(), bases) if late[0] else self._model
            stored.append([mean], np.array([dot(mean, base)]), np.array([SHARED]), [counted])
        self._moved = {k: 0.0 for k, is_late in zip(self._new.tolist(), late, strict=True) if not is_late}

    def taken(self, chosen: Indices, squares: Floats) -> Floats:
        """a_k(x)."""
        for k in chosen.tolist():
            if k not in self._moved:
                self._moved[k] = self._stored.product_with(k, self._model) - self._stored.anchors[k]
        return _divide_or_zero(np.array([self._moved[k] for k in chosen.tolist()]), squares)

    def fit_terms(self) -> Floats:
        """From the new updates and their stand-ins: λ's numerator and denominator, sin² of the angle, 1."""
        step, terms = self._step, np.zeros(4)
        mixes = self._stored.shares[:, step.counted].astype(np.float64)
        mixes = mixes.T if self._own else (mixes * step.weights).sum(1)[None]
        for new, mix in zip(self._new, mixes, strict=True):
            if not (mix > 0).any():
                continue
            chosen = np.append(np.flatnonzero(mix > 0), new)
            products = self._stored.products(chosen)
            stand_in = np.append(mix[mix > 0] / mix[mix > 0].sum(), 0)
            # Σ mix_k (1 − λ a_k) h_k should equal (1 − λ a) Δ.
            error = changed(stand_in, np.array([-1]), -1)
            slope = error * self.taken(chosen, products.diagonal())
            lengths = stand_in @ products @ stand_in * products[-1, -1]
            cosine = (stand_in @ products[-1]) ** 2 / lengths if lengths > 0 else 1
            terms += slope @ products @ error, slope @ products @ slope, 1 - cosine, 1
        return terms / len(self._new)

    def direction(self, fresh: float, weights: Floats, decay: float) -> Tensor:
        """Solve d = fresh × Σ q Δ + Σ weights_k g_k(x + d). A late update has decayed like a stored one."""
        stored, new = self._stored, self._new
        factors = fresh * (self._step.weights if self._own else np.ones(1))
        if self._step.late:
            squares = np.array([stored.products(k)[0, 0] for k in new[:, None]])
            factors *= (1 - decay * self.taken(new, squares)).clip(0, 1)
        direction = weighted_sum(factors, map(stored.vector, new.tolist()))
        acting = np.flatnonzero(weights > 1e-9)
        products = stored.products(acting)
        squares = products.diagonal()
        ahead = np.array([stored.product_with(k, direction) for k in acting.tolist()])
        taken = self.taken(acting, squares) + _divide_or_zero(ahead, squares)
        for k, factor in zip(acting.tolist(), respond(products, weights[acting], taken, decay), strict=True):
            if factor:
                direction.add_(stored.vector(k), alpha=factor * stored.gains[k])
        return direction


def respond(products: Floats, weights: Floats, taken: Floats, decay: float) -> Floats:
    """The factors u_k = weights_k max(0, 1 − λ (taken_k + ⟨h_k, Σ u h⟩ / |h_k|²)).

    In scaled form this is a linear complementarity problem with a positive definite matrix, so it has one
    solution, and pivoting finds it (Júdice and Pires, 1994).
    """
    lengths, roots = np.sqrt(products.diagonal()), np.sqrt(weights)
    scale = _divide_or_zero(roots, lengths)
    matrix = np.eye(len(weights)) + decay * products * scale * scale[:, None]
    wanted = roots * lengths * (1 - decay * taken)
    active = wanted > 0
    for attempt in range(10 + 4 * len(weights)):
        solution = np.zeros(len(weights))
        solution[active] = np.linalg.solve(matrix[active][:, active], wanted[active])
        wrong = np.flatnonzero(np.where(active, solution < 0, matrix @ solution < wanted))
        if not len(wrong):
            break
        # Changing all that are wrong is faster, but can go round in circles.
        active[wrong if attempt < 10 else wrong[-1]] ^= True
    return np.asarray(solution.clip(0) * scale)


def _divide_or_zero(numerators: Floats, denominators: Floats) -> Floats:
    """The quotients, with 0 for a stored update of length 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))


def _absent_shares(target: Floats, counted: Indices, present: Mask, has_stand_in: Mask) -> Floats:
    """The part of each client's share that stored updates carry in this round."""
    absent = changed(target * has_stand_in, counted, 0)
    undrawn = absent * present
    room = LARGEST_FRESH_SHARE - float(target[counted].sum())
    return absent - undrawn * min(1.0, max(0.0, room) / (float(undrawn.sum()) or 1.0))


def _decay(fit: Floats, least: float) -> float:
    """λ: the least-squares fit, with a floor unless updates stay parallel to their stand-ins."""
    if fit[1] <= 0:
        return 1.0
    return float(np.clip(fit[0] / fit[1], min(least, 4 * max(0.0, fit[2]) / (fit[3] or 1)), 1))
