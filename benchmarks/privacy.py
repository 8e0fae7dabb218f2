"""What [privacy] costs in accuracy, on FashionMNIST.

python benchmarks/privacy.py [client] [epsilon] [example] [secure]

Each run has one seed, and the script takes up where it was stopped.
"""

import sys

import fedtide
from fedtide.comparison.table import as_text
from fedtide.runtime.allocator import reuse_memory

SHIFTS = {"availability": {"kind": "cycle", "groups": 5, "rounds_online": 20}}
FEDAVG = {"strategy": {"name": "fedavg"}}
FLEET = {
    "rounds": 1000,
    "task": {"name": "fashion-mnist", "model": "mlp"},
    "clients": {"count": 5000, "per_round": 40},
    "local": {"steps": 5, "batch_size": 16, "lr": 0.01},
    "evaluation": {"every": 33},
}
SITES = {
    "rounds": 40,
    "task": {"name": "fashion-mnist", "model": "linear", "partition": "dirichlet"},
    "clients": {"count": 5},
    "availability": {"kind": "bernoulli", "probability": 0.7},
    "local": {"steps": 5, "batch_size": 128, "lr": 0.1},
    "evaluation": {"every": 2},
}


def budget(unit, epsilon, clip):
    return {"privacy": {"unit": unit, "epsilon": epsilon, "delta": 1e-5, "clip": clip}}


def compare(name, experiment, variants):
    result = fedtide.compare(experiment | {"compare": {"variants": variants}}, out=f"runs/privacy/{name}", jobs=1)
    print(as_text(result.rows), end="\n\n", flush=True)


def client():
    private = budget("client", 8, 0.3)
    variants = {"shifts": SHIFTS | private, "always": private, "always-fedavg": FEDAVG}
    compare("client", FLEET, variants | {"shifts-fedavg": SHIFTS | FEDAVG})


def epsilon():
    compare("epsilon", FLEET, {f"epsilon-{value}": budget("client", value, 0.3) for value in (1, 4)})


def example():
    variants = {f"epsilon-{value:g}": budget("example", value, 1.0) for value in (0.25, 1, 8)}
    compare("example", SITES, {"no-privacy": {}, **variants})


def secure():
    experiment = FLEET | SHIFTS | {"rounds": 2000, "clients": {"count": 250, "per_round": 10}}
    compare("secure", experiment, {"plain": {}, "secure": {"privacy": {"secure_aggregation": True}}})


if __name__ == "__main__":
    reuse_memory()
    sections = {section.__name__: section for section in (client, epsilon, example, secure)}
    for name in sys.argv[1:] or sections:
        sections[name]()
