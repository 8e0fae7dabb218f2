"""The stages of `auto`: every client's last update stands in for it, and decays as the model follows it.

With p renormalised over the clients heard from so far, and x_n the model at which h_n was computed:

    a_n = ⟨h_n, x − x_n⟩ / |h_n|²         how many times the model has taken the step h_n since
    g_n = max(0, 1 − λ a_n) h_n           what is left of it
    d   = η (Σ_all p_n g_n + Σ_S q_n (Δ_n − g_n))

λ is the least-squares fit of Δ_n ≈ (1 − λ a_n) h_n over recent replies. On a quadratic it is the share of the
way to its own optimum that a client goes in a round, and g_n is then the update it would send now.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats, Indices, Round, StageState, changed
from fedtide_strategies.stages.aggregation import Aggregation, dot, weighted_sum
from fedtide_strategies.stages.memory import ClientVectors
from fedtide_strategies.stages.weighting import Weighting

FRESH_WEIGHT = 0.3
"""How far q goes from p toward FedAvg's weights. More follows whoever is online; less reacts slowly."""
BOOST = 0.5
"""The step grows by up to this share when d averages over many more clients than replied."""
FULL_STEP_SHARE = 0.1
"""Below this, steps are damped: the few clients that are online at night must not steer the model."""
FORGETTING = 0.98
SAMPLED = 16
"""The absent clients whose decay is measured in a round, which keeps its cost independent of the roster."""


def known_target(round: Round, counted: Indices) -> Floats:
    """p over the clients heard from, so that one who joins late starts with just its share."""
    known = round.target * changed(round.history.times_counted > 0, counted, True)
    return known / (float(known.sum()) or 1.0)


def damping(round: Round, counted: Indices, target: Floats) -> float:
    """From Σ_S p_n × (rounds since n was last heard), which averages 1 as long as all keep coming back."""
    share = (target[counted] * (round.number - round.history.last_counted[counted])).sum()
    return min(1.0, float(share) / FULL_STEP_SHARE)


class BlendedWeights(Weighting):
    """Between MIFA's q_n = p_n and FedAvg's. No weight is above 1, and none needs a probability."""

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        target = known_target(round, counted)[counted]
        return (1 - FRESH_WEIGHT) * target + FRESH_WEIGHT * target / (float(target.sum()) or 1.0)


class InverseCount(Weighting):
    """For doing without memory: q_n ∝ p_n / (n's replies so far), summing to at most 1."""

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        target = known_target(round, counted)
        weights = target[counted] / (round.history.times_counted[counted] + 1)
        return weights * (damping(round, counted, target) / (float(weights.sum()) or 1.0))


class DecayingUpdates(Aggregation):
    vectors_per_client = 1
    per_client = ("along", "square")

    def init(self, clients: int) -> StageState:
        return {
            "table": {},
            "along": np.zeros(clients),  # ⟨h_n, x_n⟩
            "square": np.zeros(clients),  # |h_n|²
            "fit": np.zeros(2),  # λ's numerator and denominator
        }

    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        counted = np.array(list(deltas))
        target, square = known_target(round, counted), state["square"]
        # x, counted from where the run began.
        position = state["position"] if "position" in state else torch.zeros_like(deltas[counted[0]])
        numerator, denominator = state["fit"]
        decay = min(1.0, max(0.0, numerator / denominator)) if denominator else 1.0

        def remembered(client: int) -> tuple[Tensor, float, float]:
            """h_n, a_n, and the share of h_n that is left."""
            row: Tensor = state["table"]["rows"][str(client)]
            taken = (dot(row, position) - state["along"][client]) / square[client]
            return row, taken, max(0.0, 1 - decay * taken)

        # The table's total has p_n Δ_n for those who replied and p_n h_n for the rest; these turn it into d.
        table = ClientVectors(**state["table"]).replaced(round, deltas)
        extra = weights - target[counted]
        terms, fit = list(zip(extra, deltas.values(), strict=True)), FORGETTING * state["fit"]
        for client, share in zip(deltas, extra, strict=True):
            if square[client]:
                row, taken, left = remembered(client)
                terms.append((-share * left, row))
                fit += taken * (square[client] - dot(deltas[client], row)), taken**2 * square[client]
        for client, share in _sample(round, changed(target * (square > 0), counted, 0)):
            row, _, left = remembered(client)
            terms.append((share * (left - 1), row))

        known = float(round.target[target > 0].sum()) or 1.0
        direction = weighted_sum(*zip(*terms, strict=True)).add_(table.mean(round), alpha=1 / known)
        direction *= (1 + BOOST * (1 - float(target[counted].sum()))) * damping(round, counted, target)
        return direction, {
            "table": table._asdict(),
            "position": position + direction,
            "along": changed(state["along"], counted, [dot(delta, position) for delta in deltas.values()]),
            "square": changed(square, counted, [dot(delta, delta) for delta in deltas.values()]),
            "fit": fit,
        }

    def forget(self, state: StageState, client: int) -> StageState:
        return {
            **super().forget(state, client),
            "table": ClientVectors(**state["table"]).without(client)._asdict(),
        }


def _sample(round: Round, shares: Floats) -> list[tuple[int, float]]:
    """Clients with shares whose sums are unbiased for `shares`: all of them, or a systematic sample."""
    clients = np.flatnonzero(shares)
    if len(clients) <= SAMPLED:
        return list(zip(clients.tolist(), shares[clients].tolist(), strict=True))
    random = round.random("wear")
    clients = random.permutation(clients)
    ends = np.cumsum(shares[clients])
    picks = np.searchsorted(ends, (np.arange(SAMPLED) + random.random()) / SAMPLED * ends[-1])
    return [(client, ends[-1] / SAMPLED) for client in clients[picks].tolist()]
