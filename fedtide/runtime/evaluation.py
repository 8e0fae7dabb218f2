"""How a run is evaluated, and by what its best model is chosen."""

import logging
from collections.abc import Callable, Mapping

from torch import Tensor

from fedtide.experiment.local_work import batch_size
from fedtide.experiment.schema import Experiment
from fedtide_client.evaluation.evaluator import Evaluator
from fedtide_client.model.local_model import ModelConfig
from fedtide_client.task import Json, Task
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.best import Best

log = logging.getLogger("fedtide")


def build_evaluator(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Evaluator:
    precision = experiment.local.precision or "float32"
    config = ModelConfig(
        task, experiment.seed, device, frozen, layout.whole, batch_size(experiment), precision
    )
    return Evaluator(config, experiment.evaluation.batch_size)


def server_evaluation(
    experiment: Experiment, task: Task, layout: Layout, frozen: Mapping[str, Tensor], device: str
) -> Callable[[ModelState], Mapping[str, float]] | None:
    """What measures a model on the server's test data, if the task has any.

    A model with personal layers is whole only at a site, so the clients evaluate it if they can.
    """
    if not task.test_data or (experiment.local.personal and task.client_test_data):
        return None
    if experiment.local.personal:
        log.warning(
            "The server has only the initial values of local.personal, so its metrics say little. Give the "
            "clients held-out data, with task.holdout or `client_test_data`."
        )
    evaluator = build_evaluator(experiment, task, layout, frozen, device)
    return lambda model: evaluator.evaluate(layout.join(model, frozen)).metrics


def best_so_far(
    experiment: Experiment, task: Task, first: Mapping[str, float] | None, keep_best: str | None, stored: Json
) -> Best | None:
    """A resumed run keeps the best model that it has `stored`, unless it now judges by something else."""
    if experiment.evaluation.keep_best or experiment.evaluation.stop_after:
        best = _checked_best(experiment, task, first)
    elif keep_best:
        best = Best(keep_best, "lower")
    else:
        return None
    same = (stored.get("metric"), stored.get("better")) == (best.metric, best.better)
    return Best.stored(stored) if same else best


def _checked_best(experiment: Experiment, task: Task, first: Mapping[str, float] | None) -> Best:
    if not (task.test_data or task.client_test_data):
        raise InputError("evaluation.keep_best and stop_after need the task's test_data or client_test_data.")
    best = Best.of(experiment.evaluation.keep_best or "averaged_loss", experiment.evaluation.better)
    if first:
        best.check({**first, **{f"averaged_{name}": value for name, value in first.items()}})
    elif not best.metric.removeprefix("averaged_").startswith(tuple(f"{name}_" for name in task.metrics)):
        names = "loss", "accuracy", *task.metrics  # The entries of a metric that is a dict are not known yet.
        best.check([*names, *(f"averaged_{name}" for name in names)])
    return best
