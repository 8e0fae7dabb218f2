"""One run from start to end: simulated, as a server, or as a server with its own client processes."""

import glob
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

import torch

from fedtide.experiment.loading import Source, locate, name_of
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import terms_of
from fedtide.experiment.schema import Experiment
from fedtide.result import Result
from fedtide.runtime.backends import Backend, RemoteBackend
from fedtide.runtime.build import build_loop
from fedtide.runtime.processes import ClientProcesses, Launcher, cores, process_count
from fedtide.runtime.progress import Progress
from fedtide.runtime.saved_model import load_model
from fedtide.runtime.signals import interruptible
from fedtide.runtime.simulation import SimulatedBackend
from fedtide_proto.errors import DivergenceError, InputError
from fedtide_proto.wire.address import Address
from fedtide_server.clients.roster import Roster
from fedtide_server.loop import InterruptedRunError, Loop
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.monitoring.recorder import Observer
from fedtide_server.monitoring.status import Control
from fedtide_server.storage.control import KnownIds, members_after, read_roster_changes
from fedtide_server.storage.file_names import ACCOUNTS, METADATA, MODEL
from fedtide_server.storage.run_directory import RunDirectory, Start
from fedtide_server.transport.grpc.server import GrpcServer

log = logging.getLogger("fedtide")

_DOMINANT_SHARE = 0.9
_STEP_KEYS = "amplification", "server_lr"


def choose_directory(source: Source, out: str | Path | None, start: Start) -> RunDirectory:
    if out is not None:
        return RunDirectory(Path(out), start)
    path = locate(source) if isinstance(source, str | Path) else Path("experiment")
    if start == "new":
        name = f"{name_of(source)}-{datetime.now():%Y%m%d-%H%M%S}"
        taken = len(list(Path("runs").glob(f"{glob.escape(name)}*")))
        return RunDirectory(Path("runs", f"{name}-{taken + 1}" if taken else name), start)
    if not (path.parent / METADATA).exists():
        raise InputError("To resume, name the run's folder with --out.")
    return RunDirectory(path.parent, start)


def _note_dominant_client(roster: Roster, target: object) -> None:
    largest = int(roster.target.argmax())
    if target == "examples" and len(roster.ids) > 1 and roster.target[largest] >= _DOMINANT_SHARE:
        log.warning(
            "Client %s holds %.1f%% of the examples, so the model will be almost its own. To count every "
            'client equally, set clients.target = "uniform".',
            roster.ids[largest],
            100 * roster.target[largest],
        )


def _likely_cause(experiment: Experiment, culprit: str | None) -> str:
    if culprit:
        return (
            f"The likely cause is client {culprit}, whose updates were far larger than the others'. "
            "Check its data, or set strategy.screen = true to keep such updates out."
        )
    options = experiment.strategy.model_extra or {}
    step = f"local.lr = {experiment.local.lr:g}"
    step += "".join(
        f" with strategy.{key} = {options[key]}" for key in _STEP_KEYS if options.get(key, 1) != 1
    )
    step += f" or warmup.lr = {experiment.warmup.lr:g}" if experiment.warmup.lr else ""
    if (terms := terms_of(experiment)).unit:
        clip = f"{terms.clip:g}" if math.isfinite(terms.clip) else '"auto"'
        return (
            f"The likely cause is the privacy noise, which grows with privacy.clip = {clip} and "
            f"shrinks with privacy.epsilon = {terms.epsilon:g}, or else too large a step ({step})."
        )
    return f"The likely cause is too large a step ({step}), or else NaN in the data."


