"""Evaluates FedAvg's convergence bounds, in the form that `fedtide bound --json` prints."""

import math
from dataclasses import asdict
from typing import Any

from fedtide.analysis.bounds import formulas
from fedtide.analysis.bounds.inputs import BoundInputs

Json = dict[str, Any]

CAVEAT = "These are worst-case bounds and often far above what a run reaches. They do not predict accuracy."


def evaluate_bounds(inputs: BoundInputs) -> Json:
    """If the inputs have no step size, the bounds are evaluated at the best one."""
    problem, bound = inputs.problem, formulas.stationarity(inputs.problem)
    best = bound.best_step()
    lr = inputs.lr or best or bound.limit
    if best is None:
        case = "no_gap"
    elif best < bound.limit:
        case = "root"
    else:
        case = "capped" if bound.coefficient(1) or bound.coefficient(2) else "no_error"
    constants = asdict(problem) | {"chi": problem.chi}
    return {
        "constants": constants | ({"batch_size": "full"} if math.isinf(problem.batch_size) else {}),
        "estimated": inputs.estimated,
        "outside_assumptions": inputs.outside,
        "non_convex": {"form": "drift-free" if problem.steps == 1 else "general", "lr_limit": bound.limit}
        | _evaluated(bound, lr),
        "best_step": {"case": case} | _evaluated(bound, best),
        "strongly_convex": _strongly_convex(inputs, lr),
        "amplification": _amplification(inputs, lr),
        "caveat": CAVEAT,
    }


def _evaluated(bound: formulas.Bound, lr: float | None) -> Json:
    if lr is None or not bound.holds(lr):
        return {"lr": lr, "bound": None, "terms": None}
    return {"lr": lr, "bound": bound.total(lr), "terms": bound.at(lr)}


def _strongly_convex(inputs: BoundInputs, lr: float) -> Json | None:
    if inputs.mu is None:
        return None
    problem, target, floor = inputs.problem, inputs.target, formulas.error_floor(inputs.problem)
    lr = lr if inputs.lr else min(lr, floor.limit)
    result = {"mu": inputs.mu, "lr": lr, "lr_limit": floor.limit, "target": target}
    result |= dict.fromkeys(("bound", "floor", "rate", "rounds_to_target", "lr_for_target"))
    if not floor.holds(lr):
        return result
    bound = formulas.StronglyConvex(problem, inputs.mu, lr)
    result |= {"bound": bound.gap(problem.rounds), "floor": bound.floor, "rate": math.exp(bound.log_rate)}
    if target:
        result["rounds_to_target"] = bound.rounds_to(target)
        if target <= bound.floor:
            result["lr_for_target"] = bound.step_with_floor(target)
    return result


def _amplification(inputs: BoundInputs, lr: float) -> Json | None:
    if inputs.period is None:
        return None
    factor = inputs.amplification or 1.0
    conditions = formulas.amplification_conditions(inputs.problem, lr, inputs.period, factor)
    return {
        "lr": lr,
        "period": inputs.period,
        "amplification": factor,
        "conditions": [condition._asdict() | {"met": condition.met} for condition in conditions],
        "met": all(condition.met for condition in conditions),
        "lr_limit": min(conditions[0].limit, conditions[1].limit / factor),
        "speed_up": 1 / (inputs.largest_squares or 1 / inputs.problem.per_round),
    }
