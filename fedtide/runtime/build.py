"""Builds the round loop for an experiment, from its start or from a checkpoint."""

import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import tomli_w
import torch

from fedtide.experiment.local_work import batch_size, check_own_loop
from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import PrivacyPlan
from fedtide.experiment.schema import Experiment
from fedtide.runtime.agreement import reach_agreement
from fedtide.runtime.backends import Backend
from fedtide.runtime.evaluation import (
    best_so_far,
    best_tracker,
    client_evaluation,
    default_keep_best,
    first_metrics,
    server_evaluation,
)
from fedtide.runtime.initial_model import initial_model, loading_once, resumed
from fedtide.runtime.memory_estimate import check_module, check_run
from fedtide.runtime.verdict import build_judge
from fedtide_client.privacy.buffers import check_buffers, check_no_statistics
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.compression import CompressedFormat
from fedtide_proto.messages.setup import Setup, digest, seal
from fedtide_proto.messages.training import NativeFormat
from fedtide_proto.spool import Spool
from fedtide_proto.wire.limits import SECURE_COHORT
from fedtide_server.clients.late_updates import LateConfig, LateUpdates
from fedtide_server.clients.membership import Membership
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.loop import Callback, Loop, LoopConfig
from fedtide_server.monitoring.record import RoundRecord
from fedtide_server.monitoring.recorder import Observer, Recorder, RecorderConfig
from fedtide_server.monitoring.status import Control
from fedtide_server.privacy.secure_rounds import SecureRounds, SimulatedSums, masked_bytes
from fedtide_server.probes.prober import ProbeConfig, Prober
from fedtide_server.storage.control import read_roster_changes
from fedtide_server.storage.file_names import AGREEMENT, EXPERIMENT
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.state import State

LARGE_PARAMETERS = 4_000_000
"""A larger model is changed in place, and so is evaluated and saved between rounds, not beside them."""
STALENESS = 10
"""The default of server.max_staleness, in multiples of the rounds that an average client's work takes."""
SHORTEST_PROBE_DEADLINE = 60.0
"""A probe takes several times as long as a round of training, so a tight server.deadline would not do."""


