"""The runs that a comparison consists of, all checked before the first one starts."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtide.analysis.redaction import is_hidden_in_label
from fedtide.analysis.stored_run import by_key, has_simulated_clock
from fedtide.comparison.inputs import fingerprint
from fedtide.experiment.loading import Source, flatten, load_experiment
from fedtide.experiment.options import strategy_keys
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.schema import Compare, Experiment
from fedtide.experiment.section import plain_word
from fedtide_proto.errors import InputError, suggestion
from fedtide_strategies.recipes import RECIPES

MOST_RUNS = 10_000
DEFAULT_SECONDS = 60.0
_UNLIMITED = 10**12


@dataclass(frozen=True)
class Entry:
    label: str
    seed: int
    experiment: dict[str, Any]
    """Complete and with absolute paths, so that a worker needs nothing else."""
    inputs: str
    """The fingerprint of the files that it names."""

    @property
    def folder(self) -> Path:
        name = re.sub(r"[^\w=.,+-]", "_", self.label.replace(" ", ",")).lstrip(".")
        if name != self.label.replace(" ", ",") or len(name.encode()) > 120:
            name = f"{name[:40]}-{hashlib.sha256(self.label.encode()).hexdigest()[:8]}"
        return Path(name, f"seed-{self.seed}")


def plan_entries(
    source: Source,
    strategies: Sequence[str],
    seeds: int | None,
    grid: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any],
    budget: str,
    amount: float | None,
) -> list[Entry]:
    overrides = flatten(overrides)
    base = load_experiment(source, overrides)
    table = base.compare or Compare()
    file_grid = {key: values for key, values in flatten(table.grid).items() if key not in overrides}
    grid = file_grid | flatten(grid)
    variants = {
        name: _variant(name, table, base, source)
        for name in strategies or table.variants or [base.strategy.name]
    }
    seeds = table.seeds if seeds is None else seeds
    _check(grid, overrides, variants, seeds, amount)

    entries: dict[tuple[str, int], Entry] = {}
    simulated_clock: dict[bool, str] = {}
    for name, variant in variants.items():
        strategy = variant["strategy.name"]
        axes = {key: values for key, values in grid.items() if _takes(strategy, key)}
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            changes = {key: value for key, value in overrides.items() if _takes(strategy, key)} | point
            changes.pop("strategy.name", None)  # It is the default of the variants that name none.
            own = load_experiment(source, changes, variant)
            changes |= _budget_settings(budget, amount, base, own)
            if not changes.get("rounds", own.rounds):
                raise InputError("With rounds = 0 there is no training to compare. Use `fedtide simulate`.")
            simulated_clock[has_simulated_clock(own)] = name
            filled = Prepared.of(load_experiment(source, changes, variant)).experiment.to_dict()
            label = " ".join([name, *(_label_part(key, point[key], axes[key], filled) for key in point)])
            inputs = fingerprint(filled)
            for seed in range(base.seed, base.seed + seeds):
                entries[label, seed] = Entry(label, seed, filled | {"seed": seed}, inputs)
    if budget == "seconds" and len(simulated_clock) > 1:
        raise InputError(
            f"Runs of {simulated_clock[True]} would count simulated seconds, and runs of "
            f"{simulated_clock[False]} real ones. Give all of them availability.seconds."
        )
    return list(entries.values())


def _label_part(key: str, value: Any, axis: Sequence[Any], experiment: dict[str, Any]) -> str:
    """A value that could be a secret is named by its place in the grid, counted from 1."""
    hidden = is_hidden_in_label(key, by_key(experiment) | {key: value})
    return f"{key}=hidden-{list(axis).index(value) + 1}" if hidden else f"{key}={value}"


def _variant(name: str, table: Compare, base: Experiment, source: Source) -> dict[str, Any]:
    if name in table.variants:
        variant = {"strategy.name": base.strategy.name} | flatten(table.variants[name])
    elif plain_word(name) in RECIPES or ":" in name:
        # A user's file may be named from the working directory, or from the experiment's.
        here = Path(name.rpartition(":")[0]).is_file()
        variant = {"strategy.name": str(Path(name).absolute()) if here else name}
    else:
        raise InputError(f"Unknown strategy {name!r}. {suggestion(name, [*table.variants, *RECIPES])}")
    return variant | {"strategy.name": load_experiment(source, variant=variant).strategy.name}


def _takes(strategy: str, key: str) -> bool:
    return not key.startswith("strategy.") or key.removeprefix("strategy.") in strategy_keys(strategy)


def _check(
    grid: Mapping[str, Any],
    overrides: Mapping[str, Any],
    variants: Mapping[str, Mapping[str, Any]],
    seeds: int,
    amount: float | None,
) -> None:
    for key, values in grid.items():
        if key in ("seed", "strategy.name"):
            raise InputError(
                f"{key} cannot be in the grid. Use {'--seeds' if key == 'seed' else '--strategies'}."
            )
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"The grid's {key} needs a list of values, as in --grid {key}=1,2,3.")
    names = [variant["strategy.name"] for variant in variants.values()]
    for key in (*grid, *overrides):
        if not any(_takes(name, key) for name in names):
            known = {f"strategy.{own}" for name in names for own in strategy_keys(name)}
            raise InputError(f"None of the strategies takes {key}. {suggestion(key, sorted(known))}")
    runs = len(variants) * seeds * math.prod(map(len, grid.values()))
    if not 1 <= runs <= MOST_RUNS:
        raise InputError(f"That makes {runs:,} runs. Change --seeds or --grid to get 1 to {MOST_RUNS:,}.")
    if amount is not None and not 0 < amount < math.inf:
        raise InputError(f"--amount {amount:g} must be above 0.")


def _budget_settings(budget: str, amount: float | None, base: Experiment, own: Experiment) -> dict[str, Any]:
    """The keys that give `own` the same budget as every other run."""
    match budget:
        case "rounds":
            return {"rounds": math.ceil(amount)} if amount else {}
        case "steps":
            if bool(own.local.epochs) != bool(base.local.epochs) or (amount and own.local.epochs):
                raise InputError(
                    "The steps of an epoch depend on each client's data, so --budget steps needs "
                    "local.steps. It also works if all runs use local.epochs and there is no --amount."
                )
            return {"rounds": max(1, round((amount or base.rounds * _work(base)) / _work(own)))}
        case "seconds":
            if own.local.schedule in ("cosine", "linear"):
                raise InputError(
                    f"The {own.local.schedule} schedule needs the number of rounds, which --budget seconds "
                    "leaves open. Use local.lr_decay in its place, or another budget."
                )
            limit = amount or base.time_limit or DEFAULT_SECONDS
            return {"rounds": _UNLIMITED, "time_limit": limit, "evaluation.every": own.evaluation.every}
    raise InputError(f"Unknown budget {budget!r}. Choose from: rounds, steps, seconds.")


def _work(experiment: Experiment) -> int:
    """The local steps, or epochs, that go into one round."""
    updates = experiment.server.buffer or experiment.clients.cohort
    return updates * (experiment.local.epochs or experiment.local.steps)
