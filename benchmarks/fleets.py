"""The default strategy and FedAvg under many kinds of availability, on FashionMNIST with the mlp.

python benchmarks/fleets.py [SEEDS]

It adds three traces to the variants of the preset `fashion-fleets`, and takes up where it was stopped.
"""

import sys
import tomllib
from pathlib import Path

import numpy as np

import fedtide
from fedtide.comparison.table import as_text
from fedtide.experiment.loading import locate
from fedtide.trace import write_trace

OUT = Path("runs/fleets")
CLIENTS, ROUNDS = 250, 2000
LABEL = np.arange(CLIENTS) // 25
TIME = np.arange(ROUNDS)[:, None]


def day_and_night(random):
    """Days of 100 rounds. Each label has its own half of the day, and a rate from 0.5 down to 0.02."""
    awake = (TIME + 10 * LABEL) % 100 < 50
    return awake & (random.random(awake.shape) < np.geomspace(0.5, 0.02, 10)[LABEL])


def empty_nights(random):
    """Everybody for 100 rounds, then nobody for 150."""
    return np.broadcast_to((TIME + 100) % 250 < 100, (ROUNDS, CLIENTS))


def night_owls(random):
    """The same, but three clients stay up."""
    return empty_nights(random) | np.isin(np.arange(CLIENTS), random.choice(CLIENTS, 3, replace=False))


def trace(pattern):
    online = pattern(np.random.default_rng(0))
    before, ids = np.vstack([np.zeros(CLIENTS, bool), online[:-1]]), np.arange(CLIENTS).astype(str)
    changes = [
        (round + 1, ids[now & ~then].tolist(), ids[then & ~now].tolist())
        for round, (now, then) in enumerate(zip(online, before, strict=True))
    ]
    path = OUT.absolute() / f"{pattern.__name__}.csv"
    if not path.exists():
        write_trace(path, ids.tolist(), changes, ROUNDS, 60)
    return {"availability": {"kind": "trace", "file": str(path), "round_seconds": 60}}


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    experiment = tomllib.loads(locate("fashion-fleets").read_text())
    for pattern in day_and_night, empty_nights, night_owls:
        experiment["compare"]["variants"][pattern.__name__.replace("_", "-")] = trace(pattern)
    seeds = int(sys.argv[1]) if sys.argv[1:] else 2
    for name in "auto", "fedavg":
        result = fedtide.compare(experiment | {"strategy": {"name": name}}, seeds=seeds, out=OUT / name)
        print(f"{name}\n{as_text(result.rows)}\n", flush=True)
