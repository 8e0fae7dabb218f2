"""Time and memory at ten times the clients, the cohort, the model and the rounds, and of starting up.

python benchmarks/growth.py [simulated] [networked] [start]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tomli_w
import torch
from empty import mean_round, peak_memory, time_rounds
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fedtide import Task

COMMAND = Path(sys.executable).parent / "fedtide"


def make_task(*, clients, hidden: int):
    """Twenty examples of 32 numbers for each client."""
    data = TensorDataset(torch.randn(20 * len(clients), 32), torch.randint(10, [20 * len(clients)]))
    return Task(
        model=lambda: nn.Sequential(nn.Linear(32, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        loss=nn.functional.cross_entropy,
        client_data=lambda id: Subset(data, range(20 * int(id), 20 * int(id) + 20)),
    )


def simulate(clients=1000, per_round=10, hidden=256, rounds=1000):
    experiment = {
        "rounds": rounds,
        "task": {"name": f"{__file__}:make_task", "hidden": hidden},
        "clients": {"count": clients, "per_round": per_round},
        "local": {"steps": 5, "batch_size": 16, "lr": 0.01},
        "strategy": {"name": "fedavg"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "experiment.toml").write_text(tomli_w.dumps(experiment))
        command = [COMMAND, "simulate", "experiment.toml", "--out", "run"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peak = peak_memory(process)
        assert process.returncode == 0
        with Path(folder, "run/rounds.jsonl").open() as ledger:
            return mean_round([json.loads(line)["time"] for line in ledger]), peak


def network(clients=100, per_round=10, parameters=100_000, rounds=200):
    return time_rounds(parameters, 4, rounds, clients=clients, per_round=per_round)


def show(title, run, changes):
    print(title)
    for change in ({}, *changes):
        milliseconds, peak = run(**change)
        name = ", ".join(f"{key} {value:,}" for key, value in change.items()) or "base"
        print(f"  {name:<48}{milliseconds:8.2f} ms a round{peak / 1e6:8.0f} MB", flush=True)


def simulated():
    changes = [{"clients": 10_000}, {"per_round": 100}, {"hidden": 2560}, {"rounds": 10_000}]
    changes += [{"clients": 100_000, "per_round": 100, "rounds": 300}]
    show("Simulated: 1,000 clients, 10 a round, 256 hidden units, 1,000 rounds", simulate, changes)


def networked():
    changes = [{"clients": 1000}, {"per_round": 100}, {"parameters": 1_000_000}, {"rounds": 2000}]
    show(
        "Networked: 100 clients in 4 processes, 10 a round, 100,000 parameters, 200 rounds", network, changes
    )


def start():
    def once(arguments):
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            subprocess.run([COMMAND, *arguments.split()], cwd=folder, check=True, capture_output=True)
            return time.monotonic() - began

    for arguments in "--help", "run demo --processes 4":
        print(f"fedtide {arguments}: {median(once(arguments) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (simulated, networked, start)}
    for name in sys.argv[1:] or sections:
        sections[name]()
