"""Which clients a round's cohort represents under `auto`, and how its replies are weighted for that."""

from dataclasses import dataclass

import numpy as np

from fedtide_strategies.round import Floats, Indices, Mask, Round, StageState, Step, changed
from fedtide_strategies.stages.weighting import Weighting

FEW_CLIENTS = 32
"""On a roster of up to this many, `auto` remembers each client by itself."""


def represented(step: Step, barred: Mask, own: bool) -> Mask:
    """The counted clients and, unless each has its `own` stored updates, the reachable but undrawn ones.

    A client whose last request was not counted is left out, because its data may be what makes it slow.
    """
    round = step.round
    if own:
        return changed(np.zeros_like(barred), step.counted, True)
    present = round.reachable & ~barred & (round.history.last_asked <= round.history.last_counted)
    present[step.plan.asked], present[step.counted] = False, True
    return present


@dataclass(frozen=True)
class UsualGap(Weighting):
    """q_n ∝ p_n × the client's usual gap between replies, so that a cohort's mean is fair to rare clients.

    The longest gap counts as the second longest, because one outage says nothing about the future. On a
    roster of up to `few_clients`, q_n ∝ p_n.
    """

    per_client = ("longest", "second")

    few_clients: int = FEW_CLIENTS

    def init(self, clients: int) -> StageState:
        return {"longest": np.zeros(clients, np.int32), "second": np.zeros(clients, np.int32)}

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        weights = round.target[counted]
        if round.members > self.few_clients:
            history = round.history
            # The gap of a client that is always reachable serves as one observation.
            prior = max(1.0, np.count_nonzero(round.reachable) / round.cohort)
            longest, second = _longest_gaps(state, round, counted)
            rounds = np.where(
                history.first_reachable[counted], round.number - history.first_reachable[counted], 0
            )
            total = rounds + 1 - (longest - np.maximum(second, prior)).clip(0)
            weights = weights * (total + prior) / (history.times_counted[counted] + 2)
        return weights / (float(weights.sum()) or 1.0)

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        if round.members <= self.few_clients:
            return state
        longest, second = _longest_gaps(state, round, counted)
        return {
            "longest": changed(state["longest"], counted, longest),
            "second": changed(state["second"], counted, second),
        }

    def forget(self, state: StageState, client: int) -> StageState:
        """The gaps stay, like the history that they correct."""
        return state


def _longest_gaps(state: StageState, round: Round, counted: Indices) -> tuple[Indices, Indices]:
    """The two longest gaps of each client, with the one that ends in this round."""
    first, last = round.history.first_reachable[counted], round.history.last_counted[counted]
    gap = np.where(first, round.number - np.maximum(last, first - 1), 1)
    longest = state["longest"][counted]
    return np.maximum(longest, gap), np.maximum(state["second"][counted], np.minimum(longest, gap))
