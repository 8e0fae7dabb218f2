"""What a run starts or resumes from. Finding that changes nothing in its directory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedtide.experiment.local_work import batch_size, check_own_loop
from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import PrivacyPlan, terms_of
from fedtide.experiment.schema import Experiment
from fedtide.runtime.agreement import reach_agreement
from fedtide.runtime.backends import Backend
from fedtide.runtime.earlier_run import check_held_out, first_model
from fedtide.runtime.evaluation import server_evaluation
from fedtide.runtime.initial_model import initial_model, loading_once, resumed, with_personal
from fedtide.runtime.memory_estimate import check_module, check_run
from fedtide_client.privacy.buffers import check_buffers, check_no_statistics
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.setup import digest
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.wire.limits import SECURE_COHORT
from fedtide_server.ledger.private import Spending
from fedtide_server.roster.membership import restore_members
from fedtide_server.storage.control import read_roster_changes
from fedtide_server.storage.file_names import AGREEMENT
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.algorithm import Algorithm

LARGE_PARAMETERS = 4_000_000
"""A larger model is changed in place, and so is evaluated and saved between rounds, not beside them."""


@dataclass(frozen=True)
class Start:
    experiment: Experiment
    checkpoint: Checkpoint | None
    snapshot: Snapshot
    settings: dict[str, Any]
    """The keys that decide the result, as they are now."""
    privacy: PrivacyPlan
    spending: Spending | None
    task: Task
    agreement: Json | None
    layout: Layout
    frozen: Mapping[str, Tensor]
    algorithm: Algorithm
    evaluate: Callable[[ModelState], Mapping[str, float]] | None
    first_metrics: Mapping[str, float] | None
    """Of the untrained model, on the server's test data."""

    @property
    def terms(self) -> Terms:
        return self.privacy.terms

    @property
    def is_large(self) -> bool:
        return _is_large(self.layout, self.algorithm)


def _is_large(layout: Layout, algorithm: Algorithm) -> bool:
    """Against attackers, the clients' stand-ins are one table, which a round would otherwise have to copy."""
    rows = algorithm.recipe.vectors(algorithm.clients) if algorithm.recipe.attackers else 0
    return max(1, rows) * layout.size("parameters") > LARGE_PARAMETERS


def find_start(prepared: Prepared, directory: RunDirectory, backend: Backend, device: str) -> Start:
    """It brings the backend's roster up to any checkpoint, and surveys the clients if the task needs that."""
    experiment, roster = prepared.experiment, backend.roster
    checkpoint = _checkpoint(prepared, directory)
    spent = checkpoint.snapshot.privacy if checkpoint else {}
    privacy = PrivacyPlan.of(experiment, spent)
    spending = privacy.spending(spent, compression=bool(experiment.server.compression))
    if checkpoint:
        restore_members(roster, checkpoint.snapshot.membership)
        roster.restore(checkpoint.snapshot.examples, checkpoint.snapshot.connected, backend.grid.clock())
    _check_cohort(experiment, backend, directory, checkpoint)
    # An agreement for evaluation alone does not do for training.
    agreed = bool(checkpoint and (checkpoint.snapshot.state.round or not experiment.rounds))
    task, agreement = _task(prepared, backend, directory, resumed=agreed)
    directory.check_present()  # A survey can take days.
    check_own_loop(experiment, prepared.algorithm.recipe.needs, task)
    check_held_out(experiment, task)
    task = loading_once(with_personal(task, experiment.local.personal))
    layout, model, frozen = _model(experiment, task, backend, checkpoint)
    algorithm = privacy.applied_to(within_budget(prepared.algorithm, layout, experiment))
    in_place = _is_large(layout, algorithm) and layout.dtype != torch.float64
    algorithm = replace(algorithm, in_place=in_place)
    check_run(algorithm, model, frozen, simulated=backend.in_process)
    settings = prepared.settings | ({"frozen": digest(frozen)} if experiment.save_frozen is False else {})
    if checkpoint:
        snapshot, frozen = _resumed(checkpoint, layout, frozen, directory)
    else:
        examples, connected, guarantee = (
            roster.examples.copy(),
            roster.connected.copy(),
            spending and spending.state,
        )
        snapshot = Snapshot(
            algorithm.init(model), examples, connected, 0.0, settings, privacy=guarantee or {}
        )
    evaluate = server_evaluation(experiment, task, layout, frozen, device)
    # Evaluating now also stops the run for missing or invalid test data before it has taken hours.
    first = evaluate(model) if evaluate else None
    return Start(
        experiment=experiment,
        checkpoint=checkpoint,
        snapshot=snapshot,
        settings=settings,
        privacy=privacy,
        spending=spending,
        task=task,
        agreement=agreement,
        layout=layout,
        frozen=frozen,
        algorithm=algorithm,
        evaluate=evaluate,
        first_metrics=first,
    )