def build_loop(
    prepared: Prepared,
    directory: RunDirectory,
    backend: Backend,
    device: str,
    observers: Sequence[Observer],
    control: Control,
) -> Loop:
    """Everything that can fail on bad input comes before the directory is changed."""
    experiment, roster, grid = prepared.experiment, backend.roster, backend.grid
    checkpoint, settings = _checkpoint(prepared, directory), prepared.settings
    spent = checkpoint.snapshot.privacy if checkpoint else {}
    privacy = PrivacyPlan.of(experiment, spent)
    terms, releases = privacy.terms, privacy.releases(spent, compression=bool(experiment.server.compression))
    membership = Membership(
        directory.path, roster, grid, checkpoint.snapshot.membership if checkpoint else {}
    )
    _check_cohort(experiment, backend, directory, secure=terms.secure_aggregation)
    if checkpoint:
        roster.restore(checkpoint.snapshot.examples, checkpoint.snapshot.connected, grid.clock())
    task, agreement = _task(prepared, backend, directory if checkpoint else None)
    directory.check_present()  # A survey can take days.
    saves_frozen = experiment.save_frozen is not False
    check_own_loop(experiment, prepared.algorithm.recipe.needs, task)
    task, sizes = loading_once(task), (batch_size(experiment), experiment.evaluation.batch_size)
    layout, model, frozen = initial_model(
        task,
        experiment.seed,
        None if checkpoint else experiment.start_from,
        clients=roster.ids if backend.in_process and not terms.unit else (),
        batch_size=sizes[0],
        stored=checkpoint.layout if checkpoint else None,
        base=experiment.start_from if checkpoint and not saves_frozen else None,
        check=_check_private_module if terms.unit else check_module,
    )
    if terms.unit:
        check_buffers(layout)
    algorithm = privacy.applied_to(within_budget(prepared.algorithm, layout, experiment))
    large = layout.size("parameters") > LARGE_PARAMETERS
    algorithm = replace(algorithm, in_place=large and layout.dtype != torch.float64)
    check_run(algorithm, model, frozen, simulated=backend.in_process)
    settings |= {} if saves_frozen else {"frozen": digest(frozen)}
    if checkpoint:
        start, frozen = resumed(
            checkpoint, layout, directory.frozen() if saves_frozen else frozen, directory.path
        )
        if not saves_frozen and digest(frozen) != checkpoint.snapshot.settings["frozen"]:
            raise InputError(
                f"The frozen tensors of the task's model have changed since {directory.path} began, and with "
                "save_frozen = false the run has no copy. Restore the pretrained weights."
            )
    else:
        start = Snapshot(
            algorithm.init(model),
            roster.examples.copy(),
            roster.connected.copy(),
            0.0,
            settings,
            privacy=releases.state if releases else {},
        )

    evaluate = server_evaluation(experiment, task, layout, frozen, device)
    # Evaluating now also stops the run for missing or invalid test data before it has taken hours.
    first = evaluate(model) if evaluate else None
    divergence = DivergenceCheck(roster, layout, first["loss"] if first else None)
    keep_best = experiment.evaluation.keep_best or default_keep_best(experiment, agreement)
    best = best_tracker(experiment, task, first, keep_best)
    size = masked_bytes(model) if terms.secure_aggregation else sum(vector.nbytes for vector in model)
    grid.expect_model(size, Spool(directory.path))
    del model
    local, server = experiment.local, experiment.server
    setup = Setup(
        secrets.token_hex(8),
        experiment.seed,
        local.threads,
        local.engine,
        seal(prepared.task.for_clients),
        layout.describe(),
        agreement,
        bool(server.compression),
        digest(frozen),
        *sizes,
        vars(terms) if releases else {},
    )
    metadata = backend.open(task, setup, frozen) | {
        "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
        "objective": prepared.objective,
        "parameters": layout.size("parameters"),
        "remembers_clients": algorithm.recipe.remembers_clients,
        "method": {
            key: value for stage in algorithm.stages.values() for key, value in stage.traits().items()
        },
        **first_metrics(first, directory if checkpoint else None),
        **_fixed_roster(algorithm, start.state),
        **({"privacy": start.privacy} if releases else {}),
    }

    directory.begin(frozen if saves_frozen else None, checkpoint)
    directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()), private=experiment.may_hold_secrets)
    directory.write_metadata(metadata)
    if agreement is not None:
        directory.write_text(AGREEMENT, json.dumps(agreement, indent=2) + "\n")
    background = not (backend.in_process or large or releases)
    evaluation = experiment.evaluation
    background &= not evaluation.stop_after  # Rounds must not run ahead of the evaluation that ends them.
    recording = RecorderConfig(
        layout,
        frozen if saves_frozen else setup.frozen,
        evaluate,
        server.checkpoint_every,
        background,
        bool(keep_best),
        evaluation.stop_after,
    )
    observers = [*observers, releases.announce] if releases else observers
    recorder = Recorder(directory, recording, divergence, observers, grid.interrupt)
    recorder.best = best_so_far(best, checkpoint, None if evaluate else roster)
    if checkpoint:
        recorder.metrics = checkpoint.metrics
    else:
        recorder.save(start)

    late = algorithm.recipe.late_updates and backend.has_clock
    strategy = RecipeStrategy(
        algorithm,
        start.state,
        roster,
        CompressedFormat(layout, experiment.seed) if server.compression else NativeFormat(layout),
        min_replies=server.min_replies,
        max_update_norm=server.max_update_norm,
        late_updates=late,
        buffer=server.buffer,
    )
    membership.fit(strategy, experiment.clients.per_round, terms.min_cohort)
    backend.poll = lambda: membership.poll(strategy)
    config = LoopConfig(
        experiment.rounds,
        experiment.time_limit,
        server.deadline,
        experiment.evaluation.every or 1,
        settings,
    )
    callbacks: list[Callback] = [*backend.callbacks]
    if probing := _probing(experiment, backend):
        callbacks.append(Prober(probing, config, strategy, grid, roster))

    def await_round(number: int) -> float:
        paused = control.hold(backend.refresh)
        backend.await_round(number)
        return paused + control.hold(backend.refresh)

    judge = build_judge(experiment, task, terms, roster, directory.path)
    loop = Loop(
        config, strategy, grid, roster, divergence, recorder, membership, await_round, start, judge, callbacks
    )
    if late:
        loop.late_updates = LateUpdates(grid, strategy, roster, _late_config(experiment, algorithm))
    if terms.secure_aggregation:
        sums = SimulatedSums if backend.in_process else SecureRounds
        loop.secure = sums(grid, strategy, roster, terms, server.deadline, directory.path)
    if task.test_data is None and task.client_test_data is not None and terms.tells("evaluations"):
        loop.client_evaluation = client_evaluation(loop)
    if releases:
        loop.releases, loop.is_spent = releases, lambda state: privacy.is_spent(state, roster.target)
        loop.unwritten = RoundRecord(**checkpoint.unwritten) if checkpoint and checkpoint.unwritten else None
        privacy.announce(strategy.algorithm, layout.size("parameters"))
    return loop


