"""A run's saved models: as the task's own module, or evaluated."""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.local_work import batch_size
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import load_task
from fedtide.model_files import given_in_run, personal_tensors, stored_personal
from fedtide.runtime.evaluation import build_evaluator
from fedtide.runtime.initial_model import initial_model, saved_attributes, with_personal
from fedtide_client.data.batches import Examples, NoExamplesError
from fedtide_client.evaluation.evaluator import Evaluator
from fedtide_client.model.local_model import restore_model
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError, listing
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.storage.file_names import AGREEMENT, AVERAGED, BEST, MODEL
from fedtide_strategies.stages.aggregation import mean_metrics

log = logging.getLogger("fedtide")

_PREFIXES = {MODEL: "", AVERAGED: "averaged_", BEST: "best_"}


def model_path(run: Path, name: str) -> Path:
    if not (run / name).exists():
        remedy = " Set evaluation.keep_best to write one." if name == BEST else ""
        raise InputError(f"{run} has no {name}.{remedy}")
    return run / name


def load_model(
    run: Path, source: Task | SurveyedTask | None, name: str, client: str | None = None
) -> nn.Module:
    """With `client`, what that site was given takes the place of the file's tensors."""
    experiment = load_experiment(run)
    try:
        task = task_of(run, source or load_task(experiment).source)
    except InputError as error:
        raise InputError(f"{error} If the task has moved, use fedtide.load(RUN, task=...).") from None
    tensors = load_file(model_path(run, name))
    if experiment.save_frozen is False:
        tensors |= _read(run / name, experiment, task, ())[2]
    path = run / name
    if client is not None:
        path, personal = given_in_run(run, client)
        tensors |= load_file(path) | personal
    elif kept := stored_personal(run):
        log.warning(
            "Sites keep %s, so this model has the initial values. Name a client.", listing(kept["tensors"])
        )
    return restore_model(task, experiment.seed, tensors, saved_attributes(path)).eval()


def evaluate_models(
    run: Path, experiment: Experiment, task: Task, weights: dict[str, float | None], device: str
) -> dict[str, Any]:
    """The saved models' metrics, named as in the ledger. With `weights`, on those clients' held-out data.

    A weight of None stands for the client's number of training examples.
    """
    metrics: dict[str, Any] = {}
    for name in (name for name in _PREFIXES if (run / name).exists()):
        layout, model, frozen = _read(run / name, experiment, task, list(weights))
        evaluator = build_evaluator(experiment, task, layout, frozen, device)
        if weights:
            models = ((id, layout.join(model, frozen | personal_tensors(run, id))) for id in weights)
            found = _on_clients(evaluator, models, task, experiment.seed, weights)
        else:
            found = dict(evaluator.evaluate(layout.join(model, frozen)).metrics)
        metrics |= {_PREFIXES[name] + key: value for key, value in found.items() if np.isfinite(value)}
    if not metrics:
        raise InputError(f"{run} has no model yet, or there is no data to evaluate it on.")
    return metrics


def _on_clients(
    evaluator: Evaluator,
    models: Iterable[tuple[str, ModelState]],
    task: Task,
    seed: int,
    weights: dict[str, float | None],
) -> dict[str, Any]:
    found, shares = [], []
    for id, model in models:
        with suppress(NoExamplesError):
            found.append(evaluator.evaluate(model, id).metrics)
            shares.append(
                Examples.of_client(task, seed, id).count if (weight := weights[id]) is None else weight
            )
    return mean_metrics(found, shares)


def _read(
    path: Path, experiment: Experiment, task: Task, clients: Sequence[str]
) -> tuple[Layout, ModelState, dict[str, Tensor]]:
    base = experiment.start_from if experiment.save_frozen is False else None
    task = with_personal(task, experiment.local.personal)
    return initial_model(
        task, experiment.seed, str(path), clients=clients, batch_size=batch_size(experiment), base=base
    )


def task_of(run: Path, source: Task | SurveyedTask) -> Task:
    return source if isinstance(source, Task) else source.build(json.loads((run / AGREEMENT).read_bytes()))
