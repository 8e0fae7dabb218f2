"""The weight q_n of each reply, given the target weights p_n and the set S that replied."""

from dataclasses import dataclass

import numpy as np

from fedtide_strategies.round import Floats, Indices, Round, StageState, Weighting, changed


class Share(Weighting):
    """q_n = p_n / Σ_S p. Whoever replies most often weighs most in the end."""

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        target = round.target[counted]
        return target / (float(target.sum()) or 1.0)


class Mean(Weighting):
    """q_n = p_n N / |S|, which realises any target when all clients have equally many turns."""

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted] * len(round.target) / len(counted)


class Target(Weighting):
    """q_n = p_n, for methods in which the absent are accounted for elsewhere."""

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted]


@dataclass(frozen=True)
class InverseProbability(Weighting):
    """q_n = p_n / π_n, never renormalised. π_n is the chance of being online, asked and in time."""

    given: float | list[float] | None = None

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        probability = round.declared.inclusion_probability if self.given is None else self.given
        if probability is not None:
            chances: Floats = np.broadcast_to(probability, len(round.target))
            return round.target[counted] / chances[counted]
        # Gaps between replies add up to the round of the last one, and their mean estimates 1 / π.
        history = round.history
        return round.target[counted] * _mean_gap(
            history.last_counted[counted], history.times_counted[counted]
        )

    def basis(self, round: Round) -> str:
        if self.given is not None:
            return "given"
        return "estimated" if round.declared.inclusion_probability is None else "declared"


@dataclass(frozen=True)
class MeanGap(Weighting):
    """q_n = p_n ω_n, with ω_n the mean of the client's finished gaps. A gap also finishes at `cutoff`."""

    cutoff: int | None = None

    def init(self, clients: int) -> StageState:
        return {"last_end": np.zeros(clients, np.int64), "gaps": np.zeros(clients, np.int64)}

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted] * _mean_gap(state["last_end"][counted], state["gaps"][counted])

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        ends = changed(round.number - state["last_end"] >= (self.cutoff or np.inf), counted, True)
        return {"last_end": changed(state["last_end"], ends, round.number), "gaps": state["gaps"] + ends}


def _mean_gap(total: Indices, gaps: Indices) -> Floats:
    return np.where(gaps > 0, total / np.maximum(gaps, 1), 1.0)
