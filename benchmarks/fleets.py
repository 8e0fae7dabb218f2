"""The default strategy and FedAvg on many kinds of fleet, on FashionMNIST.

python benchmarks/fleets.py [--seeds N] [--methods auto,fedavg,...] [FLEET ...]

`fedavg-3x` is FedAvg with three times the step size, and `online` is FedAvg with everybody always online.
It keeps the runs that have finished, so it takes up where it was stopped.
"""

import argparse
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np

import fedtide
from fedtide.experiment.loading import flatten, locate
from fedtide.trace import write_trace

CLIENTS, ROUNDS = 250, 2000
LABEL = np.arange(CLIENTS) // 25
TIME = np.arange(ROUNDS)[:, None]
PRESET = tomllib.loads(locate("fashion-fleets").read_text())


def day_and_night(random):
    """Days of 100 rounds. Each label has its own half of the day, and a rate from 0.5 down to 0.02."""
    awake = (TIME + 10 * LABEL) % 100 < 50
    return awake & (random.random(awake.shape) < np.geomspace(0.5, 0.02, 10)[LABEL])


def empty_nights(random):
    """Everybody for 100 rounds, then nobody for 150."""
    return np.broadcast_to((TIME + 100) % 250 < 100, (ROUNDS, CLIENTS))


def quiet_nights(random):
    """The same, but three clients stay up."""
    return empty_nights(random) | np.isin(np.arange(CLIENTS), random.choice(CLIENTS, 3, replace=False))


def trace(pattern, out):
    online = pattern(np.random.default_rng(0))
    before, ids = np.vstack([np.zeros(CLIENTS, bool), online[:-1]]), np.arange(CLIENTS).astype(str)
    changes = [
        (round + 1, ids[now & ~then].tolist(), ids[then & ~now].tolist())
        for round, (now, then) in enumerate(zip(online, before, strict=True))
    ]
    path = out.absolute() / f"{pattern.__name__}.csv"
    if not path.exists():
        write_trace(path, ids.tolist(), changes, ROUNDS, 60)
    return {"availability.kind": "trace", "availability.file": str(path), "availability.round_seconds": 60}


def shifts(length, groups=5):
    return flatten({"availability": {"kind": "cycle", "groups": groups, "rounds_online": length}})


def fleets(out):
    short = {"rounds": 1000, "evaluation.every": 11}
    sites = short | shifts(20) | {"clients.count": 5, "clients.per_round": 5}
    dirichlet = {"task.partition": "dirichlet", "task.alpha": 0.3}
    return {
        **{name: flatten(variant) for name, variant in PRESET["compare"]["variants"].items()},
        **{f.__name__.replace("_", "-"): trace(f, out) for f in (day_and_night, empty_nights, quiet_nights)},
        "cycle-100": shifts(100),
        "sites-5": sites,
        "sites-5-dirichlet": sites | dirichlet,
        "sites-12": sites | dirichlet | shifts(35, 3) | {"clients.count": 12, "clients.per_round": 4},
        "sites-40": sites | shifts(50, 4) | {"clients.count": 40},
        "clients-5000": short | shifts(20) | {"clients.count": 5000},
        "large-steps": short | shifts(20) | {"local.lr": 0.05, "local.steps": 10},
        "adam": short | shifts(20) | {"local.optimizer": "adam", "local.lr": 0.001},
        "cnn": shifts(20) | {"rounds": 1000, "task.model": "cnn"},
    }


def settings(fleet, method):
    if method == "online":
        return {k: v for k, v in settings(fleet, "fedavg").items() if not k.startswith("availability")}
    name, _, factor = method.partition("-")
    lr = fleet.get("local.lr", PRESET["local"]["lr"]) * float(factor.removesuffix("x") or 1)
    return fleet | {"strategy.name": name, "local.lr": lr}


def accuracies(overrides, out):
    """Of the last model and the running average, over the last tenth of the rounds. NaN if it diverged."""
    if not (saved := out / "accuracies.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        try:
            history = fedtide.simulate("fashion-fleets", overrides=overrides, out=out, workers=1).history
            found = history[len(history) * 9 // 10 :][["accuracy", "averaged_accuracy"]].mean().tolist()
        except fedtide.DivergenceError:
            found = [np.nan, np.nan]
        saved.write_text(json.dumps(found))
    return 100 * np.array(json.loads(saved.read_text()))


def print_row(fleet, method, overrides, seeds, out):
    runs = [accuracies(overrides | {"seed": seed}, out / fleet / method / str(seed)) for seed in range(seeds)]
    (last, averaged), (_, spread) = np.mean(runs, 0), np.std(runs, 0)
    print(f"{fleet:18}{method:12}last {last:.1f}, averaged {averaged:.1f} ± {spread:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", default="auto,fedavg,fedavg-3x,fedavg-10x,online")
    parser.add_argument("--out", type=Path, default=Path("runs/fleets"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    known = fleets(given.out)
    for name in given.fleets or known:
        for method in given.methods.split(","):
            print_row(name, method, settings(known[name], method), given.seeds, given.out)
