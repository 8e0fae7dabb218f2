"""The time, memory and size of `fedtide report` and `fedtide diagnose` on long generated ledgers.

python benchmarks/report.py [FOLDER]

The ledgers have the fields that a FedAvg run writes, with made-up values. FOLDER keeps them and the reports.
Exits with 1 if a report of 300,000 rounds and 250 clients takes over 30 s or 10 MB.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w

PER_ROUND = 10
SECONDS = {"wait": 1e-4, "plan": 5e-4, "download": 0.01, "train": 0.06, "upload": 0.02, "stragglers": 0.03}
# Name: rounds, clients, and who is online in a round.
CASES = {
    "cycle": (300_000, 250, lambda random, clients, round: clients // 50 == (round - 1) // 100 % 5),
    # The longest lines: a quarter of the clients come or go in every round.
    "coin-flips": (300_000, 250, lambda random, clients, round: random.random(250) < 0.3 - clients / 1000),
    "many-clients": (
        2_000,
        100_000,
        lambda random, clients, round: clients // 20_000 == (round - 1) // 40 % 5,
    ),
}


def generate(folder, rounds, count, online_in):
    folder.mkdir(parents=True)
    experiment = {
        "rounds": rounds,
        "task": {"name": "fashion-mnist"},
        "clients": {"count": count, "per_round": PER_ROUND},
        "strategy": {"name": "fedavg"},
        "evaluation": {"every": 10},
    }
    (folder / "experiment.toml").write_text(tomli_w.dumps(experiment))
    (folder / "run.json").write_text(json.dumps({"format": 1, "remembers_clients": False}))
    random, clients, before = np.random.default_rng(0), np.arange(count), np.zeros(count, bool)
    ids = np.array([str(client) for client in clients], object)
    with (folder / "rounds.jsonl").open("w") as ledger:
        for round in range(1, rounds + 1):
            online = online_in(random, clients, round)
            asked = ids[random.permutation(np.flatnonzero(online))[:PER_ROUND]].tolist()
            late = int(random.random() < 0.1)
            loss = 0.4 + 20 / (10 + round**0.6)
            record = {
                "round": round,
                "asked": asked,
                "weights": {id: 1 / (len(asked) - late) for id in asked[late:]},
                "missed": dict.fromkeys(asked[:late], "deadline"),
                "reachable": int(online.sum()),
                "online": ids[online & ~before].tolist(),
                "offline": ids[before & ~online].tolist(),
                "lr": 0.01,
                "steps": 5,
                "update_norm": 0.0123456,
                "influence": {id: float(f"{0.05 / (len(asked) - late):.4g}") for id in asked[late:]},
                "train_loss": float(f"{loss * random.uniform(0.5, 1):.6g}"),
                "time": round * 0.125,
                "seconds": SECONDS,
                "bytes": {"sent": 9143440, "received": 9143440},
            }
            if round % 10 == 0:
                swung = loss + 0.2 * (1 + np.sin(2 * np.pi * round / 500))
                record["metrics"] = {"loss": swung, "accuracy": 1 - swung / 3}
                record["metrics"] |= {"averaged_loss": loss, "averaged_accuracy": 1 - loss / 3}
            ledger.write(json.dumps(record, separators=(",", ":")) + "\n")
            before = online


def cost(*arguments):
    """Wall seconds, processor seconds and peak megabytes of a whole command."""
    began, quiet = time.monotonic(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    command = [sys.executable, "-m", "fedtide", *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    assert status == 0, command
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(root):
    within = True
    for name, (rounds, clients, online_in) in CASES.items():
        folder = root / name
        if not folder.exists():
            generate(folder, rounds, clients, online_in)
        ledger = (folder / "rounds.jsonl").stat().st_size / 1e6
        print(f"{name}: {rounds:,} rounds, {clients:,} clients, a ledger of {ledger:.0f} MB")
        for command in "diagnose", "report":
            wall, processor, memory = cost(command, folder)
            print(f"  {command:<9}{wall:5.1f} s ({processor:.1f} s on a core), {memory:.0f} MB of memory")
        size = (folder / "report.html").stat().st_size / 1e6
        print(f"  the page is {size:.1f} MB", flush=True)
        within &= size < 10 and wall < 30
    return 0 if within else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else scratch)))
