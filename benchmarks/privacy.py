"""Accuracy against ε for both units of privacy, and under secure aggregation, on FashionMNIST.

python benchmarks/privacy.py [--seeds N] [client] [clip] [example] [secure]

It keeps the runs that have finished, so it takes up where it was stopped.
"""

import argparse
from pathlib import Path

from fleets import print_row, shifts

AVAILABILITY = {"always": {}, "shifts": shifts(20)}
FEDAVG = {"strategy.name": "fedavg"}


def private(unit, epsilon, clip):
    return {"privacy.unit": unit, "privacy.epsilon": epsilon, "privacy.delta": 1e-5, "privacy.clip": clip}


def client():
    fleet = {"rounds": 1000, "evaluation.every": 11, "clients.count": 5000, "clients.per_round": 40}
    methods = {"fedavg": FEDAVG, "auto": {}, "fedavg-8": FEDAVG | private("client", 8, 0.3)}
    methods |= {f"auto-{epsilon}": private("client", epsilon, 0.3) for epsilon in (8, 2, 4, 16)}
    return fleet, AVAILABILITY, methods


def clip():
    """`clip = "auto"` beside fixed clip norms around the best one, for three step sizes."""
    methods = {}
    for lr, norms in {
        0.003: (0.07, 0.1, 0.14, 0.2),
        0.01: (0.1, 0.15, 0.2, 0.3),
        0.03: (0.15, 0.2, 0.3, 0.45),
    }.items():
        methods |= {
            f"{lr}-{norm}": private("client", 8, norm) | {"local.lr": lr} for norm in ("auto", *norms)
        }
    return client()[0], {"always": {}}, methods


def example():
    fleet = {"rounds": 200, "evaluation.every": 3, "clients.count": 5, "clients.per_round": 5}
    fleet |= {"task.model": "linear", "task.partition": "dirichlet", "task.alpha": 0.3}
    fleet |= {"local.batch_size": 128, "local.lr": 0.1}
    methods = {"fedavg": FEDAVG, "auto": {}, "fedavg-4": FEDAVG | private("example", 4, 5)}
    methods |= {f"auto-{epsilon}": private("example", epsilon, 5) for epsilon in (0.5, 1, 2, 4)}
    return fleet, {"always": {}, "shifts": shifts(4)}, methods


def secure():
    return {}, {"shifts": shifts(20)}, {"auto": {}, "auto-secure": {"privacy.secure_aggregation": True}}


if __name__ == "__main__":
    sections = {section.__name__: section for section in (client, clip, example, secure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/privacy"))
    given = parser.parse_args()
    for section in given.sections or sections:
        fleet, availabilities, methods = sections[section]()
        for name, availability in availabilities.items():
            for method, own in methods.items():
                print_row(f"{section}-{name}", method, fleet | availability | own, given.seeds, given.out)
