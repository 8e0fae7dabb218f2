"""The few settings that would help, and none when nothing would."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomli_w

from fedtide.analysis.participation import Participation
from fedtide.analysis.run_log import RunLog

BALANCED = 0.1
"""A window whose imbalance is below this has done its job."""
MOST_GIGABYTES = 256
LATE = 0.05
SLOW_ROUND_SECONDS = 1.0


@dataclass(frozen=True)
class Recommendation:
    action: str
    reason: str
    table: str
    values: dict[str, Any]

    @property
    def toml(self) -> str:
        return tomli_w.dumps({self.table: self.values})

    @property
    def settings(self) -> list[str]:
        """The values for --set, which drops the old strategy's keys by itself."""
        return [f"{self.table}.{key}={value}" for key, value in self.values.items()]

    @property
    def replaces_table(self) -> bool:
        """A new strategy would refuse the old one's keys."""
        return "name" in self.values

    @property
    def where(self) -> str:
        if self.replaces_table:
            return f"Replace the whole [{self.table}] table with"
        return f"Keep the other keys of [{self.table}], and set"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"replaces_table": self.replaces_table, "toml": self.toml, "set": self.settings}


def recommend(seen: Participation, history: RunLog | None) -> list[Recommendation]:
    if history is None:
        trouble = _trouble(seen)
        return [_use_auto(trouble)] if trouble else []
    if _blew_up(history):
        return [_smaller_step(history)]
    warming_up = history.rounds <= history.run.experiment.warmup.rounds
    return [*([] if warming_up else _strategy(seen, history)), *_server(seen, history)]


def _trouble(seen: Participation) -> str | None:
    """What is wrong with the weights that a better weighting would put right."""
    if seen.bias_among_heard.found:
        return f"{seen.misplaced:.0%} of the weight goes to the wrong clients"
    if seen.follows_cycle:
        return f"the model leans toward whoever is online, in a cycle of {seen.cycle:,} rounds"
    if seen.spells:
        return f"the model leans toward whoever is online, for {seen.spells:,} rounds or more at a time"
    return None


def _strategy(seen: Participation, history: RunLog) -> list[Recommendation]:
    method, experiment, trouble = seen.method, history.run.experiment, _trouble(seen)
    if not trouble or method.memory == 1:
        return []
    if method.name == "auto":
        return [] if method.memory else _more_memory(seen, history, trouble)
    period = experiment.strategy.period
    if method.holds_model or method.amplification > 1:
        window = seen.skew.get(period if isinstance(period, int) else seen.cycle or 0, 0.0)
        if not seen.bias_among_heard.found:
            if window < BALANCED and not _swings(history):
                return []
            if seen.cycle and isinstance(period, int) and period % seen.cycle and window >= BALANCED:
                return [_fit_period(seen, seen.cycle, period, experiment.clients.cohort)]
    advice = [_use_auto(trouble)]
    if method.amplification > 1:
        lr = _rounded(experiment.local.lr * method.amplification)
        reason = f"The step was small because each window was amplified {method.amplification:g} times."
        advice.append(Recommendation("Raise the step to match", reason, "local", {"lr": lr}))
    return advice


def _swings(history: RunLog) -> bool:
    """Whether, late in the run, the last model is far worse than its own running average."""
    curves = history.curves
    if not {"loss", "averaged_loss"} <= curves.keys():
        return False
    last, averaged = (
        curves[name][len(curves[name]) * 3 // 4 :, 3].mean() for name in ("loss", "averaged_loss")
    )
    return bool(last > 1.25 * averaged > 0)


def _use_auto(trouble: str) -> Recommendation:
    reason = f"Without it, {trouble}. auto shares out the turns evenly and counts absent clients in."
    return Recommendation("Use the auto strategy", reason, "strategy", {"name": "auto"})


def _fit_period(seen: Participation, cycle: int, period: int, cohort: int) -> Recommendation:
    fitting = cycle * math.ceil(len(seen.ids) / cohort / cycle)
    reason = f"A window of {period:,} rounds is no whole number of cycles, so each favours some clients."
    return Recommendation("Fit the window to the cycle", reason, "strategy", {"period": fitting})


def _more_memory(seen: Participation, history: RunLog, trouble: str) -> list[Recommendation]:
    # Remembered updates take four bytes a parameter.
    needed = math.ceil(len(seen.ids) * history.run.facts.get("parameters", 0) * 4 / 1e9 * 1.1)
    if not history.run.experiment.server.memory_budget_gb < needed <= MOST_GIGABYTES:
        return []
    reason = f"auto had too little memory to remember every client, so {trouble}."
    action = f"Let auto use {needed:,} GB, if the server has them"
    return [Recommendation(action, reason, "server", {"memory_budget_gb": needed})]


def _server(seen: Participation, history: RunLog) -> list[Recommendation]:
    experiment, late = history.run.experiment, history.missed["deadline"] / max(history.asked, 1)
    server, cohort = experiment.server, experiment.clients.cohort
    slow = history.seconds.get("stragglers", 0.0)
    if late > LATE:
        reason = f"{late:.0%} of the replies came too late, and slow clients are left out of the model."
        return [
            Recommendation("Wait longer for replies", reason, "server", {"deadline": 2 * server.deadline})
        ]
    spare = min(math.ceil(cohort / 4), int(seen.turns.online.sum() / seen.turns.rounds) - cohort)
    if slow > max(history.elapsed / 2, SLOW_ROUND_SECONDS * history.rounds) and spare > server.over_select:
        reason = (
            f"Waiting for the slowest took {slow / history.elapsed:.0%} of the time. "
            "Slow clients will then be counted less often, so diagnose again."
        )
        return [Recommendation("Ask a few spare clients", reason, "server", {"over_select": spare})]
    return []


def _blew_up(history: RunLog) -> bool:
    """Growth that neither a change of clients nor overfitting explains."""
    losses = np.abs(history.curves.get("train_loss", np.zeros((0, 4)))[:, 3])
    if len(losses) < 2:
        return False
    if losses[-1] > 1e6 * max(losses[0], 1):
        return True
    early, middle, late = (third.max(initial=0) for third in np.array_split(losses, 3))
    return bool(late > 10 * middle > 100 * early > 0)


def _smaller_step(history: RunLog) -> Recommendation:
    experiment = history.run.experiment
    warmup = experiment.warmup
    table = "warmup" if warmup.lr and history.rounds <= warmup.rounds else "local"
    lr = _rounded(((table == "warmup" and warmup.lr) or experiment.local.lr) / 10)
    return Recommendation("Take smaller steps", "The training loss grows without bound.", table, {"lr": lr})


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
