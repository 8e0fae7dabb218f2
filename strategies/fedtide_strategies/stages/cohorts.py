"""Whom `auto` asks, which clients such a cohort represents, and how its replies are weighted for that."""

from dataclasses import dataclass

import numpy as np

from fedtide_proto.randomness import generator
from fedtide_strategies.round import Floats, Indices, Mask, Round, StageState, Step, changed
from fedtide_strategies.stages.selection import Balanced
from fedtide_strategies.stages.weighting import Weighting

FEW_CLIENTS = 64
"""On a roster of up to this many, `auto` remembers each client by itself, whatever the model's size. Beyond,
the inner products between their updates would cost more than a simulated round's training."""
TABLE_VALUES, TABLE_SIDE = 2**18, 2**12
"""It does so on a larger roster too if a table of its updates is this small, and has no longer a side."""
FEEDBACK = 3.0
"""A cohort's weights sum to 1, which dilutes rare clients. So each grows as this power of what it is owed."""
_SHORT_SWEEP, _MOST_TURNS_DUE = 4, 3.0
"""If asking everybody takes more rounds, turns come at random until a client is due so many. In a fixed
order, every stored update is corrected after the same delay, and the model oscillates with that period."""
EARLY_REPEATS = 6
"""So many clients are asked again before their turn. Only a second update shows how a client responds to
the model, and a table would otherwise wait for that until everybody had been asked once."""


def fits_table(round: Round) -> bool:
    clients, parameters = len(round.target), len(round.model.parameters)
    return clients * parameters <= TABLE_VALUES and max(clients, parameters) <= TABLE_SIDE


def remembers_each(round: Round, few_clients: int) -> bool:
    """`few_clients` is 0 for the form that needs only sums."""
    return bool(few_clients) and (round.members <= few_clients or fits_table(round))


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
class BalancedByTarget(Balanced):
    """Gives each client turns in proportion to its weight in the target."""

    few_clients: int = FEW_CLIENTS

    def select(self, state: StageState, round: Round) -> Indices:
        reachable = np.flatnonzero(round.reachable)
        long_sweep = len(reachable) > _SHORT_SWEEP * round.cohort and remembers_each(round, self.few_clients)
        if long_sweep or (len(reachable) > round.cohort and np.ptp(round.target[reachable])):
            due = (_shuffled if long_sweep else _turns_due)(round, reachable)
            chosen = reachable[np.argpartition(-due, round.cohort)[: round.cohort]]
        else:
            chosen = super().select(state, round)
        if not (long_sweep and fits_table(round)):
            return chosen
        turns, last = round.history.times_counted, round.history.last_counted
        heard = reachable[turns[reachable] > 0]
        if round.number % 2 or turns[chosen].any() or (turns - 1).clip(0).sum() >= EARLY_REPEATS:
            return chosen
        return np.append(chosen[1:], heard[last[heard].argmin()]) if len(heard) else chosen


def _chances(round: Round, clients: Indices) -> Floats:
    """Each one's chance of a place in the cohort, if chances follow the target as far as they can."""
    target, certain = round.target[clients], np.zeros(len(clients), bool)
    while rest := float(target[~certain].sum()):
        chances = np.where(certain, 1.0, target * ((round.cohort - np.count_nonzero(certain)) / rest))
        if chances.max() <= 1:
            return chances
        certain = chances >= 1
    return certain.astype(np.float64)


def _turns_due(round: Round, clients: Indices) -> Floats:
    """The turns that each has earned since its last. First turns come at random, to make a sample."""
    chances, history = _chances(round, clients), round.history
    last, first = history.last_asked[clients], history.first_reachable[clients]
    waited = round.number - np.where(last, last, np.where(first, first, round.number) - 1)
    head_start = generator(round.seed, "first turn").random(len(round.target))[clients] * (last == 0)
    return np.where(chances < 1, chances * waited + head_start * (chances > 0), np.inf)


def _shuffled(round: Round, clients: Indices) -> Floats:
    """A priority for each: first turns and those that are long due come first, and the rest at random."""
    due, chances = _turns_due(round, clients), _chances(round, clients)
    heard = round.history.last_asked[clients] > 0
    luck = np.arctan2(chances, round.random("selection").exponential(size=len(clients)))
    return np.where(heard & (due < _MOST_TURNS_DUE), luck, due + _MOST_TURNS_DUE * (chances > 0))


@dataclass(frozen=True)
class UsualGap(Weighting):
    """q_n ∝ p_n × the client's usual gap between replies, so that a cohort's mean is fair to rare clients.

    The longest gap counts as the second longest, because one outage says nothing about the future. Where
    each client is remembered by itself, q_n ∝ p_n.
    """

    per_client = ("longest", "second")

    few_clients: int = FEW_CLIENTS

    def init(self, clients: int) -> StageState:
        return {"longest": np.zeros(clients, np.int32), "second": np.zeros(clients, np.int32)}

    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        weights = round.target[counted]
        if not remembers_each(round, self.few_clients):
            history = round.history
            # The gap of a client that is always reachable serves as one observation.
            prior = _gaps_if_always_reachable(round, counted)
            longest, second = _longest_gaps(state, round, counted)
            rounds = np.where(
                history.first_reachable[counted], round.number - history.first_reachable[counted], 0
            )
            total = rounds + 1 - (longest - np.maximum(second, prior)).clip(0)
            weights = weights * (total + prior) / (history.times_counted[counted] + 2)
            if round.owed is not None:
                weights = weights * round.owed[counted] ** FEEDBACK
        return weights / (float(weights.sum()) or 1.0)

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        if remembers_each(round, self.few_clients):
            return state
        longest, second = _longest_gaps(state, round, counted)
        return {
            "longest": changed(state["longest"], counted, longest),
            "second": changed(state["second"], counted, second),
        }

    def forget(self, state: StageState, client: int) -> StageState:
        """The gaps stay, like the history that they correct."""
        return state


def _gaps_if_always_reachable(round: Round, counted: Indices) -> Floats:
    clients = np.flatnonzero(changed(round.reachable, counted, True))
    chances = _chances(round, clients)[np.searchsorted(clients, counted)]
    return 1 / np.where(chances > 0, chances, 1)


def _longest_gaps(state: StageState, round: Round, counted: Indices) -> tuple[Indices, Indices]:
    """The two longest gaps of each client, with the one that ends in this round."""
    first, last = round.history.first_reachable[counted], round.history.last_counted[counted]
    gap = np.where(first, round.number - np.maximum(last, first - 1), 1)
    longest = state["longest"][counted]
    return np.maximum(longest, gap), np.maximum(state["second"][counted], np.minimum(longest, gap))
