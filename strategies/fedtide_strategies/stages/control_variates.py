"""What is added to each client's gradient. Control variates stay on the server, so clients hold no state."""

from dataclasses import dataclass, replace
from typing import Any

from fedtide_strategies.round import Need, Plan, Stage, StageState, Step
from fedtide_strategies.stages.memory import ClientVectors


@dataclass(frozen=True)
class Proximal(Stage):
    """μ (y − x), which pulls the client's model y back toward the server's model x."""

    needs = Need.LOCAL_STEP

    mu: float

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        return replace(plan, work=replace(plan.work, mu=self.mu))


@dataclass(frozen=True)
class ControlVariates(Stage):
    """shift_n = c − c_n, where c_n is the client's mean raw gradient and c = Σ_all p_n c_n.

    With `per_window`, c_n and c change only when a window closes, to the mean over the client's turns in it.
    """

    needs = Need.LOCAL_STEP | Need.PLAIN_SGD | Need.SINGLE_UPDATES | Need.FRESH_UPDATES
    per_client = ()

    per_window: bool = False

    @property
    def vectors_per_client(self) -> int:
        return 2 if self.per_window else 1

    def working_vectors(self, members: int, cohort: int) -> int:
        return 3 * cohort + 5 + (members if self.per_window else 0)

    def traits(self) -> dict[str, Any]:
        return {"memory": 1.0}

    def init(self, clients: int) -> StageState:
        return {"variates": {}, "sums": {}, "turns": {}}

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        variates = ClientVectors(**state["variates"])
        mean = variates.mean(plan.round).to(plan.round.dtype)
        shifts = {n: mean if (own := variates.row(n)) is None else mean - own for n in plan.asked.tolist()}
        return replace(plan, shifts=shifts)

    def apply(self, state: StageState, step: Step) -> StageState:
        sums, turns, work = dict(state["sums"]), dict(state["turns"]), step.plan.work
        # Control variates act through the replies alone.
        variates = ClientVectors(**state["variates"])
        step.attribution = variates.attribution(step, 1.0, float(step.weights.sum()))
        for client, update in step.updates.items():
            gradient = update.delta / (-work.lr * (update.steps or work.steps)) - step.plan.shifts[client]
            key = str(client)
            sums[key] = sums[key] + gradient if key in sums else gradient
            turns[key] = turns.get(key, 0) + 1
        if self.per_window and not step.round.closes_window:
            return {**state, "sums": sums, "turns": turns}
        means = {int(key): sums[key] / turns[key] for key in sorted(sums, key=int)}
        return {"variates": variates.replaced(step.round, means)._asdict(), "sums": {}, "turns": {}}

    def forget(self, state: StageState, client: int) -> StageState:
        pending = {
            name: {n: v for n, v in state[name].items() if n != str(client)} for name in ("sums", "turns")
        }
        return {"variates": ClientVectors(**state["variates"]).without(client)._asdict(), **pending}
