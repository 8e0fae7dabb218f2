"""The evaluated bounds as plain text."""

import textwrap
from decimal import ROUND_DOWN, Context

from fedtide.analysis.bounds import Json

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


def as_text(result: Json) -> str:
    constants = result["constants"]
    lines = [", ".join(f"{symbol} = {_number(constants[name])}" for name, symbol in SYMBOLS.items())]
    if estimated := [SYMBOLS[name] for name in SYMBOLS if name in result["estimated"]]:
        lines += textwrap.wrap(
            f"This is an estimate: {', '.join(estimated)} come from probes, which see only some clients at "
            "some models, while the theorems need values that hold everywhere."
            + (" D is the first model's loss, which takes inf f to be 0." if "D" in estimated else ""),
            100,
        )
    if outside := result["outside_assumptions"]:
        lines += ["", "Outside the assumptions. The FedAvg bounds below do not cover this experiment:"]
        lines += [f"  - {reason}" for reason in outside]
    lines += ["", *_non_convex_lines(result["non_convex"], result["best_step"])]
    if result["strongly_convex"]:
        lines += ["", *_strongly_convex_lines(result["strongly_convex"], constants["rounds"])]
    if result["amplification"]:
        lines += ["", *_amplification_lines(result["amplification"])]
    return "\n".join([*lines, "", result["caveat"]])


def _non_convex_lines(own: Json, best: Json) -> list[str]:
    tighter = own["form"] == "drift-free"
    lines = ["Non-convex: the mean of |∇f|² over the rounds" + (", in the tighter form for I = 1" * tighter)]
    limit = f"γ ≤ {'1/L' if tighter else '1/(8 L I)'} = {_limit(own['lr_limit'])}"
    if own["bound"] is None:
        lines.append(f"  No guarantee at γ = {_number(own['lr'])}: the bound needs {limit}.")
    else:
        lines.append(f"  The bound holds for {limit}.")
    if best["lr"] is None:
        lines.append(f"  {BEST_STEP_CASES[best['case']]}")
    else:
        lines.append(f"  Its best step size is γ = {_limit(best['lr'])}, {BEST_STEP_CASES[best['case']]}.")
    columns = {f"γ = {_number(own['lr'])}": own} if own["lr"] != best["lr"] else {}
    columns = {title: c for title, c in (columns | {"best γ": best}).items() if c["terms"]}
    if columns:
        rows = {"": list(columns)}
        for name in next(iter(columns.values()))["terms"]:
            rows[name.replace("_", " ")] = [_number(column["terms"][name]) for column in columns.values()]
        rows["bound"] = [_number(column["bound"]) for column in columns.values()]
        lines += [f"  {name:<20}" + "".join(f"{cell:>16}" for cell in cells) for name, cells in rows.items()]
    return lines


def _strongly_convex_lines(part: Json, rounds: int) -> list[str]:
    title = f"Strongly convex with μ = {_number(part['mu'])}: the gap f(x) − f*, at γ = {_number(part['lr'])}"
    if part["bound"] is None:
        return [title, f"  No guarantee: this bound needs γ ≤ 1/(8 L I) = {_limit(part['lr_limit'])}."]
    lines = [
        title,
        f"  At most {_number(part['bound'])} after {rounds:,} rounds, on the way to the floor "
        f"2A/μ = {_number(part['floor'])}.",
    ]
    if part["rounds_to_target"] is not None:
        lines.append(f"  At most {_number(part['target'])} from round {part['rounds_to_target']:,} on.")
    elif part["target"] is not None:
        remedy = f" It would need γ below {_limit(part['lr_for_target'])}." if part["lr_for_target"] else ""
        lines.append(f"  No guarantee of {_number(part['target'])}, which is not above the floor.{remedy}")
    return lines


def _amplification_lines(part: Json) -> list[str]:
    lines = [f"Amplification by η = {part['amplification']:g} every P = {part['period']:,} rounds"]
    for condition in part["conditions"]:
        value, limit = _number(condition["value"]), _limit(condition["limit"])
        verdict = f"met: {value} ≤ {limit}" if condition["met"] else f"not met: {value} > {limit}"
        lines.append(f"  {condition['formula']:<20}{verdict}")
    verdict = "The conditions are met." if part["met"] else "No guarantee."
    return [
        *lines,
        f"  {verdict} Both step-size conditions hold for γ ≤ {_limit(part['lr_limit'])}.",
        f"  The guarantee's speed-up is 1/ρ² = {_number(part['speed_up'])}. It also depends on δ²(P), the "
        "participation error.",
    ]


def _number(value: float | str) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value


def _limit(value: float) -> str:
    """Rounded down, so that it still holds when it is typed back in."""
    return _number(float(Context(4, ROUND_DOWN).create_decimal(f"{value:.14g}")))
