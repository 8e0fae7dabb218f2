"""A task of any size whose clients do no training, and a real `fedtide server` to run it on."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import tomli_w
import torch

from fedtide import Task
from fedtide.runtime.allocator import reuse_memory
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.messages import training
from fedtide_proto.messages.setup import OPTION
from fedtide_proto.messages.training import Update
from fedtide_proto.wire.address import Address

os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "OMP_NUM_THREADS": "1"}
torch.set_num_threads(1)
# The benchmarks' own processes never open a channel, so forking them is safe, and saves importing torch.
fork = multiprocessing.get_context("fork")


def make_task(parameters: int):
    return Task(
        model=lambda: torch.nn.Linear(parameters, 1, bias=False),
        loss=lambda output, target: output.mean(),
        client_data=lambda client: [(torch.zeros(1), 0)],
    )


class Idle(Handlers):
    """Decodes each request and encodes an update, as a real client does."""

    def __init__(self, parameters, nap=lambda client, round: 0):
        shared = {"seed": 0, f"{OPTION}name": None, f"{OPTION}parameters": None}
        super().__init__(make_task(parameters), shared, "cpu")
        self._delta, self._nap = torch.randn(parameters).mul_(1e-3), nap

    def train(self, client, request, state):
        weights = self.runtime(state).format.read_model(request["arrays"])
        round = training.read_work(request).round
        if seconds := self._nap(client, round):
            time.sleep(seconds)
        return self.runtime(state).format.write_update(
            Update(self._delta, weights.float_buffers, weights.int_buffers, 1, 1.0), round, client
        )


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def connect(address, ids, parameters, certs=None, **idle):
    reuse_memory()  # As `fedtide client` does.
    Connection(client_app(Idle(parameters, **idle)), ClientOptions(Address.parse(address), ids, certs)).run()


@contextmanager
def forked(target, calls, **keywords):
    processes = [fork.Process(target=target, args=call, kwargs=keywords, daemon=True) for call in calls]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


class Server:
    """`fedtide server` with its ledger, metrics and checkpoints."""

    def __init__(self, parameters, clients, rounds, *arguments, per_round=None, strategy="fedavg", **server):
        self._folder = tempfile.TemporaryDirectory()
        self.folder, self.address, self.metrics = Path(self._folder.name), free_address(), free_address()
        experiment = {
            "rounds": rounds,
            "task": {"name": f"{__file__}:make_task", "parameters": parameters},
            "clients": {"count": clients, "per_round": per_round or clients, "own_options": ["code"]},
            "evaluation": {"sites": False},  # The clients have no folder for a model.
            "strategy": {"name": strategy},
            "server": server,
        }
        (self.folder / "experiment.toml").write_text(tomli_w.dumps(experiment))
        self._command = [sys.executable, "-m", "fedtide", "server", "experiment.toml", "--out", "run"]
        self._command += ["--listen", self.address, "--metrics", self.metrics, "--linger", "0", *arguments]

    def __enter__(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self._folder.cleanup()

    def finish(self):
        """The ledger. Afterwards `peak` is the most memory that the server held, in bytes."""
        self.peak = peak_memory(self.process)
        assert self.process.returncode == 0, (self.folder / "log").read_text()
        return self.ledger()

    def ledger(self):
        path = self.folder / "run/rounds.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def peak_memory(process):
    """Wait for a process. Its rusage would include what its parent held when it was started."""
    peak = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                peak = int(line.split()[1]) * 1024
        time.sleep(0.05)
    return peak


def mean_round(times, skip=3):
    """Milliseconds a round, from the times at which rounds ended. A mean, so that checkpoints count."""
    return 1000 * (times[-1] - times[skip - 1]) / (len(times) - skip)


def time_rounds(parameters, processes, rounds, *, clients=None, tls=False, **options):
    """Milliseconds a round, and the server's peak memory."""
    ids = [str(n) for n in range(clients or processes)]
    arguments = ("--certs", "certs/server") if tls else ()
    server = Server(parameters, len(ids), rounds, *arguments, **options)
    if tls:
        command = [sys.executable, "-m", "fedtide", "certs", "init", "--id", ",".join(ids)]
        subprocess.run(command, cwd=server.folder, check=True, capture_output=True)
    calls = [
        (server.address, ids[n::processes], parameters, server.folder / f"certs/clients/{n}" if tls else None)
        for n in range(processes)
    ]
    with server, forked(connect, calls):
        lines = server.finish()
    assert not any(line["missed"] for line in lines)
    return mean_round([line["time"] for line in lines]), server.peak
