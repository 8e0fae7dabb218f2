"""What the bounds guarantee for some premises, as JSON and as text."""

import math
import textwrap
from dataclasses import asdict
from decimal import ROUND_DOWN, Context
from typing import Any

from fedtide.analysis.bounds import formulas
from fedtide.analysis.bounds.inputs import Premises

Json = dict[str, Any]

CAVEAT = "These are worst-case bounds and often far above what a run reaches. They do not predict accuracy."
SYMBOLS = {
    "smoothness": "L",
    "zeta_squared": "ζ²",
    "sigma_squared": "σ²",
    "gap": "D",
    "clients": "N",
    "per_round": "m",
    "steps": "I",
    "batch_size": "b",
    "rounds": "T",
}
BEST_STEP_CASES = {
    "root": "where the falling and the rising terms balance",
    "capped": "the largest allowed, since the bound still falls there",
    "no_error": "the largest allowed, since no term grows with the step",
    "no_gap": "There is no best step size: with D = 0, the bound falls to 0 as γ does.",
}


def guarantee(premises: Premises) -> Json:
    """Without a step size of their own, the premises are judged at the best one."""
    problem, bound = premises.problem, formulas.stationarity(premises.problem)
    best = bound.best_step()
    lr = premises.lr or best or bound.limit
    if best is None:
        case = "no_gap"
    elif best < bound.limit:
        case = "root"
    else:
        case = "capped" if bound.coefficient(1) or bound.coefficient(2) else "no_error"
    constants = asdict(problem) | {"chi": problem.chi}
    return {
        "constants": constants | ({"batch_size": "full"} if math.isinf(problem.batch_size) else {}),
        "estimated": premises.estimated,
        "outside_assumptions": premises.outside,
        "non_convex": {"form": "drift-free" if problem.steps == 1 else "general", "lr_limit": bound.limit}
        | _evaluated(bound, lr),
        "best_step": {"case": case} | _evaluated(bound, best),
        "strongly_convex": _strongly_convex(premises, lr),
        "amplification": _amplification(premises, lr),
        "caveat": CAVEAT,
    }


def _evaluated(bound: formulas.Bound, lr: float | None) -> Json:
    if lr is None or not bound.holds(lr):
        return {"lr": lr, "bound": None, "terms": None}
    return {"lr": lr, "bound": bound.total(lr), "terms": bound.at(lr)}


def _strongly_convex(premises: Premises, lr: float) -> Json | None:
    if premises.mu is None:
        return None
    problem, target, floor = premises.problem, premises.target, formulas.error_floor(premises.problem)
    lr = lr if premises.lr else min(lr, floor.limit)
    result = {"mu": premises.mu, "lr": lr, "lr_limit": floor.limit, "target": target}
    result |= dict.fromkeys(("bound", "floor", "rate", "rounds_to_target", "lr_for_target"))
    if not floor.holds(lr):
        return result
    bound = formulas.StronglyConvex(problem, premises.mu, lr)
    result |= {"bound": bound.gap(problem.rounds), "floor": bound.floor, "rate": math.exp(bound.log_rate)}
    if target:
        result["rounds_to_target"] = bound.rounds_to(target)
        if target <= bound.floor:
            result["lr_for_target"] = bound.step_with_floor(target)
    return result


def _amplification(premises: Premises, lr: float) -> Json | None:
    if premises.period is None:
        return None
    factor = premises.amplification or 1.0
    conditions = formulas.amplification_conditions(premises.problem, lr, premises.period, factor)
    met = [formulas.at_most(condition.value, condition.limit) for condition in conditions]
    return {
        "lr": lr,
        "period": premises.period,
        "amplification": factor,
        "conditions": [c._asdict() | {"met": each} for c, each in zip(conditions, met, strict=True)],
        "met": all(met),
        "lr_limit": min(conditions[0].limit, conditions[1].limit / factor),
        "speed_up": 1 / (premises.largest_squares or 1 / premises.problem.per_round),
    }


