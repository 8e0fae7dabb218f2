"""The rule of `auto` with a filter between its memory and its step.

Each client of the roster has one vector v_n in a round: its clipped update, or else its stand-in. The filter
lowers the weights p_n of the clients whose vectors have lately stood out, and the step is d = η Σ w_n v_n.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedtide_strategies.periods.absences import have_departed, longest_absences
from fedtide_strategies.round import Attribution, Floats, Indices, Need, StageState, Step, changed
from fedtide_strategies.stages.aggregation import WeightedSum, norm
from fedtide_strategies.stages.robust.bounds import ranked, top_share
from fedtide_strategies.stages.robust.filter import kept_weights, opposition
from fedtide_strategies.stages.robust.memory import Memory, Vectors
from fedtide_strategies.stages.stand_in_rule import step_size

MOST_CLIENTS = 1000
"""The filter's work grows as the cube of the roster."""
RECENT_STEPS, NEWEST = 10, 0.3
"""The filter sees the mean over about so many steps and, for sudden attacks, this much of the newest."""
SLOW_SPAN = 0.1
"""The opposition is averaged over this share of the steps so far, and the drift twice in a row."""
CLIENTS_PER_STRIDE, LONGEST_STRIDE = 32, 4
"""On a large roster, the filter's weights serve for a few steps. It still sees the vectors of all of them."""
LONG_ABSENCE = 1 / 5
"""After this share of the rounds so far, even a usual absence counts only for what is left of a stand-in."""
QUIET_STEPS = 10
"""A step is half as long after this many in which only f clients have been heard."""


@dataclass(frozen=True)
class FilteredStandIns(WeightedSum):
    """Withstands up to `attackers` clients of the roster."""

    needs = Need.SINGLE_UPDATES

    attackers: int
    noisy: bool = False
    """As for `StandIns`."""

    def vectors(self, members: int) -> int:
        return members

    def working_vectors(self, members: int, cohort: int) -> int:
        return members + 2 * cohort + 12

    def traits(self) -> dict[str, Any]:
        form = {"few_clients": MOST_CLIENTS, "copies": MOST_CLIENTS}
        return {"memory": 1.0, "stand_ins": form, "attackers": self.attackers}

    def init(self, clients: int) -> StageState:
        return {
            "memory": vars(Memory.empty(clients)),
            "recent": np.zeros((clients, clients)),  # ⟨v_m, v_n⟩, averaged over the last steps.
            "drift": {},
            "opposition": np.zeros(clients),
            "kept": np.zeros(clients),
            "judged": np.zeros(clients, bool),
            "longest_absence": np.zeros(clients, np.int64),
        }

    def grow(self, state: StageState, added: int) -> StageState:
        return _extended(state, self.init(len(state["recent"]) + added))

    def forget(self, state: StageState, client: int) -> StageState:
        cleared = {key: changed(state["memory"][key], [client], 0) for key in ("mass", "norms", "fits")}
        others = np.arange(len(state["recent"])) != client
        judged = {
            "recent": state["recent"] * np.outer(others, others),
            "opposition": state["opposition"] * others,
        }
        return {**state, **judged, "memory": state["memory"] | cleared}

    def apply(self, state: StageState, step: Step) -> StageState:
        round, f = step.round, self.attackers
        state = {**state, "longest_absence": longest_absences(round, state["longest_absence"])}
        if not (round.target[step.counted].any() and step.plan.work.lr):
            return state
        memory = Memory.of(state["memory"], round)
        vectors = memory.vectors(step, state["drift"].get("twice"), f)
        heard = np.flatnonzero(round.target * memory.mass)
        target = round.target[heard] / round.target[heard].sum()
        state = {**state, **self._judged(state, vectors, heard, target, memory.steps)}
        kept = target * state["kept"][heard]
        weights = changed(np.zeros(len(round.target)), heard, kept / kept.sum())
        fresh = float(weights[step.counted].sum())
        size = step_size(fresh, 1 - fresh) * self._trust(memory, round.target, target)
        direction = vectors.direction(size * weights)

        step.direction = direction * step.plan.work.lr
        step.notes.update_norm = norm(step.direction)
        lowered = 1 - (state["kept"] * vectors.unclipped)[heard]
        step.notes.lowered = dict(zip(heard.tolist(), lowered.tolist(), strict=True))
        # Influence is recorded without the filter, so that it does not change the verdict.
        long_away = round.number - round.history.last_reachable > LONG_ABSENCE * round.number
        faded = self.noisy | have_departed(round, state["longest_absence"]) | (long_away & ~round.reachable)
        faded[step.counted] = False
        left = np.where(faded, vectors.scales.clip(0, 1), 1)
        step.attribution = Attribution(left * changed(np.zeros(len(left)), heard, size * target))
        return {**state, "memory": vars(memory), "drift": _drift(state["drift"], direction, memory.steps)}

    def _judged(
        self, state: StageState, vectors: Vectors, heard: Indices, target: Floats, steps: int
    ) -> StageState:
        """What the filter has seen, and the share of its weight that it leaves each of the `heard`."""
        recent = state["recent"] + (vectors.products - state["recent"]) / min(RECENT_STEPS, steps)
        stride = min(LONGEST_STRIDE, 1 + len(heard) // CLIENTS_PER_STRIDE)
        if steps % stride and np.array_equal(heard, np.flatnonzero(state["judged"])):
            return {"recent": recent}
        pairs, opposed = np.ix_(heard, heard), state["opposition"].copy()
        seen, rate = (recent + NEWEST * vectors.products)[pairs], min(1.0, stride / (SLOW_SPAN * steps))
        opposed[heard] += rate * (opposition(seen, self.attackers) - opposed[heard])
        traits = np.vstack([vectors.along, opposed])[:, heard]
        kept = kept_weights(seen, vectors.steady_products[pairs], traits, target, self.attackers) / target
        return {
            "recent": recent,
            "opposition": opposed,
            "kept": changed(np.zeros(len(recent)), heard, kept),
            "judged": np.isin(np.arange(len(recent)), heard),
        }

    def _trust(self, memory: Memory, target: Floats, heard: Floats) -> float:
        """Steps are shorter while attackers may be more of the `heard` target, or all who lately replied."""
        f = self.attackers
        if len(heard) <= 2 * f:
            return 0.0
        margin, whole = (max(0.0, 1 - 2 * top_share(weights, f)) for weights in (heard, target))
        quiet = memory.steps - ranked(memory.last_step, f)
        return margin / (whole or np.inf) / (1 + quiet / QUIET_STEPS)


def _drift(before: StageState, direction: Tensor, steps: int) -> StageState:
    rate = min(1.0, 1 / (SLOW_SPAN * steps))
    once = before.get("once", direction).lerp(direction, rate)
    return {"once": once, "twice": before.get("twice", once).lerp(once, rate)}


def _extended(state: StageState, empty: StageState) -> StageState:
    """The state with its arrays filled up with zeros to the shapes of those of `empty`."""
    grown = dict(state)
    for key, own in empty.items():
        if isinstance(own, np.ndarray):
            grown[key] = np.pad(state[key], [(0, more) for more in np.subtract(own.shape, state[key].shape)])
        elif isinstance(own, dict):
            grown[key] = _extended(state[key], own)
    return grown
