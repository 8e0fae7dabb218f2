"""How a run is evaluated on the server, and by what its best model is chosen."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from fedtide.experiment.local_work import batch_size
from fedtide.experiment.schema import Experiment
from fedtide_client.evaluation import Evaluator
from fedtide_client.task import Json, Task
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.monitoring.best import Best
from fedtide_server.storage.file_names import METADATA
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory


def build_evaluator(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Evaluator:
    return Evaluator(
        task,
        seed=experiment.seed,
        device=device,
        frozen=frozen,
        layout=layout,
        training_batch_size=batch_size(experiment),
        batch_size=experiment.evaluation.batch_size,
    )


def server_evaluation(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Callable[[ModelState], Mapping[str, float]] | None:
    """What measures a model on the server's test data, if the task has any."""
    if not task.test_data:
        return None
    evaluator = build_evaluator(experiment, task, layout, frozen, device)
    return lambda model: evaluator.evaluate(model).metrics


def default_keep_best(experiment: Experiment, agreement: Json | None) -> str | None:
    """The table task's default metric. It is read from the agreement, so a resume cannot change it."""
    return agreement.get("keep_best") if agreement and experiment.task.name == "table" else None


def best_tracker(
    experiment: Experiment, task: Task, first: Mapping[str, float] | None, keep_best: str | None
) -> Best | None:
    evaluation = experiment.evaluation
    if not (evaluation.keep_best or evaluation.stop_after):
        return Best(keep_best, "lower", equal_coverage=True) if keep_best else None
    if not (task.test_data or task.client_test_data):
        raise InputError("evaluation.keep_best and stop_after need the task's test_data or client_test_data.")
    best = Best.of(evaluation.keep_best or "averaged_loss", evaluation.better)
    if first:
        best.check({**first, **{f"averaged_{name}": value for name, value in first.items()}})
    return best


def best_so_far(best: Best | None, checkpoint: Checkpoint | None) -> Best | None:
    """A resumed run keeps its best model, unless it now judges by something else."""
    if not (best and checkpoint and checkpoint.best):
        return best
    earlier = Best(**checkpoint.best)
    return earlier if (earlier.metric, earlier.better) == (best.metric, best.better) else best


def first_metrics(first: Mapping[str, float] | None, resumed: RunDirectory | None) -> dict[str, Json]:
    """The evaluation before round 1, from which `diagnose` measures progress."""
    first = resumed.read_json(METADATA).get("first_metrics") if resumed else first
    finite = {name: value for name, value in (first or {}).items() if math.isfinite(value)}
    return {"first_metrics": finite} if finite else {}