def lines(result: Json) -> list[str]:
    """`guarantee`'s result for a terminal."""
    constants = result["constants"]
    found = [", ".join(f"{symbol} = {_number(constants[name])}" for name, symbol in SYMBOLS.items())]
    if estimated := [SYMBOLS[name] for name in SYMBOLS if name in result["estimated"]]:
        found += textwrap.wrap(
            f"This is an estimate: {', '.join(estimated)} come from probes, which see only some clients at "
            "some models, while the theorems need values that hold everywhere."
            + (" D is the first model's loss, which takes inf f to be 0." if "D" in estimated else ""),
            100,
        )
    if outside := result["outside_assumptions"]:
        found += ["", "Outside the assumptions. The FedAvg bounds below do not cover this experiment:"]
        found += [f"  - {reason}" for reason in outside]
    found += ["", *_non_convex_lines(result["non_convex"], result["best_step"])]
    if result["strongly_convex"]:
        found += ["", *_strongly_convex_lines(result["strongly_convex"], constants["rounds"])]
    if result["amplification"]:
        found += ["", *_amplification_lines(result["amplification"])]
    return [*found, "", result["caveat"]]


def _non_convex_lines(own: Json, best: Json) -> list[str]:
    tighter = own["form"] == "drift-free"
    found = ["Non-convex: the mean of |∇f|² over the rounds" + (", in the tighter form for I = 1" * tighter)]
    limit = f"γ ≤ {'1/L' if tighter else '1/(8 L I)'} = {_limit(own['lr_limit'])}"
    if own["bound"] is None:
        found.append(f"  No guarantee at γ = {_number(own['lr'])}: the bound needs {limit}.")
    else:
        found.append(f"  The bound holds for {limit}.")
    if best["lr"] is None:
        found.append(f"  {BEST_STEP_CASES[best['case']]}")
    else:
        found.append(f"  Its best step size is γ = {_limit(best['lr'])}, {BEST_STEP_CASES[best['case']]}.")
    columns = {f"γ = {_number(own['lr'])}": own} if own["lr"] != best["lr"] else {}
    columns = {title: c for title, c in (columns | {"best γ": best}).items() if c["terms"]}
    if columns:
        rows = {"": list(columns)}
        for name in next(iter(columns.values()))["terms"]:
            rows[name.replace("_", " ")] = [_number(column["terms"][name]) for column in columns.values()]
        rows["bound"] = [_number(column["bound"]) for column in columns.values()]
        found += [f"  {name:<20}" + "".join(f"{cell:>16}" for cell in cells) for name, cells in rows.items()]
    return found


def _strongly_convex_lines(part: Json, rounds: int) -> list[str]:
    title = f"Strongly convex with μ = {_number(part['mu'])}: the gap f(x) − f*, at γ = {_number(part['lr'])}"
    if part["bound"] is None:
        return [title, f"  No guarantee: this bound needs γ ≤ 1/(8 L I) = {_limit(part['lr_limit'])}."]
    found = [
        title,
        f"  At most {_number(part['bound'])} after {rounds:,} rounds, on the way to the floor "
        f"2A/μ = {_number(part['floor'])}.",
    ]
    if part["rounds_to_target"] is not None:
        found.append(f"  At most {_number(part['target'])} from round {part['rounds_to_target']:,} on.")
    elif part["target"] is not None:
        cure = f" It would need γ below {_limit(part['lr_for_target'])}." if part["lr_for_target"] else ""
        found.append(f"  No guarantee of {_number(part['target'])}, which is not above the floor.{cure}")
    return found


def _amplification_lines(part: Json) -> list[str]:
    found = [f"Amplification by η = {part['amplification']:g} every P = {part['period']:,} rounds"]
    for condition in part["conditions"]:
        value, limit = _number(condition["value"]), _limit(condition["limit"])
        verdict = f"met: {value} ≤ {limit}" if condition["met"] else f"not met: {value} > {limit}"
        found.append(f"  {condition['formula']:<20}{verdict}")
    verdict = "The conditions are met." if part["met"] else "No guarantee."
    return [
        *found,
        f"  {verdict} Both step-size conditions hold for γ ≤ {_limit(part['lr_limit'])}.",
        f"  The guarantee's speed-up is 1/ρ² = {_number(part['speed_up'])}. It also depends on δ²(P), the "
        "participation error.",
    ]


def _number(value: float | str) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value


def _limit(value: float) -> str:
    """Rounded down, so that it still holds when it is typed back in."""
    return _number(float(Context(4, ROUND_DOWN).create_decimal(f"{value:.14g}")))
