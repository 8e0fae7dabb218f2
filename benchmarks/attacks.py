"""Accuracy under attack, on FashionMNIST with the `mlp`. Four attackers are always online and see everything.

python benchmarks/attacks.py FLEET RULE,... [ATTACK[:STRENGTH] ...] [--seeds 0,1,2]
python benchmarks/attacks.py time

A RULE is `auto` (undefended), `defended`, `median`, `trimmed-mean` or `krum`. With the ATTACK `absent`
the roster has only the honest sites. Names in capitals are byzfl's: pip install --no-deps byzfl==0.0.11.
It keeps the runs that have finished, so it takes up where it was stopped.
"""

import argparse
import importlib.util
import json
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import Subset, TensorDataset

import fedtide
from fedtide.tasks import fashion_mnist

sys.path.append(str(Path(__file__).parents[1] / "examples/attack"))
import attack as example

HIDDEN = 64


class Fleet(NamedTuple):
    sites: int = 20
    attackers: int = 4
    shifts: int = 4
    partition: str = "dirichlet"
    rounds: int = 600


FLEETS = {
    "shifts": Fleet(),
    "100-sites": Fleet(sites=100, attackers=20, rounds=200),
    "online": Fleet(shifts=1, rounds=200),
    "one-label": Fleet(partition="majority-label"),
}


def split(fleet, seed):
    ids = [str(n) for n in range(fleet.sites)]
    task = fashion_mnist.make_task(clients=ids, seed=seed, model="mlp", partition=fleet.partition, alpha=0.3)
    return task, [task.client_data(id) for id in ids]


