"""Builds the round loop for an experiment, from its start or from a checkpoint."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import tomli_w
from torch import Tensor

from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.initial import initial_model
from fedtide.probing import probe_rounds
from fedtide.runtime.backends import Fleet
from fedtide_client.evaluation import Evaluator
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import Setup
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.loop import Loop, LoopConfig
from fedtide_server.monitoring.recorder import Keeping, Observer, Recorder
from fedtide_server.storage.file_names import AGREEMENT, EXPERIMENT
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.dialect import Native
from fedtide_strategies.flower.strategy import RecipeStrategy

BACKGROUND_PARAMETERS = 32_000_000
"""A larger model is evaluated and saved between rounds, because doing it during one holds a second copy."""


@dataclass(frozen=True)
class Assembly:
    prepared: Prepared
    directory: RunDirectory
    fleet: Fleet
    checkpoint: Checkpoint | None
    device: str

    def build(self, observers: Sequence[Observer]) -> tuple[Loop, Recorder]:
        """Everything that can fail on bad input comes before the directory is changed."""
        experiment, checkpoint, fleet = self.prepared.experiment, self.checkpoint, self.fleet
        task, agreement = self._task()
        start_from = None if checkpoint else experiment.start_from
        layout, weights, frozen = initial_model(task, experiment.seed, start_from)
        algorithm = within_budget(self.prepared.algorithm, layout, experiment)
        if checkpoint:
            if layout.describe() != checkpoint.layout:
                raise InputError(
                    f"The task's model has changed since {self.directory.path} began. Undo that."
                )
            start, frozen = checkpoint.snapshot, self.directory.frozen()
        else:
            roster = fleet.roster
            start = Snapshot(algorithm.init(weights), roster.examples.copy(), roster.connected.copy(), 0.0)
        keeping = self._keeping(task, layout, weights, frozen)
        fleet.grid.expect_model(sum(vector.nbytes for vector in weights))
        facts = fleet.open(task, self._setup(layout, agreement), frozen) | self._facts(algorithm, layout)

        self.directory.begin(frozen, checkpoint)
        self.directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()))
        self.directory.write_facts(facts)
        if agreement is not None:
            self.directory.write_text(AGREEMENT, json.dumps(agreement, indent=2) + "\n")
        recorder = Recorder(self.directory, keeping, observers, fleet.grid.interrupt)
        if checkpoint:
            recorder.metrics = checkpoint.metrics
        else:
            recorder.save(start)
        return self._loop(task, algorithm, layout, start, recorder), recorder

    def _task(self) -> tuple[Task, Json | None]:
        source = self.prepared.task.source
        if not isinstance(source, SurveyedTask):
            return source, None
        if self.checkpoint:
            agreement = self.directory.read_json(AGREEMENT)
        else:
            # As the clients will read it, so that everybody builds from the very same values.
            agreement = json.loads(json.dumps(source.agree(self.fleet.summaries(source))))
        return source.build(agreement), agreement

    def _keeping(
        self, task: Task, layout: Layout, weights: ModelState, frozen: Mapping[str, Tensor]
    ) -> Keeping:
        experiment, evaluate, first_loss = self.prepared.experiment, None, None
        if task.test_data is not None:
            evaluator = Evaluator(task, seed=experiment.seed, device=self.device, frozen=frozen)

            def evaluate(model: ModelState) -> Mapping[str, float]:
                return evaluator.evaluate(model).metrics

            # Also so that missing or unfit test data stops the run now, and not after hours.
            first_loss = evaluate(weights)["loss"]
        background = not self.fleet.in_process and layout.size("parameters") <= BACKGROUND_PARAMETERS
        every = experiment.server.checkpoint_every
        return Keeping(self.prepared.settings, layout, frozen, evaluate, first_loss, every, background)

    def _setup(self, layout: Layout, agreement: Json | None) -> Setup:
        experiment = self.prepared.experiment
        return Setup(
            run=secrets.token_hex(8),
            seed=experiment.seed,
            threads=experiment.local.threads,
            engine=experiment.local.engine,
            shared=self.prepared.task.shared,
            layout=layout.describe(),
            agreement=agreement,
        )

    def _facts(self, algorithm: Algorithm, layout: Layout) -> dict[str, Any]:
        return {
            "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
            "objective": self.prepared.objective,
            "parameters": layout.size("parameters"),
            "remembers_clients": algorithm.recipe.vectors_per_client > 0,
        }

    def _loop(
        self, task: Task, algorithm: Algorithm, layout: Layout, start: Snapshot, recorder: Recorder
    ) -> Loop:
        experiment, fleet = self.prepared.experiment, self.fleet
        strategy = RecipeStrategy(
            algorithm,
            start.state,
            fleet.roster,
            layout,
            Native(layout),
            min_replies=experiment.server.min_replies,
            max_update_norm=experiment.server.max_update_norm,
        )
        course = LoopConfig(
            rounds=experiment.rounds,
            time_limit=experiment.time_limit,
            deadline=experiment.server.deadline,
            evaluate_every=experiment.evaluation.every or 1,
            evaluate_on_clients=task.test_data is None and task.client_test_data is not None,
        )
        extras = probe_rounds(experiment, course, strategy, fleet)
        return Loop(course, strategy, fleet.grid, fleet.roster, recorder, fleet.await_round, start, extras)
