"""How well cycles are found, what finding them costs, and what balanced selection gains from them.

python benchmarks/scheduling.py [detection] [false-alarms] [cost] [imbalance]
"""

import runpy
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.periods import history
from fedtide_strategies.recipes import cycle_scheduled
from fedtide_strategies.stages.selection import Balanced

fleets = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests/support/fleets.py")))
SEEDS = range(1_000, 1_100)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def between(random, low, high):
    return round(np.exp(random.uniform(np.log(low), np.log(high))))


def detection():
    """Of 100 fleets with cycles of 5 to 300 rounds, those found within 10% (and those found wrong)."""
    row("Fleet", "Clients", "2 cycles seen", 3, 5, 10, 30)
    for fleet in [fleets.groups, fleets.shifts, *fleets.NOISY]:
        for clients in 10, 250:
            cells = []
            for repeats in 2, 3, 5, 10, 30:
                right = wrong = 0
                for random in map(np.random.default_rng, SEEDS):
                    cycle = between(random, 5, 300)
                    if found := history.cycle_of(fleet(random, repeats * cycle, clients, cycle)):
                        close = abs(found - cycle) <= (cycle / 10 if fleet in fleets.NOISY else 0)
                        right, wrong = right + close, wrong + (not close)
                cells.append(f"{right} ({wrong})" if wrong else right)
            row(fleet.__name__, clients, *cells)


def claims(online):
    state = history.init(online.shape[1])
    for reachable in online:
        state = history.observe(state, reachable)
        yield history.learnt(state) is not None


def false_alarms():
    """Of 100 runs of 100 to 3,000 rounds with no cycle, those that ever claimed one (and that ended so)."""
    row("Fleet", "1 client", 3, 10, 250)
    for fleet in fleets.ACYCLIC:
        cells = []
        for clients in 1, 3, 10, 250:
            randoms = map(np.random.default_rng, SEEDS)
            runs = [list(claims(fleet(random, between(random, 100, 3_000), clients))) for random in randoms]
            cells.append(f"{sum(map(any, runs))} ({sum(run[-1] for run in runs)})")
        row(fleet.__name__, *cells)


def cost():
    """Processor time to learn a cycle with drop-outs, round by round and from a finished run."""
    row("Clients", "Rounds", "Cycle", "Found", "µs a round", "`cycle_of`, s")
    random = np.random.default_rng(0)
    for clients, rounds, cycle in (250, 2_000, 100), (250, 300_000, 10_000), (100_000, 1_000, 100):
        pool = random.random((101, clients)) < 0.5
        blocks = np.arange(clients) * 5 // clients
        online = [pool[random.integers(101)] & (blocks == t * 5 // cycle % 5) for t in range(rounds)]
        online = np.array(online)
        start = time.process_time()
        sum(claims(online))
        middle = time.process_time()
        found = history.cycle_of(online)
        seconds = time.process_time() - middle
        row(clients, rounds, cycle, found, f"{(middle - start) / rounds * 1e6:.0f}", f"{seconds:.2f}")


class Unaware(Balanced):
    def select(self, state, round):
        return super().select(state, replace(round, learnt_cycle=None))


def last_imbalance(selection, online, seed):
    """The mean imbalance of the last four windows of `cycle-scheduled`, at 10 clients a round."""
    clients, empty = online.shape[1], torch.zeros(0)
    recipe = cycle_scheduled().replace(selection=selection, period="auto")
    algorithm = Algorithm(recipe, clients, 10, lambda number: LocalWork(number, 1, 1, 0.1), seed)
    state, windows = algorithm.init(ModelState(torch.zeros(1), empty, empty.long())), []
    target, reply = np.full(clients, 1 / clients), Update(torch.zeros(1), empty, empty.long(), 1, 0.0)
    for reachable in online:
        plan = algorithm.plan(state, reachable, target)
        outcome = algorithm.commit(state, plan, dict.fromkeys(plan.asked.tolist(), reply))
        state = outcome.state
        if outcome.notes.imbalance is not None:
            windows.append(outcome.notes.imbalance)
    return np.mean(windows[-4:])


def imbalance():
    """Imbalance without and with regard to chances left: 250 clients, 14 cycles, the mean of 10 fleets."""
    lengths = 25, 60, 200
    row("Fleet", *(f"Cycle of {cycle}" for cycle in lengths))
    for fleet in [fleets.groups, fleets.shifts, *fleets.NOISY]:
        cells = []
        for cycle in lengths:
            tables = {seed: fleet(np.random.default_rng(seed), 14 * cycle, 250, cycle) for seed in SEEDS[:10]}
            without, with_ = (
                np.mean([last_imbalance(selection, online, seed) for seed, online in tables.items()])
                for selection in (Unaware(), Balanced())
            )
            cells.append(f"{without:.3f} → {with_:.3f}")
        row(fleet.__name__, *cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"detection": detection, "false-alarms": false_alarms, "cost": cost, "imbalance": imbalance}
    for name in sys.argv[1:] or parts:
        print(f"\n{parts[name].__doc__}\n")
        parts[name]()