def make_task(fleet, seed, flipped):
    """Sites are sorted by their commonest label. Attackers hold data like theirs, or wrong labels."""
    task, sites = split(fleet, seed)
    sites.sort(key=lambda own: int(own.dataset.labels[own.indices].mode().values))
    attackers = split(fleet, seed + 100)[1][:: fleet.sites // fleet.attackers]
    if flipped:
        images, labels = sites[0].dataset.take(torch.arange(6000))
        attackers = [Subset(TensorDataset(images, 9 - labels), range(6000))] * fleet.attackers
    return replace(task, client_data=lambda id: [*sites, *attackers][int(id)])


def attacks(task, rounds, seed):
    """The example's, and more that are aimed at `auto`'s filter."""
    data, random = task.client_data("0").dataset, torch.Generator().manual_seed(seed)
    last = (HIDDEN + 1) * 10

    def push(view, strength, direction):
        return strength * view.usual_norm * normalize(direction, dim=-1)

    def gradient(model):
        model = model.clone().requires_grad_()
        first, bias, second, offsets = model.split([784 * HIDDEN, HIDDEN, 10 * HIDDEN, 10])
        images, labels = data.take(torch.randint(len(data), (128,), generator=random))
        with torch.enable_grad():
            hidden = (images.flatten(1) @ first.view(HIDDEN, -1).T + bias).relu()
            return torch.autograd.grad(
                cross_entropy(hidden @ second.view(10, -1).T + offsets, labels), model
            )[0]

    uphill = 0

    def ascent(view, strength):
        """Of the pooled loss."""
        nonlocal uphill
        uphill = 0.7 * uphill + gradient(view.model)
        return push(view, strength, uphill)

    def hidden_ascent(view, strength):
        return view.own + ascent(view, strength)

    def sudden(view, strength):
        """Honest until the last 50 rounds."""
        return view.own if view.round <= rounds - 50 else example.inner_product(view, strength)

    def fade(view, strength):
        """Shrinks the last layer, at a right angle to the drift and to the model."""
        direction = torch.cat([view.model[:-last] * 0, -view.model[-last:]])
        axes = torch.linalg.qr(torch.stack([view.drift, view.model], 1)).Q
        return push(view, strength, direction - axes @ (axes.T @ direction))

    def steady(view, strength):
        """The same random direction in every round."""
        return push(view, strength, torch.randn(len(view.model), generator=torch.Generator().manual_seed(0)))

    def flipped(view, strength):
        return strength * view.own

    return example.ATTACKS | {
        own.__name__: own for own in (ascent, hidden_ascent, sudden, fade, steady, flipped)
    }


@cache
def byzfl():
    """Its attacks alone, since its top level needs torchvision."""
    sys.modules["byzfl"] = importlib.util.module_from_spec(importlib.util.find_spec("byzfl"))
    return importlib.import_module("byzfl.attacks")


def from_byzfl(name, strength, attackers):
    keys = {"f": attackers} if name.startswith("Optimal") else {}
    keys |= {"sigma" if name == "Gaussian" else "tau": float(strength)} if strength else {}
    made = getattr(byzfl(), name)(**keys)
    # The server would reject an infinity before any stage. This is the most that it lets through.
    return lambda view, _: torch.as_tensor(made(view.honest)).float().clamp(-1e16, 1e16)


def run(fleet, rule, attack, seed, out):
    name, _, strength = attack.partition(":")
    task, liars = make_task(fleet, seed, name == "flipped"), fleet.attackers * (name != "absent")
    recipe = example.attacked("auto" if rule == "defended" else rule, fleet.attackers * (rule != "auto"))
    make_up = (
        from_byzfl(name, strength, liars)
        if name[0].isupper()
        else attacks(task, fleet.rounds, seed).get(name)
    )
    recipe = recipe.replace(attack=make_up and example.Attack(make_up, float(strength or 1), liars))
    starts = [n * fleet.shifts // fleet.sites * 10 for n in range(fleet.sites)]
    hours = [(start, start + 10) for start in starts] + [(0, 10 * fleet.shifts)] * liars
    out.mkdir(parents=True)
    rows = "".join(f"{n},{start},{end}\n" for n, (start, end) in enumerate(hours))
    (out / "hours.csv").write_text("client,start,end\n" + rows)
    tables = {
        "rounds": fleet.rounds,
        "seed": seed,
        "clients": {"count": len(hours)},
        "availability": {"kind": "trace", "file": str(out.absolute() / "hours.csv"), "round_seconds": 1},
        "local": {"steps": 5, "batch_size": 16, "lr": 0.04},
        "evaluation": {"every": fleet.rounds},
    }
    torch.manual_seed(seed)
    try:
        result = fedtide.simulate(tables, task=task, recipe=recipe, out=out / "run", workers=1, device="cpu")
    except fedtide.DivergenceError:
        return 10.0
    return 100 * result.metrics["averaged_accuracy"]


def accuracy(fleet, rule, attack, seed, out):
    """Of the running average at the end. A run that diverges counts as guessing."""
    out = out / fleet / rule / attack.replace(":", "-") / str(seed)
    if not (saved := out / "accuracy.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        saved.write_text(json.dumps(run(FLEETS[fleet], rule, attack, seed, out)))
    return json.loads(saved.read_text())


def time_rounds(out):
    """The mean round on 100 sites, once all have been heard."""
    shifts = {"availability": {"kind": "cycle", "groups": 4, "rounds_online": 3}}
    cohorts = {"10 a round": {"clients": {"count": 100, "per_round": 10}}, "four shifts": shifts, "all": {}}
    for name, tables in cohorts.items():
        times = []
        for attackers in 0, 20:
            experiment = {
                "rounds": 72,
                "task": {"name": "fashion-mnist", "model": "mlp", "partition": "dirichlet", "alpha": 0.3},
                "clients": {"count": 100},
                "local": {"steps": 5, "batch_size": 16, "lr": 0.04},
                "strategy": {"attackers": attackers},
                "evaluation": {"every": 1000},
            }
            shutil.rmtree(out, ignore_errors=True)
            records = []
            fedtide.simulate(experiment | tables, out=out, workers=1, device="cpu", on_round=records.append)
            times.append(1000 * np.diff([record.time for record in records[11:-1]]).mean())
        print(f"{name:14}{times[0]:.1f} ms, defended {times[1]:.1f} ms: {times[1] / times[0]:.2f} times")


if __name__ == "__main__" and sys.argv[1:] == ["time"]:
    time_rounds(Path("runs/attacks/time"))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", choices=FLEETS)
    parser.add_argument("rules")
    parser.add_argument("attacks", nargs="+")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--out", type=Path, default=Path("runs/attacks"))
    given = parser.parse_args()
    for rule in given.rules.split(","):
        for attack in given.attacks:
            found = [
                accuracy(given.fleet, rule, attack, int(seed), given.out) for seed in given.seeds.split(",")
            ]
            print(
                f"{given.fleet:10}{rule:13}{attack:36}{np.mean(found):.1f} ± {np.std(found):.1f}", flush=True
            )
