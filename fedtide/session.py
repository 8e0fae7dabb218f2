"""One run from start to end, on any fleet."""

import json
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import tomli_w
import torch
from torch import Tensor

from fedtide.display import Progress
from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.fleet import Fleet
from fedtide.initial import initial_model
from fedtide.interruption import interruptible
from fedtide.probing import probe_rounds
from fedtide.result import Result
from fedtide_client.evaluation import Evaluator
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import DivergenceError, InputError
from fedtide_proto.layout import Layout, Weights
from fedtide_proto.vocabulary import Setup
from fedtide_server.loop import Course, InterruptedRunError, Loop
from fedtide_server.metrics import Metrics
from fedtide_server.recorder import Keeping, Observer, Recorder
from fedtide_server.run_directory import AGREEMENT, EXPERIMENT, MODEL, Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.dialect import Native
from fedtide_strategies.strategy import RecipeStrategy

log = logging.getLogger("fedtide")

BACKGROUND_PARAMETERS = 32_000_000
"""A larger model is evaluated and saved between rounds, because doing it during one holds a second copy."""


@dataclass
class Session:
    prepared: Prepared
    directory: RunDirectory
    fleet: Fleet
    device: str = "auto"
    metrics: Metrics | None = None
    progress: Progress = field(default_factory=Progress)

    def run(self) -> Result:
        threads = torch.get_num_threads()
        torch.set_num_threads(self.prepared.experiment.local.threads)
        try:
            with interruptible(self.fleet.grid):
                return self._run()
        finally:
            torch.set_num_threads(threads)

    def _run(self) -> Result:
        experiment, fleet = self.prepared.experiment, self.fleet
        checkpoint = self._checkpoint()
        if self.metrics:
            connected = fleet.grid.get_node_ids
            self.metrics.watch(
                len(fleet.roster.ids), experiment.rounds, lambda: len(connected()), lambda: fleet.awaited
            )
        loop, recorder = self._assemble(checkpoint)
        done = loop.snapshot.state.round
        try:
            fleet.await_start(resumed=done > 0, finished=done >= experiment.rounds)
            with self.progress.showing(done, experiment.rounds):
                loop.run()
        except InterruptedRunError:
            if rounds := loop.snapshot.state.round:
                log.warning(
                    "Stopped after round %d. To go on, add: --out %s --resume", rounds, self.directory.path
                )
            raise
        except DivergenceError as error:
            raise DivergenceError(self._diverged(error)) from None
        if self.metrics:
            self.metrics.finished.set(1)
        state = loop.snapshot.state
        log.debug("Checkpoints took %.3f s.", recorder.checkpoint_seconds)
        never = fleet.roster.names((state.history.times_counted == 0) & (fleet.roster.target > 0))
        return Result(
            self.directory.path, state.round, loop.snapshot.elapsed, recorder.metrics, recorder.worst, never
        )

    def _checkpoint(self) -> Checkpoint | None:
        checkpoint, rounds = self.directory.checkpoint(), self.prepared.experiment.rounds
        if checkpoint:
            snapshot = checkpoint.snapshot
            self.prepared.check_same_as(checkpoint.settings, self.directory.path)
            if snapshot.state.round > rounds:
                raise InputError(
                    f"The run has done {snapshot.state.round} rounds. Set `rounds` to at least that."
                )
            self.fleet.roster.restore(snapshot.examples, snapshot.connected)
            if self.metrics:
                self.metrics.resume(snapshot.state.round, snapshot.elapsed, checkpoint.metrics)
            log.info("Resuming after round %d of %d.", snapshot.state.round, rounds)
        return checkpoint

    def _assemble(self, checkpoint: Checkpoint | None) -> tuple[Loop, Recorder]:
        """Everything that can fail on bad input comes before the directory is changed."""
        experiment, roster, server = (
            self.prepared.experiment,
            self.fleet.roster,
            self.prepared.experiment.server,
        )
        task, agreement = self._task(checkpoint)
        layout, weights, frozen = initial_model(
            task, experiment.seed, None if checkpoint else experiment.start_from
        )
        algorithm = within_budget(self.prepared.algorithm, layout, experiment)
        if checkpoint:
            start, frozen = checkpoint.snapshot, self.directory.frozen()
            if layout.describe() != checkpoint.layout:
                raise InputError(
                    f"The task's model has changed since {self.directory.path} was started. Undo that."
                )
        else:
            start = Snapshot(algorithm.init(weights), roster.examples.copy(), roster.connected.copy(), 0.0)
        keeping = Keeping(
            self.prepared.settings,
            layout,
            frozen,
            self._evaluation(task, weights, frozen),
            server.checkpoint_every,
            background=not self.fleet.in_process and layout.size("parameters") <= BACKGROUND_PARAMETERS,
        )
        local, shared = experiment.local, self.prepared.task.shared
        setup = Setup(
            secrets.token_hex(8),
            experiment.seed,
            local.threads,
            local.engine,
            shared,
            layout.describe(),
            agreement,
        )
        self.fleet.grid.expect_model(sum(vector.nbytes for vector in weights))
        facts = self.fleet.open(task, setup, frozen) | self._facts(algorithm, layout)

        self.directory.begin(frozen, checkpoint)
        self.directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()))
        self.directory.write_facts(facts)
        if agreement is not None:
            self.directory.write_text(AGREEMENT, json.dumps(agreement, indent=2) + "\n")
        observers: list[Observer] = [self.progress, self.metrics] if self.metrics else [self.progress]
        recorder = Recorder(self.directory, keeping, observers, self.fleet.grid.interrupt)
        if checkpoint:
            recorder.metrics = checkpoint.metrics
        else:
            recorder.save(start)
        strategy = RecipeStrategy(
            algorithm,
            start.state,
            roster,
            layout,
            Native(layout),
            min_replies=server.min_replies,
            max_update_norm=server.max_update_norm,
        )
        log.info(
            "Strategy %s: %d of %d clients a round.",
            experiment.strategy.name,
            algorithm.per_round,
            algorithm.clients,
        )
        log.info("Objective: %s.", self.prepared.objective)
        on_clients = task.test_data is None and task.client_test_data is not None
        course = Course(
            experiment.rounds,
            experiment.time_limit,
            server.deadline,
            experiment.evaluation.every or 1,
            on_clients,
        )
        extras = probe_rounds(experiment, course, strategy, self.fleet)
        return Loop(
            course, strategy, self.fleet.grid, roster, recorder, self.fleet.await_round, start, extras
        ), recorder

    def _task(self, checkpoint: Checkpoint | None) -> tuple[Task, Json | None]:
        source = self.prepared.task.source
        if not isinstance(source, SurveyedTask):
            return source, None
        if checkpoint:
            agreement = self.directory.read_json(AGREEMENT)
        else:
            # As the clients will read it, so that everybody builds from the very same values.
            agreement = json.loads(json.dumps(source.agree(self.fleet.summaries(source))))
        return source.build(agreement), agreement

    def _evaluation(
        self, task: Task, weights: Weights, frozen: Mapping[str, Tensor]
    ) -> Callable[[Weights], Mapping[str, float]] | None:
        if task.test_data is None:
            return None
        evaluator = Evaluator(task, seed=self.prepared.experiment.seed, device=self.device, frozen=frozen)
        # Missing or unfit test data should stop the run now, and not after hours.
        evaluator.evaluate(weights)
        return lambda model: evaluator.evaluate(model).metrics

    def _facts(self, algorithm: Algorithm, layout: Layout) -> dict[str, Any]:
        return {
            "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
            "objective": self.prepared.objective,
            "parameters": layout.size("parameters"),
            "remembers_clients": algorithm.recipe.vectors_per_client > 0,
        }

    def _diverged(self, error: DivergenceError) -> str:
        experiment = self.prepared.experiment
        amplification = self.prepared.algorithm.recipe.window.amplification
        step = f"local.lr = {experiment.local.lr:g}"
        step += f" with strategy.amplification = {amplification:g}" if amplification > 1 else ""
        step += f" or warmup.lr = {experiment.warmup.lr:g}" if experiment.warmup.lr else ""
        return (
            f"Training diverged: {error}. The likely cause is too large a step ({step}), or else NaN in the "
            f"data. The last good model is in {self.directory.path / MODEL}."
        )
