"""The time of an empty networked round, against a bare gRPC echo and against Flower's own transports.

python benchmarks/rounds.py [small] [large] [flower] [options]

The contenders of a section take turns, and the median of its turns counts.
"""

import sys
from functools import partial
from statistics import median

import peers
from empty import time_rounds

SMALL = 228_586
LARGE = 45_000_000 // 4


def fedtide(*arguments, **options):
    return time_rounds(*arguments, **options)[0]


def race(title, contenders, turns=3):
    """Ratios are to the first contender."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(turns)]
    times = {name: [result[name] for result in results] for name in contenders}
    first = median(next(iter(times.values())))
    print(title)
    for name, own in times.items():
        spread = f"({min(own):.1f} to {max(own):.1f})"
        print(f"  {name:<28}{median(own):9.1f} ms {spread:<20}{median(own) / first:8.2f} ×", flush=True)


def small():
    contenders = {"bare echo": peers.echo, "tuned echo": peers.tuned_echo, "Fedtide": fedtide}
    contenders["Fedtide under auto"] = partial(fedtide, strategy="auto")
    contenders = {name: partial(run, SMALL, 10, 500) for name, run in contenders.items()}
    contenders["start_server"] = partial(peers.start_server, SMALL, 10, 100)
    race(f"{SMALL:,} parameters, 10 processes", contenders)


def large():
    contenders = {"bare echo": peers.echo, "tuned echo": peers.tuned_echo, "Fedtide": fedtide}
    race("45 MB, 4 processes", {name: partial(run, LARGE, 4, 15) for name, run in contenders.items()})


def flower():
    contenders = {
        "Fedtide": partial(fedtide, SMALL, 4, 1000),
        "SuperLink and SuperNodes": partial(peers.superlink, SMALL, 4, 4),
    }
    race(f"{SMALL:,} parameters, 4 processes", contenders, turns=1)


def options():
    ours = partial(fedtide, SMALL, 10, 400, per_round=10)
    contenders = {
        "fedavg": ours,
        "fedavg with TLS": partial(ours, tls=True),
        "auto, 10 clients": partial(ours, strategy="auto"),
        "auto, 100 clients": partial(ours, strategy="auto", clients=100),
        "auto, 1,000 clients": partial(ours, strategy="auto", clients=1000),
    }
    race(f"{SMALL:,} parameters, 10 processes, 10 clients a round", contenders, turns=1)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (small, large, flower, options)}
    for name in sys.argv[1:] or sections:
        sections[name]()
