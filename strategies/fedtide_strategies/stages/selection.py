"""Whom to ask: at random, or so that everyone has equally many turns in a window."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from fedtide_proto.errors import InputError
from fedtide_strategies.round import Floats, Indices, Phase, Plan, Round, Stage, StageState, changed


class Selection(Stage, ABC):
    """Chooses whom to ask.

    >>> class FirstOnRoster(Selection):
    ...     def select(self, state, round):
    ...         return round.reachable.nonzero()[0][: round.cohort]
    >>> fedtide.simulate("demo", overrides={"rounds": 2}, selection=FirstOnRoster()).rounds
    2
    """

    phase = Phase.SELECT
    in_warmup = True

    @abstractmethod
    def select(self, state: StageState, round: Round) -> Indices:
        """At most `round.cohort` different clients, all reachable."""

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        round = plan.round
        if not round.reachable.any():
            return plan
        chosen = np.asarray(self.select(state, round), np.int64)
        listed = sorted(set(chosen.ravel().tolist()))
        on_roster = not listed or 0 <= listed[0] <= listed[-1] < len(round.reachable)
        if not (chosen.size == len(listed) <= round.cohort and on_roster and round.reachable[listed].all()):
            raise InputError(
                f"The selection {type(self).__name__} chose {chosen} in round {round.number}. "
                f"It must return the roster positions of at most {round.cohort} different, reachable clients."
            )
        return replace(plan, asked=np.array(listed, np.int64))


class Uniform(Selection):
    """A cohort drawn from the reachable without replacement."""

    def select(self, state: StageState, round: Round) -> Indices:
        reachable = np.flatnonzero(round.reachable)
        return round.random("selection").choice(reachable, min(round.cohort, len(reachable)), replace=False)


class Balanced(Selection):
    """Fewest turns in this window first, then the longest wait, then chance.

    This is Wang and Ji's "regularized participation" (2022, arXiv 2205.13648), as far as availability allows.
    Once a cycle has been learnt, those who need most turns for the chances they have left come first.
    """

    per_client = ("turns", "chances")

    def init(self, clients: int) -> StageState:
        return {"turns": np.zeros(clients), "chances": np.zeros(clients, np.int32), "usual": {}}

    def grow(self, state: StageState, added: int) -> StageState:
        return {**super().grow(state, added), "usual": {}}

    def select(self, state: StageState, round: Round) -> Indices:
        reachable = np.flatnonzero(round.reachable)
        if len(reachable) <= round.cohort:
            return reachable
        turns = _turns(state, round)[reachable]
        # Each term is smaller than one step of the term before it.
        rank = 2 * round.number * turns + round.history.last_asked[reachable]
        rank += round.random("selection").random(len(reachable))
        if round.learnt_cycle and state["usual"]:
            urgency = _urgency(state, round, reachable, turns)
            bar = np.partition(urgency, -round.cohort)[-round.cohort]
            rank[urgency > bar], rank[urgency < bar] = -np.inf, np.inf
        return reachable[np.argpartition(rank, round.cohort)[: round.cohort]]

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        turns = _turns(state, round).copy()
        # A miss is half a turn: a lost reply is made up for, but a broken client cannot take every place.
        turns[asked] += 0.5
        turns[counted] += 0.5
        chances = state["chances"] + round.reachable
        if round.closes_window:
            return {**self.init(len(turns)), "usual": _usual(state["usual"], round, turns, chances)}
        return {**state, "turns": turns, "chances": chances}


def _usual(before: StageState, round: Round, turns: Floats, chances: Indices) -> StageState:
    """Per round of recent windows that spanned a cycle: each client's chances, and the mean turns."""
    length = round.window_end - round.window_start + 1
    if not round.learnt_cycle or length < 0.9 * round.learnt_cycle or not chances.any():
        return {}
    rates = chances / length
    if before:
        rates = np.where(before["chances"] > 0, 0.7 * before["chances"] + 0.3 * rates, rates)
    return {"chances": rates, "turns": float(turns[chances > 0].mean() / length)}


def _urgency(state: StageState, round: Round, clients: Indices, turns: Floats) -> Floats:
    """Turns still due for each chance left. Clients who are due none follow, fewest turns first."""
    length = round.window_end - round.window_start + 1
    usual = state["usual"]["chances"][clients]
    # Nothing says that a newcomer will leave early.
    left = np.where(usual > 0, usual * length - state["chances"][clients], length)
    left = left.clip(1, round.window_end - round.number + 1)
    due = np.floor(state["usual"]["turns"] * length + 1e-9) - turns
    # The chances left are an estimate, and adding a few keeps a small one from deciding everything.
    urgency: Floats = np.where(due > 0, due / (left + 4), due - left / (2 * length + 1))
    return urgency


def _turns(state: StageState, round: Round) -> Floats:
    """Turns so far. A new client starts at the others' minimum, or it would be asked in every round."""
    turns: Floats = state["turns"]
    known = round.history.first_reachable > 0
    newcomers, others = round.reachable & ~known, round.reachable & known
    if newcomers.any() and others.any():
        return changed(turns, newcomers, turns[others].min())
    return turns


SELECTIONS: dict[str, type[Selection]] = {"uniform": Uniform, "balanced": Balanced}
