"""An empty round under secure aggregation, against a plain one and against Flower's SecAgg+ on the same Grid.

python benchmarks/secure.py [TURNS]

The contenders take turns, and the median counts. Processor time is that of the server and all its clients.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from empty import Server, forked, free_address, make_task
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

from fedtide.flower import join, serve
from fedtide.runtime.allocator import reuse_memory
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.messages.setup import OPTION
from fedtide_proto.messages.training import Update
from fedtide_proto.secure_aggregation.primitives import threshold
from fedtide_proto.wire.address import Address

PARAMETERS, CLIENTS = 228_586, 10
ENDLESS, WARM_UP = 10**6, 2
DELTA = torch.randn(PARAMETERS).mul_(1e-3)


class Untrained(Handlers):
    """A whole client, except that its trainer returns a fixed update."""

    def train(self, client, request, state):
        self.runtime(state).trainer.train = lambda sent, *_: [Update(DELTA, *sent[1:], 1, 1.0)]
        return super().train(client, request, state)


def our_client(address, id):
    handlers = Untrained(
        make_task(PARAMETERS), {"seed": 0, f"{OPTION}name": None, f"{OPTION}parameters": None}, "cpu"
    )
    Connection(client_app(handlers), ClientOptions(Address.parse(address), [str(id)])).run()


def ours(rounds, secure):
    server = Server(PARAMETERS, CLIENTS, ENDLESS, "--set", f"privacy.secure_aggregation={secure}".lower())
    with server, forked(our_client, [(server.address, n) for n in range(CLIENTS)]) as clients:
        times = measure([server.process, *clients], server.folder / "run/rounds.jsonl", rounds)
        assert all(len(line["weights"]) == CLIENTS for line in server.ledger())
    return times


class Fixed(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + DELTA.numpy()], 1000, {}


def flower_client(address, id):
    logging.disable(logging.WARNING)
    app = ClientApp(lambda context: Fixed().to_client(), mods=[secaggplus_mod])
    join(app, address, node_config={"partition-id": id})


def flower_server(address, progress):
    """Every client shares with every other, with the same threshold as Fedtide's."""
    logging.disable(logging.WARNING)
    app = ServerApp()

    def note(round, arrays, config):
        assert abs(arrays[0][0] - round * float(DELTA[0])) < 1e-5 * (round + 1)
        with progress.open("a") as file:
            print(round, file=file)

    @app.main()
    def main(grid, context):
        while len(grid.get_node_ids()) < CLIENTS:
            time.sleep(0.05)
        start = ndarrays_to_parameters([np.zeros(PARAMETERS, np.float32)])
        strategy = FedAvg(
            min_fit_clients=CLIENTS, fraction_evaluate=0, initial_parameters=start, evaluate_fn=note
        )
        workflow = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=threshold(CLIENTS, 0))
        DefaultWorkflow(workflow)(grid, LegacyContext(context, ServerConfig(ENDLESS), strategy))

    serve(app, address)


def flower(rounds):
    address = free_address()
    with (
        tempfile.TemporaryDirectory() as folder,
        forked(flower_client, [(address, n) for n in range(CLIENTS)]) as clients,
        forked(flower_server, [(address, progress := Path(folder, "rounds"))]) as server,
    ):
        return measure([*server, *clients], progress, rounds)


def measure(processes, progress, rounds):
    """Milliseconds a round, by the clock and of processor time. `progress` gains a line in each round."""
    watched = [psutil.Process(process.pid) for process in processes]

    def after(lines):
        while (done := progress.read_bytes().count(b"\n") if progress.exists() else 0) < lines:
            assert all(process.status() != psutil.STATUS_ZOMBIE for process in watched), "a process ended"
            time.sleep(0.02)
        return np.array([done, time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in watched)])

    first = after(WARM_UP)
    done, *seconds = after(first[0] + rounds) - first
    return 1000 * np.array(seconds) / done


if __name__ == "__main__":
    reuse_memory()
    contenders = {
        "Plain": lambda: ours(150, secure=False),
        "Secure aggregation": lambda: ours(15, secure=True),
        "Flower's SecAgg+": lambda: flower(4),
    }
    turns = [[run() for run in contenders.values()] for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    times = np.median(turns, axis=0)
    print(f"{PARAMETERS:,} parameters, {CLIENTS} processes")
    for name, (clock, processor), ratios in zip(contenders, times, times / times[0], strict=True):
        print(f"  {name:<20}{clock:7.0f} ms {ratios[0]:6.1f} ×   CPU {processor:7.0f} ms {ratios[1]:6.1f} ×")
