"""The changes of settings that would help a run. A healthy run gets none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tomli_w

from fedtide.analysis.diagnosis.learning import USUAL_LR, Learning
from fedtide.analysis.diagnosis.problems import Problem
from fedtide.analysis.participation import Participation
from fedtide.analysis.run_log import RunLog

BALANCED = 0.1
"""A window whose imbalance is below this is balanced enough."""
MOST_GIGABYTES = 256
ENOUGH_COHORT_MEANS = 12
LATE_SHARE = 0.05
SLOW_ROUND_SECONDS = 1.0
SLOW_TRANSFER_SECONDS = 0.05
SMALL_MESSAGE_BYTES = 50_000
"""The transfer of less than this is latency, which compression does not shorten."""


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
        return [f"{self.table}.{key}={str(value).lower()}" for key, value in self.values.items()]

    @property
    def replaces_table(self) -> bool:
        """Whether the table's other keys must go, because a new strategy would refuse them."""
        return "name" in self.values

    @property
    def where(self) -> str:
        if self.replaces_table:
            return f"Replace the whole [{self.table}] table with"
        return f"Keep the other keys of [{self.table}], and set"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"replaces_table": self.replaces_table, "toml": self.toml, "set": self.settings}


def recommend(
    measured: Participation, log: RunLog, learning: Learning, problems: Sequence[Problem]
) -> list[Recommendation]:
    kinds, run = {problem.kind for problem in problems}, log.run
    advice = _for_outliers(log) if "outlier" in kinds or run.culprit else _for_learning(log, learning, kinds)
    # Client-level privacy covers only some strategies, and chooses the best of them by itself.
    may_switch = run.settings.get("privacy.unit") != "client" and log.rounds > run.experiment.warmup.rounds
    if may_switch and (problem := _weight_problem(measured)):
        advice += _for_strategy(measured, log, problem, learning)
    return advice + _for_waiting(measured, log) + _for_transfer(log)


def recommend_for_trace(measured: Participation) -> list[Recommendation]:
    problem = _weight_problem(measured)
    return [_use_auto(problem)] if problem else []


def _for_outliers(log: RunLog) -> list[Recommendation]:
    strategy = log.run.experiment.strategy
    if strategy.screen or log.updates.first_set_aside:
        return []
    reason = "Such a client is then set aside before its update reaches the model. Start a new run with it."
    return [Recommendation("Screen the updates", reason, "strategy", {"screen": True})]


def _for_learning(log: RunLog, learning: Learning, kinds: set[str]) -> list[Recommendation]:
    if "overfits" in kinds:
        reason = "The run then saves the model with the lowest test loss as best.safetensors."
        return [Recommendation("Keep the best model", reason, "evaluation", {"keep_best": "averaged_loss"})]
    # Clients that were absent or left out explain a model that got worse better than the step size does.
    absences = kinds & {"no-updates", "biased", "starved", "incomplete"}
    if learning.step is None or "no-updates" in kinds or (learning.status == "worse" and absences):
        return []
    if learning.step == "smaller" and log.run.settings.get("privacy.unit") == "client":
        reason = (
            "The noise on each step is in proportion to the clip, whatever the learning rate. If the model "
            "then learns too slowly, the run needs more clients or a larger privacy.epsilon."
        )
        clip = _rounded((log.run.privacy or {}).get("clip", 1.0) / 10)
        return [Recommendation("Lower the clip", reason, "privacy", {"clip": clip})]
    advice = [_change_step(log, larger=learning.step == "larger", far=learning.status != "slow")]
    if learning.step == "smaller" and not log.updates.has_norms and not _is_private(log):
        reason = (
            "One client with data on another scale has the same effect, and this ledger has no norms that "
            "would show it. A new run names such a client and sets it aside."
        )
        screen = Recommendation("Screen the updates", reason, "strategy", {"screen": True})
        usual = log.run.experiment.local.lr <= USUAL_LR[log.run.experiment.local.optimizer][1]
        advice.insert(0 if usual else 1, screen)
    return advice


def _is_private(log: RunLog) -> bool:
    return log.run.secure_aggregation or "privacy.unit" in log.run.settings


