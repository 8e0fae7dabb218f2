"""Equal local steps under `epochs`, so that a client's weight does not grow with its number of examples.

Dividing each update by its steps is no substitute. A large client's training saturates within the round, so
that tips the objective toward the small ones.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedtide_strategies.round import Floats, Miss, Missed, Phase, Plan, Stage, StageState, Step, changed
from fedtide_strategies.stages.robust.bounds import winsorised


@dataclass(frozen=True)
class EqualSteps(Stage):
    """Asks every client for the mean of the steps that their epochs would take, unless those are equal.

    It also leaves out an update for which no step was taken.
    """

    phase = Phase.SCREEN
    in_warmup = True
    per_client = ("reported",)

    attackers: int = 0
    """So many clients may lie about their steps."""

    def init(self, clients: int) -> StageState:
        return {"reported": np.zeros(clients), "active": True, "counts_steps": False}

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        if not (plan.work.epochs and state["active"]):
            return plan
        steps = _epoch_steps(state, plan)
        if len(steps) <= 2 * self.attackers or not (np.ptp(steps) or state.get("only_means")):
            return plan
        steps = winsorised(steps, self.attackers)
        return replace(plan, work=replace(plan.work, steps=max(1, round(float(steps.mean())))))

    def apply(self, state: StageState, step: Step) -> StageState:
        counts_steps = state["counts_steps"] or any(update.steps for update in step.updates.values())
        if counts_steps and step.shares is None:
            for client in [n for n, update in step.updates.items() if not (update.steps or update.norm)]:
                step.missed[client] = Miss(Missed.NO_STEPS, "its training took no step")
                del step.updates[client]
        state = {**state, "counts_steps": counts_steps}
        if not (step.plan.work.epochs and step.updates):
            return state
        reported = [update.epoch_steps for update in step.updates.values()]
        state |= {"reported": changed(state["reported"], step.counted, reported)}
        return state | {"only_means": step.shares is not None}


def _epoch_steps(state: StageState, plan: Plan) -> Floats:
    """Of each client that counts, as it has reported or else as its number of examples suggests."""
    steps, examples = state["reported"], plan.round.examples
    if examples is not None and np.ptp(examples[examples > 0] if examples.any() else 0):
        steps = np.where(steps, steps, plan.work.epoch_steps(examples) * (examples > 0))
    return np.asarray(steps[(steps > 0) & (plan.round.target > 0)])
