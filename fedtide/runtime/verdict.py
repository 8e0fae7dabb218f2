"""What an experiment's verdict holds it to."""

from pathlib import Path

from fedtide.experiment.schema import DEFAULT_STRATEGY, Experiment
from fedtide_client.task import Task
from fedtide_proto.messages.privacy import Terms
from fedtide_server.clients.roster import Roster
from fedtide_server.storage.file_names import LEDGER
from fedtide_server.verdict import Judge
from fedtide_strategies.stages.selection import SELECTIONS


def build_judge(experiment: Experiment, task: Task, terms: Terms, roster: Roster, run: Path) -> Judge:
    strategy = experiment.strategy
    strict = strategy.name == DEFAULT_STRATEGY and strategy.selection in SELECTIONS and not strategy.weighting
    turns = terms.turns if terms.unit == "example" else 0
    warmup = experiment.warmup.rounds + (experiment.local.lr_warmup or 0)
    # Noisy stand-ins count for what is left of them, which swings with every shift.
    swings = strict and (terms.unit != "example" or terms.secure_aggregation)
    return Judge(roster, run / LEDGER, strict, turns, _hidden_steps(experiment, task, terms), warmup, swings)


def _hidden_steps(experiment: Experiment, task: Task, terms: Terms) -> str:
    if not terms.unit or terms.tells("counts"):
        return ""
    cause, remedy = "[privacy] withholds its number of", 'add "counts" to privacy.disclose'
    if task.train:
        return f"{cause} steps, which the task's `train` decides. To have them checked, {remedy}"
    if experiment.local.epochs and experiment.local.batch_size != "full":
        return f"{cause} examples, which local.epochs adds to its weight. Set local.steps, or {remedy}"
    return ""
