"""One run from start to end, on any fleet."""

import logging
from dataclasses import dataclass, field

import numpy as np
import torch

from fedtide.experiment.prepared import Prepared
from fedtide.result import Result
from fedtide.runtime.backends import Fleet
from fedtide.runtime.build import Assembly
from fedtide.runtime.progress import Progress
from fedtide.runtime.signals import interruptible
from fedtide_proto.errors import DivergenceError, InputError
from fedtide_server.loop import InterruptedRunError, Loop
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.monitoring.recorder import Observer
from fedtide_server.storage.file_names import MODEL
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory
from fedtide_strategies.round import changed

log = logging.getLogger("fedtide")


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
        experiment, fleet, roster = self.prepared.experiment, self.fleet, self.fleet.roster
        checkpoint = self._checkpoint()
        observers: list[Observer] = [self.progress]
        if self.metrics:
            observers.append(self.metrics)
            nodes = fleet.grid.get_node_ids
            self.metrics.watch(
                len(roster.ids), experiment.rounds, lambda: len(nodes()), lambda: fleet.awaited
            )
        loop, recorder = Assembly(self.prepared, self.directory, fleet, checkpoint, self.device).build(
            observers
        )
        cohort = f"{experiment.clients.cohort:,} of {len(roster.ids):,} clients a round"
        self.progress.say(f"Strategy {experiment.strategy.name}: {cohort}.")
        self.progress.say(f"Objective: {self.prepared.objective}.")
        if experiment.warmup.rounds >= experiment.rounds:
            self.progress.say("Every round is one of the warm-up, and so plain FedAvg.")
        self._train(loop)
        if self.metrics:
            self.metrics.finished.set(1)
        state, elapsed = loop.snapshot.state, loop.snapshot.elapsed
        counted = state.history.times_counted > 0
        gone = changed(~roster.connected, np.array(sorted(roster.standing.broken), np.int64), True)
        never, dropped = roster.names(~counted & (roster.target > 0)), roster.names(counted & gone)
        figures = recorder.metrics, recorder.worst
        return Result(self.directory.path, state.round, elapsed, *figures, never, dropped)

    def _train(self, loop: Loop) -> None:
        done, rounds = loop.snapshot.state.round, self.prepared.experiment.rounds
        try:
            self.fleet.await_start(resumed=done > 0, finished=done >= rounds)
            with self.progress.showing(done, rounds):
                loop.run()
        except InterruptedRunError:
            if done := loop.snapshot.state.round:
                log.warning(
                    "Stopped after round %d. To go on, add: --out %s --resume", done, self.directory.path
                )
            raise
        except DivergenceError as error:
            raise DivergenceError(self._diverged(error)) from None

    def _checkpoint(self) -> Checkpoint | None:
        checkpoint, rounds = self.directory.checkpoint(), self.prepared.experiment.rounds
        if checkpoint:
            snapshot, done = checkpoint.snapshot, checkpoint.snapshot.state.round
            self.prepared.check_same_as(checkpoint.settings, self.directory.path)
            if done > rounds:
                raise InputError(f"The run has done {done} rounds. Set `rounds` to at least that.")
            self.fleet.roster.restore(snapshot.examples, snapshot.connected)
            if self.metrics:
                self.metrics.resume(done, snapshot.elapsed, checkpoint.metrics)
            self.progress.say(f"Resuming after round {done} of {rounds}.")
        return checkpoint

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
