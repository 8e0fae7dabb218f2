"""Measures the parts of a simulated round of 64 clients, and adds them up for any number of workers.

python benchmarks/workers.py [WORKLOAD ...]
"""

import json
import math
import multiprocessing
import socket
import statistics
import sys
import tempfile
import time

import torch
from flwr.app import RecordDict
from torch.utils.data import TensorDataset
from workloads import CLIENTS, OWN, pin, pin_workers

import fedtide
from fedtide.runtime.executors.link import SocketLink
from fedtide_proto.messages.training import write_tensors

COHORT, TRIPS = 64, 50
NETWORK_BYTES_A_SECOND = 1.25e9


def rounds(workload, workers):
    """The median seconds of a round's training, and of the rest of it but for checkpoints."""
    data = workload.tensors()
    task = fedtide.Task(
        model=workload.model,
        loss=torch.nn.functional.cross_entropy,
        client_data=lambda id: TensorDataset(*data[int(id)]),
    )
    experiment = {
        "rounds": 4,
        "clients": {"count": CLIENTS, "per_round": COHORT},
        "local": {"steps": 5, "batch_size": 16, "lr": 0.01},
        "strategy": {"name": "fedavg"},
    }
    with tempfile.TemporaryDirectory() as folder:
        out = fedtide.simulate(
            experiment, task=task, out=folder, device="cpu", workers=workers, on_round=pin_workers
        ).directory
        lines = list(map(json.loads, (out / "rounds.jsonl").read_text().splitlines()))
    parts = [(line["seconds"].pop("train"), sum(line["seconds"].values())) for line in lines[1:]]
    return list(map(statistics.median, zip(*parts, strict=True)))


def transfer(parameters):
    """The seconds that a model or an update takes to reach another process."""
    near, far = map(SocketLink, socket.socketpair())
    echo = multiprocessing.get_context("fork").Process(
        target=lambda: [far.send(*far.receive()) for _ in range(TRIPS)]
    )
    echo.start()
    pin([echo.pid])
    body, times = RecordDict({"arrays": write_tensors({"parameters": torch.ones(parameters)})}), []
    for _ in range(TRIPS):
        began = time.perf_counter()
        near.send({}, [body])
        near.receive()
        times.append((time.perf_counter() - began) / 2)
    echo.join()
    return statistics.median(times)


def predict(client, server, message, workers):
    """The first process sends each worker the model, trains its own share, and reads each other update."""
    share = math.ceil(COHORT / workers)
    return share * client + (workers - 1 + COHORT - share) * message + server


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("Milliseconds. The figures for 2, 8 and 64 workers are added up from the parts.")
    print("| Model | A client | A message | The server | 1 | 2, measured | 2 | 8 | 64 | 64 over 10 Gbit/s |")
    for name in sys.argv[1:] or ("resnet-steps", "cnn-steps"):
        parameters = sum(tensor.numel() for tensor in OWN[name].model().parameters())
        (training, server), two = rounds(OWN[name], 1), sum(rounds(OWN[name], 2))
        client, one, message = training / COHORT, training + server, transfer(parameters)
        figures = [
            client,
            message,
            server,
            one,
            two,
            *(predict(client, server, message, n) for n in (2, 8, 64)),
        ]
        figures.append(predict(client, server, max(message, 4 * parameters / NETWORK_BYTES_A_SECOND), 64))
        print(f"| {name} |", " | ".join(f"{1000 * seconds:.2f}" for seconds in figures), "|")
