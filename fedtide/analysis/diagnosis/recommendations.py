"""The changes of settings that would help a run. A healthy run gets none."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomli_w

from fedtide.analysis.participation import Participation
from fedtide.analysis.run_log import RunLog

BALANCED = 0.1
"""A window whose imbalance is below this is balanced enough."""
MOST_GIGABYTES = 256
LATE_SHARE = 0.05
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


def recommend(measured: Participation, log: RunLog | None) -> list[Recommendation]:
    problem = _weight_problem(measured)
    if log is None:
        return [_use_auto(problem)] if problem else []
    if _loss_diverges(log):
        return [_lower_lr(log)]
    warming_up = log.rounds <= log.run.experiment.warmup.rounds
    return (_for_strategy(measured, log, problem) if problem and not warming_up else []) + _for_server(
        measured, log
    )


def _weight_problem(measured: Participation) -> str | None:
    """What is wrong with the weights that a better weighting would fix."""
    if measured.bias_among_counted.found:
        return f"{measured.misplaced:.0%} of the weight goes to the wrong clients"
    if measured.follows_cycle:
        return f"the model favours the clients that are online, in a cycle of {measured.cycle:,} rounds"
    if measured.uneven_interval:
        return (
            f"the model favours the clients that are online, for at least {measured.uneven_interval:,} rounds"
        )
    return None


def _for_strategy(measured: Participation, log: RunLog, problem: str) -> list[Recommendation]:
    rule, experiment, period = measured.rule, log.run.experiment, measured.rule.period
    if rule.memory == 1:
        return []
    if rule.name == "auto":
        return [] if rule.memory else _more_memory(measured, log, problem)
    if (rule.holds_model or rule.amplification > 1) and not measured.bias_among_counted.found:
        balanced = measured.normalised_imbalance.get(period or measured.cycle or 0, 0.0) < BALANCED
        if balanced and not _oscillates(log):
            return []
        if not balanced and measured.cycle and period and period % measured.cycle:
            return [_fit_period(measured, measured.cycle, period, experiment.clients.cohort)]
    advice = [_use_auto(problem)]
    if rule.amplification > 1:
        lr = _rounded(experiment.local.lr * rule.amplification)
        reason = f"The learning rate was low because each window was amplified {rule.amplification:g} times."
        advice.append(Recommendation("Raise the learning rate to match", reason, "local", {"lr": lr}))
    return advice


def _oscillates(log: RunLog) -> bool:
    """Whether, late in the run, the last model is far worse than its own running average."""
    curves = log.curves
    if not {"loss", "averaged_loss"} <= curves.keys():
        return False
    last, averaged = (
        curves[name][len(curves[name]) * 3 // 4 :, 3].mean() for name in ("loss", "averaged_loss")
    )
    return bool(last > 1.25 * averaged > 0)


def _use_auto(problem: str) -> Recommendation:
    reason = f"Without it, {problem}. auto selects clients evenly and accounts for absent ones."
    return Recommendation("Use the auto strategy", reason, "strategy", {"name": "auto"})


def _fit_period(measured: Participation, cycle: int, period: int, cohort: int) -> Recommendation:
    fitting = cycle * math.ceil(len(measured.ids) / cohort / cycle)
    reason = f"A window of {period:,} rounds is not a whole number of cycles, so it favours some clients."
    return Recommendation("Fit the window to the cycle", reason, "strategy", {"period": fitting})


def _more_memory(measured: Participation, log: RunLog, problem: str) -> list[Recommendation]:
    # Remembered updates take four bytes a parameter.
    needed = math.ceil(len(measured.ids) * log.run.metadata.get("parameters", 0) * 4 / 1e9 * 1.1)
    if not log.run.experiment.server.memory_budget_gb < needed <= MOST_GIGABYTES:
        return []
    reason = f"auto had too little memory to remember every client, so {problem}."
    action = f"Let auto use {needed:,} GB, if the server has them"
    return [Recommendation(action, reason, "server", {"memory_budget_gb": needed})]


def _for_server(measured: Participation, log: RunLog) -> list[Recommendation]:
    experiment, late = log.run.experiment, log.missed["deadline"] / max(log.asked, 1)
    server, cohort = experiment.server, experiment.clients.cohort
    slow = log.seconds.get("stragglers", 0.0)
    if late > LATE_SHARE:
        reason = f"{late:.0%} of the replies came too late, and slow clients are left out of the model."
        return [
            Recommendation("Wait longer for replies", reason, "server", {"deadline": 2 * server.deadline})
        ]
    spare = min(math.ceil(cohort / 4), int(measured.counts.online.sum() / measured.counts.rounds) - cohort)
    if slow > max(log.elapsed / 2, SLOW_ROUND_SECONDS * log.rounds) and spare > server.over_select:
        reason = (
            f"Waiting for the slowest took {slow / log.elapsed:.0%} of the time. "
            "Slow clients will then be counted less often, so diagnose again."
        )
        return [Recommendation("Ask a few spare clients", reason, "server", {"over_select": spare})]
    return []


def _loss_diverges(log: RunLog) -> bool:
    """Whether the training loss grows in a way that neither a change of clients nor overfitting explains."""
    losses = np.abs(log.curves.get("train_loss", np.zeros((0, 4)))[:, 3])
    if len(losses) < 2:
        return False
    if losses[-1] > 1e6 * max(losses[0], 1):
        return True
    early, middle, late = (third.max(initial=0) for third in np.array_split(losses, 3))
    return bool(late > 10 * middle > 100 * early > 0)


def _lower_lr(log: RunLog) -> Recommendation:
    warmup, table, lr = log.run.experiment.warmup, "local", log.run.experiment.local.lr
    if warmup.lr and log.rounds <= warmup.rounds:
        table, lr = "warmup", warmup.lr
    lr = _rounded(lr / 10)
    return Recommendation("Lower the learning rate", "The training loss keeps growing.", table, {"lr": lr})


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
