"""The three ways in which Fedtide itself runs a prepared experiment."""

import glob
import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from fedtide.experiment.loading import Source, locate, name_of
from fedtide.experiment.prepared import Prepared
from fedtide.result import Result
from fedtide.runtime.backends import Fleet, RemoteFleet
from fedtide.runtime.processes import cores, launched, process_count
from fedtide.runtime.progress import Progress
from fedtide.runtime.simulation import SimulatedFleet
from fedtide.session import Session
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.storage.file_names import METADATA
from fedtide_server.storage.run_directory import RunDirectory, Start
from fedtide_server.transport.grpc.server import GrpcServer

log = logging.getLogger("fedtide")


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


@dataclass
class Job:
    prepared: Prepared
    directory: RunDirectory
    device: str = "auto"
    metrics: Metrics | None = None
    progress: Progress = field(default_factory=Progress)

    def simulate(self, workers: int | None = None) -> Result:
        workers = workers or max(1, cores() // self.prepared.experiment.local.threads)
        with self.directory:
            return self.on(SimulatedFleet(self.prepared, self.device, workers))

    def serve(
        self, address: Address, until: ExitStack, certs: Path | None = None, insecure: bool = False
    ) -> Result:
        """Clients that come too late are told that the run is over, `until` that stack closes."""
        listener = GrpcServer(address, self.prepared.experiment.clients.ids, certs=certs, insecure=insecure)
        with self.directory:
            until.enter_context(listener)
            log.info("Listening on %s%s.", listener.address, " with mutual TLS" if certs else "")
            if not (certs or address.is_loopback):
                log.warning("With --insecure, whoever can reach this port can read the model and join.")
            result = self.on(RemoteFleet(self.prepared, listener.grid))
        listener.finish()
        return result

    def run(self, processes: int | None = None) -> Result:
        experiment = self.prepared.experiment
        count = process_count(experiment, processes)
        with (
            self.directory,
            GrpcServer(Address("127.0.0.1", 0), experiment.clients.ids) as listener,
            launched(experiment, listener.address, count, self.device, listener.grid),
        ):
            log.info("Starting %d client processes.", count)
            return self.on(RemoteFleet(self.prepared, listener.grid, launched=True))

    def on(self, fleet: Fleet) -> Result:
        """Run in the directory, which the caller holds open."""
        return Session(self.prepared, self.directory, fleet, self.device, self.metrics, self.progress).run()
