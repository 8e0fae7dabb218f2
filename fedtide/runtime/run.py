"""One run from start to end: simulated, as a server, or as a server with its own client processes."""

import glob
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from fedtide.analysis.stored_run import StoredRun
from fedtide.experiment.loading import Source, locate, name_of
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import all_budgets_spent, terms_of
from fedtide.experiment.schema import Experiment
from fedtide.runtime.backends import Backend, RemoteBackend
from fedtide.runtime.build import build_loop
from fedtide.runtime.description import describe_sites
from fedtide.runtime.executors import ranks
from fedtide.runtime.executors.choice import executor_for, follow
from fedtide.runtime.processes import ClientProcesses, Launcher, process_count
from fedtide.runtime.progress import Progress
from fedtide.runtime.result import Result
from fedtide.runtime.signals import interruptible
from fedtide.runtime.simulation import SimulatedBackend
from fedtide_proto.errors import DivergenceError, InputError, listing
from fedtide_proto.wire.address import Address
from fedtide_server.jobs import Job, JobState
from fedtide_server.ledger.writer import Observer
from fedtide_server.loop import InterruptedRunError, Loop
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.monitoring.status import LiveRun
from fedtide_server.roster.offer import StudyOffer
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.control import KnownIds, current_members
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
    jobs: Sequence[Job[JobState, Any]] = ()
    """They run in each round after those that the experiment asks for."""

    def simulate(self, workers: int | None = None, cores: int | None = None) -> Result:
        """Without `workers`, it uses as many as pay, on at most so many `cores`."""
        if ranks.place().rank:
            if not ((path := follow(self.prepared, self.device)) / METADATA).exists():
                raise SystemExit(0)  # The result is on rank 0's machine.
            return Result.of(StoredRun.open(path), [], self.prepared.task.source)
        with (
            self.directory,
            executor_for(self.prepared, self.directory, self.device, workers, cores) as executor,
        ):
            return self.on(SimulatedBackend(self.prepared, executor))

    def serve(
        self, address: Address, until: ExitStack, certs: Path | None = None, insecure: bool = False
    ) -> Result:
        """Clients that come too late are told that the run is over, `until` that stack closes."""
        study, ids, run = self.prepared.study, self.prepared.experiment.clients.ids, self.directory.path
        problem = study.why_not_offered(self.prepared.task.sources)
        server = GrpcServer(
            address,
            KnownIds(ids, run),
            certs=certs,
            insecure=insecure,
            resumable=self.directory.is_resumable,
            sites=StudyOffer(study.hash, study.document, problem, ids, run),
        )
        with self.directory:
            until.enter_context(server)
            tls = " with mutual TLS" if certs else ""
            log.info("Listening on %s%s. The study is %s.", server.address, tls, study.hash)
            if certs and study.files:
                log.info("Sites are offered the files %s.", listing(list(study.files), 20))
            if insecure:
                log.warning("With --insecure, whoever can reach this port can read the model and join.")
            result = self.on(RemoteBackend(self.prepared, server.grid))
        server.finish()
        return result

    def run(self, processes: int | None = None, launcher: Launcher | None = None) -> Result:
        experiment = self.prepared.experiment
        members = current_members(experiment.clients.ids, self.directory.path)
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
            ClientProcesses(
                experiment, server.address, self.device, server.grid, launcher, self.directory.path
            ) as clients,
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
                LiveRun(self.directory.path, backend.grid, lambda: backend.awaited) as live,
            ):
                if not (self.prepared.experiment.rounds or self.prepared.experiment.start_from):
                    return describe_sites(self.prepared, backend, self.directory)
                loop = self._start(backend, live)
                live.follow(
                    loop, None if backend.in_process else self.prepared.experiment.server.round_seconds
                )
                self._train(loop, backend)
        finally:
            torch.set_num_threads(threads)
        return self._conclude(loop, backend)

    def _conclude(self, loop: Loop, backend: Backend) -> Result:
        roster, verdict, best = backend.roster, loop.verdict(), loop.writer.best
        if best and loop.writer.metrics and not best.round:
            log.warning("No evaluation had a value for %s, so no model is the best.", best.metric)
        counted = loop.counted()
        ending = {"best": best and best.describe(), "dropped_out": roster.names(counted & backend.missing())}
        self.directory.add_metadata(verdict._asdict() | {key: own for key, own in ending.items() if own})
        if self.metrics:
            self.metrics.finish(incomplete=verdict.verdict == "incomplete")
        never_counted = roster.names(~counted & (roster.target > 0))
        return Result.of(StoredRun.open(self.directory.path), never_counted, self.prepared.task.source)

    def _start(self, backend: Backend, live: LiveRun) -> Loop:
        experiment, roster, say = self.prepared.experiment, backend.roster, self.progress.say
        if self.metrics:
            self.metrics.watch(
                experiment.rounds,
                backend.grid.answers,
                clients=lambda: int((~roster.excluded).sum()),
                clients_connected=lambda: len(backend.grid.get_node_ids()),
                clients_awaited=lambda: backend.awaited,
                clients_idle=lambda: backend.grid.idle_clients,
                paused=lambda: live.paused,
            )
        observers = [observer for observer in (self.progress, self.metrics, *self.observers) if observer]
        loop = build_loop(self.prepared, self.directory, backend, self.device, observers, self.jobs, live)
        if done := loop.snapshot.state.round:
            say(f"Resuming after round {done} of {experiment.rounds}.")
            if self.metrics:
                self.metrics.resume(
                    done - bool(loop.writer.unwritten), loop.snapshot.elapsed, loop.writer.metrics
                )
        if self.metrics and loop.snapshot.privacy.get("unit"):
            self.metrics.show_privacy(loop.snapshot.privacy)
        if not experiment.rounds:
            return loop
        clients = (~roster.excluded).sum()
        cohort = min(experiment.clients.per_round or clients, clients)
        say(f"Strategy {experiment.strategy.name}: {cohort:,} of {clients:,} clients a round.")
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
            if all_budgets_spent(loop.snapshot.state, backend.roster.target):
                log.warning("Stopping, as every site has spent its privacy budget.")
        except InterruptedRunError:
            if done := loop.snapshot.state.round:
                log.warning(
                    "Stopped after round %d. To go on, add: --out %s --resume", done, self.directory.path
                )
            raise
        except DivergenceError as error:
            self.directory.add_metadata({"diverged": {"culprit": loop.divergence.culprit}})
            raise DivergenceError(
                f"Training diverged: {error}. {_likely_cause(experiment, loop.divergence.culprit)} "
                f"The last good model is in {self.directory.path / MODEL}."
            ) from None
