"""Builds the round loop for an experiment, from its start or from a checkpoint."""

import json
import secrets
from collections.abc import Sequence
from importlib.metadata import version

import tomli_w

from fedtide.experiment.local_work import batch_size, check_own_loop
from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.backends import Backend
from fedtide.runtime.initial_model import initial_model, loading_once, resumed
from fedtide_client.evaluation import Evaluator
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import NativeFormat
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.loop import Callback, Loop, LoopConfig
from fedtide_server.monitoring.recorder import Observer, Recorder, RecorderConfig
from fedtide_server.probes.prober import ProbeConfig, Prober
from fedtide_server.storage.file_names import AGREEMENT, EXPERIMENT
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.flower.strategy import RecipeStrategy

BACKGROUND_PARAMETERS = 32_000_000
"""A larger model is evaluated and saved between rounds, because doing it during one holds a second copy."""
SHORTEST_PROBE_DEADLINE = 60.0
"""A probe takes several times as long as a round of training, so a tight server.deadline would not do."""


def build_loop(
    prepared: Prepared, directory: RunDirectory, backend: Backend, device: str, observers: Sequence[Observer]
) -> Loop:
    """Everything that can fail on bad input comes before the directory is changed."""
    experiment, roster, grid = prepared.experiment, backend.roster, backend.grid
    checkpoint = _checkpoint(prepared, directory)
    if checkpoint:
        roster.restore(checkpoint.snapshot.examples, checkpoint.snapshot.connected, grid.clock())
    task, agreement = _task(prepared.task.source, backend, directory if checkpoint else None)
    check_own_loop(experiment, prepared.algorithm.recipe.needs, task)
    task, sizes = loading_once(task), (batch_size(experiment), experiment.evaluation.batch_size)
    layout, model, frozen = initial_model(
        task,
        experiment.seed,
        None if checkpoint else experiment.start_from,
        clients=roster.ids if backend.in_process else (),
        batch_size=sizes[0],
        stored=checkpoint.layout if checkpoint else None,
    )
    algorithm = within_budget(prepared.algorithm, layout, experiment)
    if checkpoint:
        start, frozen = resumed(checkpoint, layout, directory.frozen(), directory.path)
    else:
        start = Snapshot(algorithm.init(model), roster.examples.copy(), roster.connected.copy(), 0.0)

    evaluator = (
        Evaluator(
            task,
            seed=experiment.seed,
            device=device,
            frozen=frozen,
            layout=layout,
            training_batch_size=sizes[0],
            batch_size=sizes[1],
        )
        if task.test_data
        else None
    )
    evaluate = (lambda model: evaluator.evaluate(model).metrics) if evaluator else None
    # Evaluating now also stops the run for missing or invalid test data before it has taken hours.
    divergence = DivergenceCheck(roster, layout, evaluate(model)["loss"] if evaluate else None)
    grid.expect_model(sum(vector.nbytes for vector in model))
    local, server = experiment.local, experiment.server
    setup = Setup(
        secrets.token_hex(8),
        experiment.seed,
        local.threads,
        local.engine,
        prepared.task.shared,
        layout.describe(),
        agreement,
        *sizes,
    )
    metadata = backend.open(task, setup, frozen) | {
        "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
        "objective": prepared.objective,
        "parameters": layout.size("parameters"),
        "remembers_clients": algorithm.recipe.vectors_per_client > 0,
    }

    directory.begin(frozen, checkpoint)
    directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()))
    directory.write_metadata(metadata)
    if agreement is not None:
        directory.write_text(AGREEMENT, json.dumps(agreement, indent=2) + "\n")
    background = not backend.in_process and layout.size("parameters") <= BACKGROUND_PARAMETERS
    recording = RecorderConfig(
        prepared.settings, layout, frozen, evaluate, server.checkpoint_every, background
    )
    recorder = Recorder(directory, recording, divergence, observers, grid.interrupt)
    if checkpoint:
        recorder.metrics = checkpoint.metrics
    else:
        recorder.save(start)

    strategy = RecipeStrategy(
        algorithm,
        start.state,
        roster,
        NativeFormat(layout),
        min_replies=server.min_replies,
        max_update_norm=server.max_update_norm,
    )
    on_clients = task.test_data is None and task.client_test_data is not None
    config = LoopConfig(
        experiment.rounds,
        experiment.time_limit,
        server.deadline,
        experiment.evaluation.every or 1,
        on_clients,
    )
    callbacks: list[Callback] = [*backend.callbacks]
    if (probes := experiment.probes) and probes.every:
        deadline = (
            None if backend.in_process else probes.deadline or max(server.deadline, SHORTEST_PROBE_DEADLINE)
        )
        probing = ProbeConfig(probes.every, probes.clients, probes.examples, deadline)
        callbacks.append(Prober(probing, config, strategy, grid, roster))
    return Loop(config, strategy, grid, roster, divergence, recorder, backend.await_round, start, callbacks)


def _checkpoint(prepared: Prepared, directory: RunDirectory) -> Checkpoint | None:
    if checkpoint := directory.checkpoint():
        prepared.check_same_as(checkpoint.settings, directory.path)
        if (done := checkpoint.snapshot.state.round) > prepared.experiment.rounds:
            raise InputError(f"The run has done {done} rounds. Set `rounds` to at least that.")
    return checkpoint


def _task(
    source: Task | SurveyedTask, backend: Backend, resumed: RunDirectory | None
) -> tuple[Task, Json | None]:
    if not isinstance(source, SurveyedTask):
        return source, None
    if resumed:
        agreement = resumed.read_json(AGREEMENT)
    else:
        # As the clients will read it, so that everybody builds from the very same values.
        agreement = json.loads(json.dumps(source.agree(backend.summaries(source))))
    return source.build(agreement), agreement
