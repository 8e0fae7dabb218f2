"""Buffered `auto` against `fedbuff` and against waiting for all, when speeds differ tenfold by label.

python benchmarks/slow_clients.py [simulated] [networked]
"""

import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

import fedtide
from fedtide.tasks import fashion_mnist

SLOWNESS = np.geomspace(1, 10, 10).round(2).tolist()
"""Of the clients that hold mostly each label."""
STEPS, BATCH = 5, 16
NAP = 0.1
"""The seconds that the fastest real client takes."""


class Slow:
    """A data set that takes a given time for each round's examples."""

    def __init__(self, examples, seconds):
        self._inputs, self._targets = examples.dataset.take(examples.dataset.labels.new(examples.indices))
        self._seconds, self._read = seconds, 0

    def __len__(self):
        return len(self._targets)

    def __getitem__(self, row):
        self._read += 1
        if self._read % (STEPS * BATCH) == 0:
            time.sleep(self._seconds)
        return self._inputs[row], self._targets[row]


def make_task(clients, seed):
    task = fashion_mnist.make_task(clients=clients, seed=seed, model="mlp")
    return replace(task, client_data=lambda id: Slow(task.client_data(id), NAP * SLOWNESS[int(id)]))


def accuracy(train, task, clients, at_work, buffer, name, seconds, **tables):
    """Of the running average, at the end."""
    experiment = {
        "rounds": 10**6,
        "time_limit": seconds,
        "task": task,
        "clients": {"count": clients, "per_round": at_work},
        "local": {"steps": STEPS, "batch_size": BATCH, "lr": 0.01},
        "strategy": {"name": name},
        "server": {} if name == "fedavg" else {"buffer": buffer},
        "evaluation": {"every": 10**6},
    }
    with tempfile.TemporaryDirectory() as folder:
        return 100 * train(experiment | tables, out=f"{folder}/run").metrics["averaged_accuracy"]


def race(title, seconds, *fleet, **tables):
    """FedAvg waits for all, and gets four times as long."""
    print(title)
    for name, own in ("auto", seconds), ("fedbuff", seconds), ("fedavg", 4 * seconds):
        print(f"  {name:8}after {own:5} s  {accuracy(*fleet, name, own, **tables):.1f}", flush=True)


def simulated():
    task, clock = {"name": "fashion-mnist", "model": "mlp"}, {"seconds": SLOWNESS}
    race("10 clients, all at work, buffer 2", 1500, fedtide.simulate, task, 10, 10, 2, availability=clock)
    race("250 clients, 20 at work, buffer 5", 1500, fedtide.simulate, task, 250, 20, 5, availability=clock)


def networked():
    def run(experiment, out):
        return fedtide.run(experiment, out=out, processes=10)

    race("10 client processes, buffer 2", 40, run, {"name": f"{__file__}:make_task"}, 10, 10, 2)


if __name__ == "__main__":
    for section in sys.argv[1:] or ("simulated", "networked"):
        {"simulated": simulated, "networked": networked}[section]()
