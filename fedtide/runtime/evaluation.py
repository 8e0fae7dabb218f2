"""How a run is evaluated, and by what its best model is chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message
from torch import Tensor

from fedtide.experiment.local_work import batch_size
from fedtide.experiment.schema import Experiment
from fedtide_client.evaluation.evaluator import Evaluator
from fedtide_client.model.local_model import ModelConfig
from fedtide_client.task import Json, Task
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.clients.roster import Roster
from fedtide_server.loop import Loop
from fedtide_server.monitoring.best import Best
from fedtide_server.monitoring.client_evaluation import Answers, ClientEvaluation, digest_of
from fedtide_server.storage.file_names import METADATA
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory


def build_evaluator(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Evaluator:
    config = ModelConfig(task, experiment.seed, device, frozen, layout, batch_size(experiment))
    return Evaluator(config, experiment.evaluation.batch_size)


def server_evaluation(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Callable[[ModelState], Mapping[str, float]] | None:
    """What measures a model on the server's test data, if the task has any."""
    if not task.test_data:
        return None
    evaluator = build_evaluator(experiment, task, layout, frozen, device)
    return lambda model: evaluator.evaluate(model).metrics


def client_evaluation(loop: Loop) -> ClientEvaluation:
    def singly(number: int, requests: Sequence[Message]) -> Answers:
        return loop.strategy.client_metrics(loop.grid.gather(requests, loop.config.deadline))

    collect = loop.secure.evaluate if loop.secure else singly
    return ClientEvaluation(
        loop.strategy, loop.grid, loop.roster, collect, loop.snapshot.evaluations, in_sums=bool(loop.secure)
    )


def default_keep_best(experiment: Experiment, agreement: Json | None) -> str | None:
    """The table task's default metric. It is read from the agreement, so a resume cannot change it."""
    return agreement.get("keep_best") if agreement and experiment.task.name == "table" else None


def best_tracker(
    experiment: Experiment, task: Task, first: Mapping[str, float] | None, keep_best: str | None
) -> Best | None:
    evaluation = experiment.evaluation
    if not (evaluation.keep_best or evaluation.stop_after):
        return Best(keep_best, "lower") if keep_best else None
    if not (task.test_data or task.client_test_data):
        raise InputError("evaluation.keep_best and stop_after need the task's test_data or client_test_data.")
    best = Best.of(evaluation.keep_best or "averaged_loss", evaluation.better)
    if first:
        best.check({**first, **{f"averaged_{name}": value for name, value in first.items()}})
    elif not best.metric.removeprefix("averaged_").startswith(tuple(f"{name}_" for name in task.metrics)):
        names = "loss", "accuracy", *task.metrics  # The entries of a metric that is a dict are not known yet.
        best.check([*names, *(f"averaged_{name}" for name in names)])
    return best


def best_so_far(best: Best | None, checkpoint: Checkpoint | None, judges: Roster | None) -> Best | None:
    """A resumed run keeps its best model, unless it now judges by something else.

    `judges` are the checkpoint's clients, if it is they who evaluate.
    """
    if not (best and checkpoint and checkpoint.best):
        return best
    earlier = Best.stored(checkpoint.best)
    if judges and earlier.sites is None and math.isclose(earlier.coverage, 1):
        earlier = replace(earlier, sites=digest_of(judges.target, np.flatnonzero(judges.target).tolist()))
    return earlier if (earlier.metric, earlier.better) == (best.metric, best.better) else best


def first_metrics(first: Mapping[str, float] | None, resumed: RunDirectory | None) -> dict[str, Json]:
    """The evaluation before round 1, from which `diagnose` measures progress."""
    first = resumed.read_json(METADATA).get("first_metrics") if resumed else first
    finite = {name: value for name, value in (first or {}).items() if math.isfinite(value)}
    return {"first_metrics": finite} if finite else {}