def _model(
    experiment: Experiment, task: Task, backend: Backend, checkpoint: Checkpoint | None
) -> tuple[Layout, ModelState, dict[str, Tensor]]:
    private = bool(terms_of(experiment).unit)
    # They may then be personal. A client refuses to send any that are not.
    keeps_statistics = task.personal and terms_of(experiment).unit == "client"
    layout, model, frozen = initial_model(
        task,
        experiment.seed,
        None if checkpoint else first_model(experiment),
        clients=backend.roster.ids if backend.in_process and not private else (),
        batch_size=batch_size(experiment),
        stored=checkpoint.layout if checkpoint else None,
        base=experiment.start_from if checkpoint and experiment.save_frozen is False else None,
        check=_check_private_module if private and not keeps_statistics else check_module,
    )
    if private:
        check_buffers(layout)
    return layout, model, frozen


def _resumed(
    checkpoint: Checkpoint, layout: Layout, built: dict[str, Tensor], directory: RunDirectory
) -> tuple[Snapshot, dict[str, Tensor]]:
    """A run that saves no frozen tensors has their digest, and takes those that the task has `built`."""
    stored = checkpoint.snapshot.settings.get("frozen")
    snapshot, frozen = resumed(
        checkpoint, layout, directory.frozen() if stored is None else built, directory.path
    )
    if stored is not None and digest(frozen) != stored:
        raise InputError(
            f"The frozen tensors of the task's model have changed since {directory.path} began, and with "
            "save_frozen = false the run has no copy. Restore the pretrained weights."
        )
    return snapshot, frozen


def _check_cohort(
    experiment: Experiment, backend: Backend, directory: RunDirectory, checkpoint: Checkpoint | None
) -> None:
    cohort, size = experiment.clients.cohort, len(backend.roster.ids)
    if terms_of(experiment).secure_aggregation and not backend.in_process and cohort > SECURE_COHORT:
        raise InputError(f"A secure sum takes at most {SECURE_COHORT} clients. Lower clients.per_round.")
    applied = checkpoint and checkpoint.snapshot.membership.get("applied")
    if cohort > size and not (applied or read_roster_changes(directory.path)):
        raise InputError(f"clients.per_round = {cohort} is above the count of {size} clients. Lower it.")


def _check_private_module(module: torch.nn.Module) -> None:
    check_module(module)
    check_no_statistics(module)


def _checkpoint(prepared: Prepared, directory: RunDirectory) -> Checkpoint | None:
    if checkpoint := directory.checkpoint():
        prepared.check_same_as(
            {key: value for key, value in checkpoint.snapshot.settings.items() if key != "frozen"},
            directory.path,
        )
        if (done := checkpoint.snapshot.state.round) > prepared.experiment.rounds:
            raise InputError(f"The run has done {done} rounds. Set `rounds` to at least that.")
    return checkpoint


def _task(
    prepared: Prepared, backend: Backend, directory: RunDirectory, *, resumed: bool
) -> tuple[Task, Json | None]:
    source = prepared.task.source
    if not isinstance(source, SurveyedTask):
        return source, None
    agreement = (
        directory.read_json(AGREEMENT) if resumed else reach_agreement(prepared, source, backend, directory)
    )
    return source.build(agreement), agreement
