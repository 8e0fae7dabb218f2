"""What follows for a site's results if `start_from` names a Fedtide run, whose model has seen the sites."""

import logging
import tomllib
from pathlib import Path
from typing import Any

from fedtide.experiment.schema import Experiment
from fedtide.model_files import shared_file
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_server.storage.file_names import EXPERIMENT, METADATA

log = logging.getLogger("fedtide")

_LONGEST_CHAIN = 100
"""Runs that were moved about could name each other."""


def earlier_experiment(start_from: str | None) -> dict[str, Any]:
    """Empty unless this is a run, or one of its model files."""
    path = Path(start_from or "")
    run = path if path.is_dir() else path.parent
    if not (start_from and (run / METADATA).exists() and (run / EXPERIMENT).exists()):
        return {}
    try:
        return tomllib.loads((run / EXPERIMENT).read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"start_from: cannot read {run / EXPERIMENT} ({error}). Restore it.") from None


def first_model(experiment: Experiment) -> str | None:
    """Training goes on from a run's last model, and a validation takes the one that sites were offered."""
    run = Path(experiment.start_from or "")
    is_validation = not experiment.rounds and (run / shared_file(run)).exists()
    return str(run / shared_file(run)) if is_validation else experiment.start_from


def before_any_run(start_from: str | None) -> str | None:
    """The pretrained weights from which a site could have started by itself, if there are any."""
    for _ in range(_LONGEST_CHAIN):
        if not (earlier := earlier_experiment(start_from)):
            return start_from if start_from and Path(start_from).exists() else None
        start_from = earlier.get("start_from")
    return None


def check_held_out(experiment: Experiment, task: Task) -> None:
    """Rows that the model was trained on must not pass for held-out ones."""
    earlier, options = earlier_experiment(experiment.start_from), experiment.task.model_extra or {}
    clients, before = earlier.get("clients", {}), earlier.get("task", {})
    ids = clients.get("names") or map(str, range(clients.get("count", 0)))
    if options.get("test_file") or set(experiment.clients.ids).isdisjoint(ids):
        return
    is_table = experiment.task.name == "table"
    then = before.get("holdout", 0.2 if is_table and "test_file" not in before else 0)
    now = options.get("holdout", 0.2 if is_table else 0)
    if not task.client_test_data or (now and not then):
        if task.client_test_data or not experiment.rounds:
            log.warning("The model of start_from may have been trained on the rows that now score it.")
        return
    changed = {"seed": earlier["seed"]} if earlier["seed"] != experiment.seed else {}
    changed |= {"task.holdout": then} if now > then else {}
    if before.get("group_column") != options.get("group_column"):
        changed["task.group_column"] = before.get("group_column", "nothing")
    for key, value in changed.items():
        problem = (
            f"With another {key}, the sites hold out rows that the model of start_from was trained on, which "
            f"flatters it. Set {key} to {value}, as in that run."
        )
        if not experiment.rounds:
            raise InputError(problem)
        log.warning("%s", problem)