def _check_cohort(experiment: Experiment, backend: Backend, directory: RunDirectory, *, secure: bool) -> None:
    cohort, size = experiment.clients.cohort, len(backend.roster.ids)
    if secure and not backend.in_process and cohort > SECURE_COHORT:
        raise InputError(f"A secure sum takes at most {SECURE_COHORT} clients. Lower clients.per_round.")
    if cohort > size and not read_roster_changes(directory.path):
        raise InputError(f"clients.per_round = {cohort} is above the count of {size} clients. Lower it.")


def _probing(experiment: Experiment, backend: Backend) -> ProbeConfig | None:
    probes = experiment.probes
    if not (probes and probes.every):
        return None
    deadline = probes.deadline or max(experiment.server.deadline, SHORTEST_PROBE_DEADLINE)
    return ProbeConfig(
        probes.every, probes.clients, probes.examples, None if backend.in_process else deadline
    )


def _late_config(experiment: Experiment, algorithm: Algorithm) -> LateConfig:
    server = experiment.server
    rounds_at_work = math.ceil(algorithm.per_round / (server.buffer or algorithm.per_round))
    staleness = server.max_staleness or STALENESS * rounds_at_work
    return LateConfig(server.deadline, server.patience, server.min_replies, bool(server.buffer), staleness)


def _check_private_module(module: torch.nn.Module) -> None:
    check_module(module)
    check_no_statistics(module)


def _fixed_roster(algorithm: Algorithm, state: State) -> dict[str, str]:
    """Why the roster cannot change, if it cannot, so that `fedtide roster` can say so at once."""
    try:
        algorithm.forget(algorithm.grow(state, 1), 0)
    except InputError as refusal:
        return {"fixed_roster": str(refusal)}
    return {}


def _checkpoint(prepared: Prepared, directory: RunDirectory) -> Checkpoint | None:
    if checkpoint := directory.checkpoint():
        prepared.check_same_as(
            {key: value for key, value in checkpoint.snapshot.settings.items() if key != "frozen"},
            directory.path,
        )
        if (done := checkpoint.snapshot.state.round) > prepared.experiment.rounds:
            raise InputError(f"The run has done {done} rounds. Set `rounds` to at least that.")
    return checkpoint


def _task(prepared: Prepared, backend: Backend, resumed: RunDirectory | None) -> tuple[Task, Json | None]:
    source = prepared.task.source
    if not isinstance(source, SurveyedTask):
        return source, None
    agreement = (
        resumed.read_json(AGREEMENT) if resumed else reach_agreement(prepared.experiment, source, backend)
    )
    return source.build(agreement), agreement
