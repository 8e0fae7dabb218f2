"""The constants of a bound, from options or a probed run, and the assumptions that the run breaks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from fedtide.analysis.bounds.formulas import Assumptions
from fedtide.analysis.redaction import shown
from fedtide.analysis.stored_run import StoredRun
from fedtide_proto.errors import InputError, listing

SMALLEST, LARGEST, MOST = 1e-30, 1e30, 10**12
"""Within these, no product of constants overflows."""
MAY_BE_ZERO = ("zeta_squared", "sigma_squared", "gap", "target")
COUNTS = ("clients", "per_round", "steps", "rounds", "period")


@dataclass(frozen=True)
class BoundInputs:
    problem: Assumptions
    lr: float | None = None
    mu: float | None = None
    target: float | None = None
    period: int | None = None
    amplification: float | None = None
    largest_squares: float | None = None
    """ρ², the largest Σ q² of any round, where a run shows it."""
    outside: list[str] = field(default_factory=list)
    """Each way in which the experiment is not what FedAvg's bounds assume."""
    estimated: list[str] = field(default_factory=list)
    """The constants that come from probes."""


def collect_inputs(options: Mapping[str, Any], run: Path | None = None) -> BoundInputs:
    """`options`, named like the fields of `Assumptions` and `BoundInputs`, replace the run's values."""
    given = {name: value for name, value in options.items() if value is not None}
    values = (_from_run(StoredRun.open(run), given) if run else {}) | given
    names = [field.name for field in fields(Assumptions)]
    if missing := [_option(name) for name in names if name not in values]:
        remedy = (
            f"{run} has no probe that measured them. Give each, or run with --set probes.every=100."
            if run
            else "Give each, or the directory of a run with probes."
        )
        raise InputError(f"The bound needs {listing(missing, len(names))}. {remedy}")
    values["batch_size"] = _batch_size(values["batch_size"])
    _check(values, given)
    if values.get("amplification", 1) != 1:
        values["outside"] = [*values.get("outside", ()), "progress is amplified"]
    return BoundInputs(Assumptions(**{name: values.pop(name) for name in names}), **values)


def _check(values: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in COUNTS:
            valid, wanted = 1 <= value <= MOST, f"a whole number from 1 to {MOST:.0e}"
        elif name in (*MAY_BE_ZERO, "smoothness", "lr", "mu", "amplification"):
            valid = SMALLEST <= value <= LARGEST or (value == 0 and name in MAY_BE_ZERO)
            wanted = ("0 or " if name in MAY_BE_ZERO else "") + f"a positive number, {SMALLEST} to {LARGEST}"
        else:
            continue
        if not valid:
            origin = "is" if name in given else "comes out of the run as"
            raise InputError(f"{_option(name)} {origin} {value}. Give {wanted}.")
    if values["per_round"] > values["clients"]:
        raise InputError(
            f"--per-round {values['per_round']} is above --clients {values['clients']}. Lower it."
        )
    if values.get("mu", 0) > values["smoothness"]:
        raise InputError(
            f"--mu {values['mu']:g} is above the smoothness {values['smoothness']:g}, which no function "
            "allows. Lower --mu, or raise --smoothness."
        )
    if "target" in values and "mu" not in values:
        raise InputError("--target is a gap f(x) − f*, which only strong convexity bounds. Add --mu.")
    if "amplification" in values and "period" not in values:
        raise InputError("--amplification needs the window's length in rounds. Add --period.")


def _batch_size(value: int | str) -> float:
    text = str(value).strip().lower()
    if text == "full":
        return math.inf
    if not (text.isdecimal() and 1 <= float(text) <= MOST):
        raise InputError(f"--batch-size is {value!r:.40}. Give a whole number from 1, or 'full'.")
    return int(text)


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_run(run: StoredRun, given: Mapping[str, Any]) -> dict[str, Any]:
    experiment, probed = run.experiment, dict[str, float]()
    largest_squares, irregular, late, steps, rounds = 0.0, 0, False, 0, 0
    sizes = {own.first: own.members.sum() for own in run.roster.intervals(np.zeros(len(run.ids), int), {})}
    members = sizes[1]
    with run.ledger.blamed():
        for record in run.ledger.records():
            largest_squares = max(largest_squares, sum(q * q for q in record.weights.values()))
            members = sizes.get(record.round, members)
            irregular += bool(record.missed or record.reachable < members)
            late, steps, rounds = late or bool(record.staleness), max(steps, record.steps), record.round
            if "loss" in (probe := record.probe or {}):
                if probe["round"] == 0:
                    probed["gap"] = float(probe["loss"])
                # These must hold at every model, so take the largest.
                for name in "smoothness", "zeta_squared", "sigma_squared":
                    probed[name] = max(probed.get(name, 0.0), probe[name] if probe[name] >= SMALLEST else 0.0)
    local, ended_early = experiment.local, rounds and (run.verdict or experiment.time_limit)
    values: dict[str, Any] = {
        "clients": run.roster.size,
        "per_round": experiment.server.buffer or run.cohort,
        "steps": steps if local.epochs else local.steps,
        "batch_size": "full" if local.batch_size == "full" else local.batch_size * (local.accumulate or 1),
        "lr": local.lr,
        "rounds": rounds if ended_early else experiment.rounds,
        "largest_squares": None if "per_round" in given else largest_squares,
        "outside": _outside(run, irregular, late),
        "estimated": [name for name in probed if name not in given],
    }
    strategy = experiment.strategy
    if "amplification" in given or "amplification" in (strategy.model_extra or {}):
        window = {"amplification": getattr(strategy, "amplification", None), "period": strategy.period}
        values |= {name: value for name, value in window.items() if isinstance(value, int | float)}
    return probed | values


def _outside(run: StoredRun, irregular: int, late: bool) -> list[str]:
    experiment, changes = run.experiment, run.roster.changes.values()
    changed = sorted({key for change in changes for key in change.get("settings", ())})
    clients, local, strategy = experiment.clients, experiment.local, experiment.strategy
    sampled = run.cohort < run.roster.size
    equal = clients.target == "uniform" or (
        isinstance(clients.target, list) and len(set(clients.target)) == 1
    )
    reasons = {
        f"the strategy is {shown(strategy.name)}, not fedavg": strategy.name != "fedavg",
        "the weighting is the experiment's own": strategy.weighting,
        f"selection is {shown(strategy.selection)}, not uniform": sampled
        and strategy.selection not in (None, "uniform"),
        f"some clients were offline or missed a request in {irregular:,} rounds": irregular,
        "the objective weights clients unequally": not equal,
        "the roster changed": run.roster.changed,
        f"settings changed during the run: {listing(changed)}": changed,
        "some updates were computed at an older model": late or experiment.server.buffer,
        "clients train for epochs, so their steps differ and are drawn without replacement": local.epochs,
        "the optimizer is Adam": local.optimizer == "adam",
        "the optimizer is AdamW": local.optimizer == "adamw",
        "local steps have momentum": local.momentum,
        "gradients are clipped": local.clip,
        "the step size decays": local.lr_decay < 1 or local.schedule in ("cosine", "linear"),
        "the step size rises at the start": local.lr_warmup,
        "gradients are computed in half precision": local.precision in ("bfloat16", "float16"),
        "messages are compressed, which adds noise": run.settings.get("server.compression"),
        "privacy clips the updates and adds noise": "privacy.unit" in run.settings,
        "there is a warm-up": experiment.warmup.rounds,
    }
    return [reason for reason, applies in reasons.items() if applies]
