"""How much each client has moved the model: its weight in each direction, times its steps and their size."""

import numpy as np

from fedtide_strategies.round import Attribution, Floats, Phase, Stage, StageState, Step, changed

_FREE_ENTRIES = 64
"""The sums are reported once they name at most this many more clients than there have been replies."""
_LONGEST_SPAN = 1 / 16
"""They are also reported once they span this share of the rounds done."""
_TURNS_BY_CHANCE, _CLOSE_ENOUGH = 0.5, 0.03
"""A client is owed nothing for being off by so many turns' worth, and by this share besides."""
_RECENCY = 2
"""In what a client is owed, round t counts by t to this power."""


class Influence(Stage):
    phase = Phase.AVERAGE
    in_warmup = True
    per_client = ("sums", "steps", "had", "due", "turns")

    def init(self, clients: int) -> StageState:
        return {**{key: np.zeros(clients) for key in self.per_client}, "rounds": 0, "replies": 0}

    @staticmethod
    def owed(state: StageState) -> Floats | None:
        had, due = state["had"], state["due"]
        if not due.any():
            return None
        excess = np.log(np.divide(due, had, out=np.ones(len(due)), where=had > 0).clip(0.5, 2))
        chance = _TURNS_BY_CHANCE / state["turns"].clip(1e-9) + _CLOSE_ENOUGH
        return np.asarray(np.exp(excess - excess.clip(-chance, chance)))

    def forget(self, state: StageState, client: int) -> StageState:
        """What a client has done to the model stays done."""
        return state

    def apply(self, state: StageState, step: Step) -> StageState:
        counted, taken, lr = step.counted, step.steps, step.scale * step.plan.work.lr
        if any(update.steps for update in step.updates.values()):
            taken = taken * [bool(update.steps or update.norm) for update in step.updates.values()]
        if step.attribution is None and not state["rounds"]:
            amounts = lr * step.weights * taken
            step.notes.influence = dict(zip(step.updates, amounts.tolist(), strict=True))
            return {**state, "steps": changed(state["steps"], counted, taken)}
        steps = changed(state["steps"], counted, taken)
        parts = step.attribution or Attribution(changed(np.zeros(len(steps)), counted, step.weights))
        # A client that has not been drawn is taken to be like those that have.
        usual = parts.equal_steps or np.where(steps, steps, taken.mean() if len(taken) else 0)
        sums, rounds = state["sums"] + lr * usual * parts.weights, state["rounds"] + 1
        clients, replies = np.flatnonzero(sums), state["replies"] + len(counted)
        affordable = len(clients) <= _FREE_ENTRIES + replies
        if affordable or rounds >= _LONGEST_SPAN * step.round.number:
            step.notes.influence = dict(zip(clients.tolist(), sums[clients].tolist(), strict=True))
            sums, rounds, replies = np.zeros(len(sums)), 0, 0
        if parts.due is not None:
            kept = (1 - 1 / step.round.number) ** _RECENCY
            had = kept * state["had"] + parts.weights * (parts.due > 0)
            turns = kept * state["turns"]
            turns[counted] += 1
            state = {**state, "turns": turns, "had": had, "due": kept * state["due"] + parts.due}
        return {**state, "sums": sums, "steps": steps, "rounds": rounds, "replies": replies}
