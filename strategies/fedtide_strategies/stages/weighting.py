"""The weight q_n of each reply, given the target weights p_n and the set S that replied."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from fedtide_proto.errors import InputError
from fedtide_strategies.round import Floats, Indices, Need, Phase, Round, Stage, StageState, Step, changed


class Weighting(Stage, ABC):
    """Chooses how much each reply counts.

    >>> class Equal(Weighting):
    ...     def weigh(self, state, round, counted):
    ...         return [1 / len(counted)] * len(counted)
    >>> fedtide.simulate("demo", overrides={"rounds": 2}, weighting=Equal()).rounds
    2
    """

    phase = Phase.WEIGH
    needs = Need.OWN_WEIGHTS
    probabilities: float | list[float] | None = None
    """The inclusion probabilities that the user gave, for a weighting that needs them."""

    @abstractmethod
    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        """q for each of `counted`, which is in roster order and never empty."""

    def basis(self, round: Round) -> str | None:
        """Where the inclusion probabilities come from, for a weighting that needs them."""
        return None

    def apply(self, state: StageState, step: Step) -> StageState:
        step.notes.basis = self.basis(step.round)
        if step.updates:
            step.weights = np.asarray(self.weigh(state, step.round, step.counted), np.float64)
            if step.weights.shape != (len(step.updates),) or not np.isfinite(step.weights).all():
                raise InputError(
                    f"The weighting {type(self).__name__} gave {step.weights} for {len(step.updates)} "
                    "replies. Each needs one finite number."
                )
        return state


class Share(Weighting):
    """q_n = p_n / Σ_S p. Whoever replies most often weighs most in the end."""

    needs = Need.NOTHING

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        target = round.target[counted]
        return target / (float(target.sum()) or 1.0)


@dataclass(frozen=True)
class StalenessDiscount(Share):
    """q_n = `scale` p_n / (Σ_S p √(1 + the rounds since the update was asked for))."""

    scale: float = 1.0

    def apply(self, state: StageState, step: Step) -> StageState:
        super().apply(state, step)
        staleness = [step.round.number - step.late[n].round if n in step.late else 0 for n in step.updates]
        step.weights = self.scale * step.weights / np.sqrt(1.0 + np.array(staleness))
        return state


class Mean(Weighting):
    """q_n = p_n N / |S|, which realises any target when all clients have equally many turns."""

    needs = Need.NOTHING

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted] * round.members / len(counted)


class Target(Weighting):
    """q_n = p_n, for methods in which the absent are accounted for elsewhere."""

    needs = Need.NOTHING

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted]


@dataclass(frozen=True)
class InverseProbability(Weighting):
    """q_n = p_n / π_n, never renormalised. π_n is the chance of being online, asked and in time."""

    needs = Need.PROBABILITIES | Need.OWN_WEIGHTS

    probabilities: float | list[float] | None = None

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        probability = (
            round.declared.inclusion_probability if self.probabilities is None else self.probabilities
        )
        # Gaps between replies add up to the round of the last one, and their mean estimates 1 / π.
        gaps = _mean_gap(round, round.history.last_counted, round.history.times_counted, counted)
        weights = round.target[counted] * gaps
        if probability is not None:
            chances = (
                np.full(len(round.target), probability)
                if np.ndim(probability) == 0
                else np.asarray(probability)
            )
            listed = counted < len(chances)  # A client that was added later is not.
            weights[listed] = round.target[counted[listed]] / chances[counted[listed]]
        return weights

    def basis(self, round: Round) -> str:
        if self.probabilities is not None:
            return "given"
        return "estimated" if round.declared.inclusion_probability is None else "declared"


@dataclass(frozen=True)
class MeanGap(Weighting):
    """q_n = p_n ω_n, with ω_n the mean of the client's finished gaps. A gap also finishes at `cutoff`."""

    per_client = ("last_end", "gaps")

    cutoff: int | None = None

    def init(self, clients: int) -> StageState:
        return {"last_end": np.zeros(clients, np.int64), "gaps": np.zeros(clients, np.int64)}

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        return round.target[counted] * _mean_gap(round, state["last_end"], state["gaps"], counted)

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        began = np.maximum(state["last_end"], round.history.added_after)
        ends = changed(round.number - began >= (self.cutoff or np.inf), counted, True)
        return {"last_end": changed(state["last_end"], ends, round.number), "gaps": state["gaps"] + ends}


def _mean_gap(round: Round, last_end: Indices, gaps: Indices, clients: Indices) -> Floats:
    total = last_end[clients] - round.history.added_after[clients]
    return np.where(gaps[clients] > 0, total / np.maximum(gaps[clients], 1), 1.0)