def _change_step(log: RunLog, *, larger: bool, far: bool) -> Recommendation:
    experiment = log.run.experiment
    (low, high), table, key, lr = USUAL_LR[experiment.local.optimizer], "local", "lr", experiment.local.lr
    server_lr = (experiment.strategy.model_extra or {}).get("server_lr")
    if experiment.warmup.lr and log.rounds <= experiment.warmup.rounds:
        table, lr = "warmup", experiment.warmup.lr
    elif isinstance(server_lr, int | float) and low <= lr <= high:
        table, key, lr, (low, high) = "strategy", "server_lr", server_lr, (1e-3, math.inf)
    if not larger:
        reason = "Too large a step is the usual cause of such a loss."
        return Recommendation("Lower the learning rate", reason, table, {key: _rounded(min(lr / 10, high))})
    reason = "The loss hardly moves."
    if log.run.privacy:
        reason += " If that does not help, the noise of privacy drowns the updates."
    elif far:
        reason += " If that does not help, check the task's labels and loss."
    raised = max(lr * (10 if far else 3), low)
    return Recommendation("Raise the learning rate", reason, table, {key: _rounded(raised)})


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
    if measured.skewed and measured.bias.found is None and not measured.counts.all_take_part:
        return "the model favours the clients that are online most"
    return None


def _for_strategy(
    measured: Participation, log: RunLog, problem: str, learning: Learning
) -> list[Recommendation]:
    rule, experiment, period = measured.rule, log.run.experiment, measured.rule.period
    factor = rule.traits.amplification
    if rule.memory == 1:
        return _more_memory(measured, log, problem)
    if (rule.holds_model or factor > 1) and not measured.bias_among_counted.found:
        balanced = measured.normalised_imbalance.get(period or measured.cycle or 0, 0.0) < BALANCED
        if balanced and not _oscillates(log):
            return []
        if not balanced and measured.cycle and period and period % measured.cycle:
            return [_fit_period(measured, measured.cycle, period, experiment.clients.cohort)]
    advice = [_use_auto(problem)]
    if rule.name == "auto":
        reason = f"It had no room to remember the clients, so {problem}. It now needs far less memory."
        return [replace(advice[0], action="Train again with this version's auto", reason=reason)]
    if factor > 1 and not learning.step:
        lr = _rounded(experiment.local.lr * factor)
        reason = f"The learning rate was low because each window was amplified {factor:g} times."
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
    stand_ins = measured.rule.traits.stand_ins
    if stand_ins is None or stand_ins.copies >= ENOUGH_COHORT_MEANS:
        return []
    # A cohort's mean takes four bytes a parameter.
    needed = math.ceil(ENOUGH_COHORT_MEANS * log.run.metadata.get("parameters", 0) * 4 / 1e9)
    if not log.run.experiment.server.memory_budget_gb < needed <= MOST_GIGABYTES:
        return []
    reason = f"auto had room for only {stand_ins.copies} means of cohorts, so {problem}."
    action = f"Let auto use {needed:,} GB, if the server has them"
    return [Recommendation(action, reason, "server", {"memory_budget_gb": needed})]


def _for_waiting(measured: Participation, log: RunLog) -> list[Recommendation]:
    run, late = log.run, log.missed["deadline"] / max(log.asked, 1)
    server, cohort = run.experiment.server, run.roster.cohort
    slow = log.seconds.get("stragglers", 0.0)
    if late > LATE_SHARE:
        reason = f"{late:.0%} of the replies came too late, and slow clients are left out of the model."
        return [
            Recommendation("Wait longer for replies", reason, "server", {"deadline": 2 * server.deadline})
        ]
    if slow <= max(log.elapsed / 2, SLOW_ROUND_SECONDS * log.rounds) or server.buffer or _is_private(log):
        return []
    reason = f"Waiting for the slowest took {slow / log.elapsed:.0%} of the time."
    takes_late_updates = log.updates.has_late_updates or measured.rule.name == "auto"
    can_buffer = takes_late_updates and server.late_updates is not False
    if can_buffer and measured.rule.memory and cohort > 1 and not server.over_select:
        reason += " With a buffer the others keep working, and a slow client's update still counts."
        buffer = max(math.ceil(cohort / 4), server.min_replies)
        return [Recommendation("Use buffered rounds", reason, "server", {"buffer": buffer})]
    spare = min(math.ceil(cohort / 4), int(measured.counts.online.sum() / measured.counts.rounds) - cohort)
    if spare <= server.over_select:
        return []
    reason += " Slow clients will then be counted less often, so diagnose again."
    return [Recommendation("Ask a few spare clients", reason, "server", {"over_select": spare})]


def _for_transfer(log: RunLog) -> list[Recommendation]:
    run, seconds = log.run, log.seconds
    # Masked updates do not compress.
    transfer = seconds.get("download", 0.0) + (0.0 if run.secure_aggregation else seconds.get("upload", 0.0))
    working = sum(seconds.values()) - seconds.get("wait", 0.0)
    small = 0 < log.bytes < SMALL_MESSAGE_BYTES * log.asked
    if run.simulated or run.settings.get("server.compression") or small:
        return []
    if transfer <= max(working / 2, SLOW_TRANSFER_SECONDS * log.rounds):
        return []
    reason = f"Sending models and updates took {transfer / working:.0%} of the rounds' time."
    return [Recommendation("Compress the messages", reason, "server", {"compression": True})]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