@dataclass
class Runner:
    prepared: Prepared
    directory: RunDirectory
    device: str = "auto"
    metrics: Metrics | None = None
    progress: Progress = field(default_factory=Progress)
    observers: Sequence[Observer] = ()

    def simulate(self, workers: int | None = None) -> Result:
        workers = workers or max(1, cores() // self.prepared.experiment.local.threads)
        with self.directory:
            return self.on(SimulatedBackend(self.prepared, self.device, workers, self.directory.path))

    def serve(
        self, address: Address, until: ExitStack, certs: Path | None = None, insecure: bool = False
    ) -> Result:
        """Clients that come too late are told that the run is over, `until` that stack closes."""
        server = GrpcServer(
            address,
            KnownIds(self.prepared.experiment.clients.ids, self.directory.path),
            certs=certs,
            insecure=insecure,
            resumable=self.directory.is_resumable,
        )
        with self.directory:
            until.enter_context(server)
            log.info("Listening on %s%s.", server.address, " with mutual TLS" if certs else "")
            if insecure:
                log.warning("With --insecure, whoever can reach this port can read the model and join.")
            result = self.on(RemoteBackend(self.prepared, server.grid))
        server.finish()
        return result

    def run(self, processes: int | None = None, launcher: Launcher | None = None) -> Result:
        experiment = self.prepared.experiment
        ever = members_after(experiment.clients.ids, read_roster_changes(self.directory.path))
        members = [id for id, stays in ever.items() if stays]
        count = process_count(experiment, len(members), processes)
        if experiment.privacy and not experiment.privacy.accounts:
            accounts = {"accounts": str((self.directory.path / ACCOUNTS).absolute())}
            experiment = experiment.model_copy(
                update={"privacy": experiment.privacy.model_copy(update=accounts)}
            )
        with (
            self.directory,
            GrpcServer(
                Address("127.0.0.1", 0), KnownIds(experiment.clients.ids, self.directory.path)
            ) as server,
            ClientProcesses(experiment, server.address, self.device, server.grid, launcher) as clients,
        ):
            log.info("Starting %d client processes.", count)
            clients.start(members, count)
            return self.on(RemoteBackend(self.prepared, server.grid, launch=clients.start))

    def on(self, backend: Backend) -> Result:
        """Run in the directory, which the caller holds open."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.prepared.experiment.local.threads)
        try:
            with (
                interruptible(backend.grid),
                Control(self.directory.path, backend.grid, lambda: backend.awaited) as control,
            ):
                control.loop = loop = self._start(backend, control)
                if not backend.in_process:
                    control.round_seconds = self.prepared.experiment.server.round_seconds
                self._train(loop, backend)
        finally:
            torch.set_num_threads(threads)
        roster, state = backend.roster, loop.strategy.state
        verdict = loop.judge.verdict(loop.strategy.algorithm, state)
        best = {"best": loop.recorder.best.describe()} if loop.recorder.best else {}
        if loop.recorder.best and loop.recorder.metrics and not loop.recorder.best.round:
            log.warning(
                "No evaluation had a value for %s, so no model is the best.", loop.recorder.best.metric
            )
        self.directory.write_metadata(self.directory.read_json(METADATA) | verdict._asdict() | best)
        if self.metrics:
            self.metrics.finished.set(1)
            self.metrics.incomplete.set(verdict.verdict == "incomplete")
        counted = state.history.times_counted > 0
        return Result(
            self.directory.path,
            rounds=state.round,
            seconds=loop.snapshot.elapsed,
            metrics=loop.recorder.metrics,
            worst=loop.recorder.worst,
            stale=loop.client_evaluation.stale() if loop.client_evaluation else None,
            never_counted=roster.names(~counted & (roster.target > 0)),
            dropped_out=roster.names(counted & backend.missing()),
            **verdict._asdict(),
            best_round=loop.recorder.best.round if loop.recorder.best else None,
            best_metrics=best["best"]["metrics"] if best else {},
            privacy=dict(loop.snapshot.privacy) or None,
            load_model=partial(load_model, self.directory.path, self.prepared.task.source),
        )

    def _start(self, backend: Backend, control: Control) -> Loop:
        experiment, roster, say = self.prepared.experiment, backend.roster, self.progress.say
        if self.metrics:
            nodes = backend.grid.get_node_ids
            self.metrics.watch(
                experiment.rounds,
                lambda: int((~roster.excluded).sum()),
                lambda: len(nodes()),
                lambda: backend.awaited,
            )
            self.metrics.paused.set_function(lambda: control.paused)
            self.metrics.idle.set_function(lambda: backend.grid.idle_clients)
        observers: list[Observer] = [
            self.progress,
            *([self.metrics] if self.metrics else []),
            *self.observers,
        ]
        loop = build_loop(self.prepared, self.directory, backend, self.device, observers, control)
        if done := loop.snapshot.state.round:
            say(f"Resuming after round {done} of {experiment.rounds}.")
            if self.metrics:
                self.metrics.resume(done - bool(loop.unwritten), loop.snapshot.elapsed, loop.recorder.metrics)
        if self.metrics and loop.releases and loop.releases.terms.unit:
            self.metrics.show_privacy(loop.releases.state)
        cohort, clients = loop.strategy.algorithm.per_round, (~roster.excluded).sum()
        say(f"Strategy {experiment.strategy.name}: {min(cohort, clients):,} of {clients:,} clients a round.")
        say(f"Objective: {self.prepared.objective}.")
        if experiment.warmup.rounds >= experiment.rounds:
            say("Every round is one of the warm-up, and so plain FedAvg.")
        return loop

    def _train(self, loop: Loop, backend: Backend) -> None:
        done, experiment = loop.snapshot.state.round, self.prepared.experiment
        try:
            backend.await_start(resumed=done > 0, finished=done >= experiment.rounds)
            _note_dominant_client(backend.roster, experiment.clients.target)
            with self.progress.showing(done, experiment.rounds):
                loop.run()
            if loop.snapshot.state.round < experiment.rounds and loop.stops_early():
                self.progress.say(
                    f"Stopping, as {experiment.evaluation.stop_after} evaluations brought nothing better."
                )
            if loop.is_spent(loop.snapshot.state):
                log.warning("Stopping, as every site has spent its privacy budget.")
        except InterruptedRunError:
            if done := loop.snapshot.state.round:
                log.warning(
                    "Stopped after round %d. To go on, add: --out %s --resume", done, self.directory.path
                )
            raise
        except DivergenceError as error:
            diverged = {"diverged": {"culprit": loop.divergence.culprit}}
            self.directory.write_metadata(self.directory.read_json(METADATA) | diverged)
            raise DivergenceError(
                f"Training diverged: {error}. {_likely_cause(experiment, loop.divergence.culprit)} "
                f"The last good model is in {self.directory.path / MODEL}."
            ) from None
