"""The changes of settings that would help a run. A healthy run gets none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tomli_w

from fedtide.analysis.diagnosis.learning import USUAL_LR, Learning
from fedtide.analysis.diagnosis.problems import HARMS, Problem
from fedtide.analysis.diagnosis.shares import Shares
from fedtide.analysis.participation import Participation
from fedtide.analysis.run_log import RunLog
from fedtide_strategies.stages.cohorts import FEW_CLIENTS

BALANCED = 0.1
"""A window whose imbalance is below this is balanced enough."""
FEWEST_WINDOWS = 10
"""A window that leaves the run fewer costs more than its balance gains."""
MOST_GIGABYTES = 256
FEW_COPIES, ENOUGH_COPIES = 12, 24
"""Of the model, for the memory of `auto`. It needs one more for each client that it remembers by itself."""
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
    measured: Participation, shares: Shares, log: RunLog, learning: Learning, problems: Sequence[Problem]
) -> list[Recommendation]:
    kinds, run = {problem.kind for problem in problems}, log.run
    advice = _for_outliers(log) if "outlier" in kinds or run.culprit else _for_learning(log, learning, kinds)
    # Client-level privacy covers only some strategies, and chooses the best of them by itself.
    may_switch = run.settings.get("privacy.unit") != "client" and log.rounds > run.experiment.warmup.rounds
    if may_switch and (problem := _weight_problem(measured, shares)):
        advice += _for_strategy(measured, shares, log, problem, learning)
    elif log.has_hidden_steps and "privacy.unit" not in run.settings:
        advice.append(_use_auto("the clients with more examples weigh more"))
    if kinds.intersection(HARMS) and not learning.failed:
        advice += _for_harm(log)
    return advice + _for_waiting(measured, log) + _for_transfer(log)


def recommend_for_trace(measured: Participation, shares: Shares) -> list[Recommendation]:
    problem = _weight_problem(measured, shares)
    return [_use_auto(problem)] if problem else []


def _for_harm(log: RunLog) -> list[Recommendation]:
    if log.run.experiment.task.name != "table" or log.run.settings.get("task.site_intercept"):
        return []
    reason = "Sites often differ in how common the outcome is, which one shared intercept cannot fit."
    return [Recommendation("Give each site its own intercept", reason, "task", {"site_intercept": True})]


def _for_outliers(log: RunLog) -> list[Recommendation]:
    if log.run.screens or log.updates.first_set_aside:
        return []
    reason = "Such a client is then set aside before its update reaches the model. Start a new run with it."
    return [Recommendation("Screen the updates", reason, "strategy", {"screen": True})]


def _for_learning(log: RunLog, learning: Learning, kinds: set[str]) -> list[Recommendation]:
    if "overfits" in kinds:
        reason = "The run then saves the model with the lowest test loss as best.safetensors."
        return [Recommendation("Keep the best model", reason, "evaluation", {"keep_best": "averaged_loss"})]
    # Clients that were absent or left out explain a model that got worse better than the step size does.
    absences = kinds & {"no-updates", "no-steps", "biased", "cycle", "starved", "incomplete", "data"}
    if learning.step is None or "no-updates" in kinds or (learning.status == "worse" and absences):
        return []
    if learning.step == "smaller" and log.run.settings.get("privacy.unit") == "client":
        return [_lower_noise(log)]
    advice = [_change_step(log, larger=learning.step == "larger", far=learning.status != "slow")]
    if learning.step == "smaller" and not log.updates.has_norms and not log.run.is_private:
        reason = (
            "One client with data on another scale has the same effect, and this ledger has no norms that "
            "would show it. A new run names such a client and sets it aside."
        )
        screen = Recommendation("Screen the updates", reason, "strategy", {"screen": True})
        usual = log.run.experiment.local.lr <= USUAL_LR[log.run.experiment.local.optimizer][1]
        advice.insert(0 if usual else 1, screen)
    return advice


def _lower_noise(log: RunLog) -> Recommendation:
    limit = "If the model then learns too slowly, the run needs more clients or a larger privacy.epsilon."
    if isinstance(clip := log.run.settings.get("privacy.clip"), int | float):
        reason = f"The noise on each step is in proportion to the clip, whatever the learning rate. {limit}"
        return Recommendation("Lower the clip", reason, "privacy", {"clip": _rounded(clip / 10)})
    reason = (
        f'Under clip = "auto", the noise follows the size of the updates, and so the learning rate. {limit}'
    )
    return replace(_change_step(log, larger=False, far=True), reason=reason)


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


def _weight_problem(measured: Participation, shares: Shares) -> str | None:
    """What is wrong with the weights that a better strategy would fix."""
    favours = "the model favours the clients that"
    if shares.by_steps:
        return f"{favours} take more local steps"
    if shares.by_absence and shares.shortfall:
        return f"{shares.shortfall:.0%} of the objective is not made up for"
    if shares.by_absence:
        return f"{measured.misplaced:.0%} of the weight goes to the wrong clients"
    if shares.shortfall is not None and measured.method.traits.memory:
        return None
    if measured.follows_cycle:
        return f"{favours} are online, in a cycle of {measured.cycle:,} rounds"
    if measured.uneven_interval:
        return f"{favours} are online, for at least {measured.uneven_interval:,} rounds"
    if measured.skewed and shares.biased is None and not measured.counts.all_take_part:
        return f"{favours} are online most"
    return None


def _for_strategy(
    measured: Participation, shares: Shares, log: RunLog, problem: str, learning: Learning
) -> list[Recommendation]:
    traits, experiment, period = measured.method.traits, log.run.experiment, measured.method.period
    factor = traits.amplification
    if traits.stand_ins:
        return _more_memory(traits.stand_ins, log, problem)
    if traits.memory == 1 and not (shares.by_steps or (shares.by_absence and shares.shortfall)):
        return []
    if (traits.holds or factor > 1) and not (measured.bias_among_counted.found or shares.by_steps):
        balanced = measured.normalised_imbalance.get(period or measured.cycle or 0, 0.0) < BALANCED
        if balanced and not (shares.by_absence or _oscillates(log)):
            return []
        if not balanced and measured.cycle and period and period % measured.cycle:
            fitting = measured.cycle * math.ceil(
                len(measured.ids) / experiment.clients.cohort / measured.cycle
            )
            if fitting * FEWEST_WINDOWS <= experiment.rounds:
                return [_fit_period(period, fitting)]
    advice = [_use_auto(problem, log.run.method.get("attackers", 0))]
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


def _use_auto(problem: str, attackers: int = 0) -> Recommendation:
    """The advice replaces the table, and must not take a defence away with it."""
    values = {"name": "auto"} | ({"attackers": attackers} if attackers else {})
    reason = f"Without it, {problem}. auto evens out turns and steps, and stands in for absent clients."
    return Recommendation("Use the auto strategy", reason, "strategy", values)


def _fit_period(period: int, fitting: int) -> Recommendation:
    reason = f"A window of {period:,} rounds is not a whole number of cycles, so it favours some clients."
    return Recommendation("Fit the window to the cycle", reason, "strategy", {"period": fitting})


def _more_memory(stand_ins: dict[str, int], log: RunLog, problem: str) -> list[Recommendation]:
    run, copies = log.run, stand_ins["copies"]
    # A secure sum leaves only sums to remember, whatever the budget.
    each = not (stand_ins["few_clients"] or run.secure_aggregation)
    if not each and copies >= FEW_COPIES:
        return []
    wanted = ENOUGH_COPIES + (run.roster.size if each and run.roster.size <= FEW_CLIENTS else 0)
    needed = math.ceil(wanted * run.metadata.get("parameters", 0) * 4 / 1e9)  # Four bytes a parameter.
    if not run.experiment.server.memory_budget_gb < needed <= MOST_GIGABYTES:
        return []
    reason = f"auto had room for only {copies} sums of updates, so {problem}. Start a new run with it."
    action = f"Let auto use {needed:,} GB, if the server has them"
    return [Recommendation(action, reason, "server", {"memory_budget_gb": needed})]


def _for_waiting(measured: Participation, log: RunLog) -> list[Recommendation]:
    run, late = log.run, log.missed["deadline"] / max(log.asked, 1)
    server, cohort = run.experiment.server, run.cohort
    slow = log.seconds.get("stragglers", 0.0)
    if late > LATE_SHARE:
        reason = f"{late:.0%} of the replies came too late, and slow clients are left out of the model."
        return [
            Recommendation("Wait longer for replies", reason, "server", {"deadline": 2 * server.deadline})
        ]
    if slow <= max(log.elapsed / 2, SLOW_ROUND_SECONDS * log.rounds) or server.buffer or log.run.is_private:
        return []
    reason = f"Waiting for the slowest took {slow / log.elapsed:.0%} of the time."
    takes_late_updates = log.updates.has_late_updates or bool(measured.method.traits.stand_ins)
    can_buffer = takes_late_updates and server.late_updates is not False
    if can_buffer and measured.method.traits.memory and cohort > 1 and not server.over_select:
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
