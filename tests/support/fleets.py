"""Who is online, as a rounds × clients table, for fleets with a cycle and without one."""

import numpy as np


def groups(random, rounds, clients, cycle, count=5):
    """Equal groups that take turns, from a random point in the cycle."""
    phase = (np.arange(rounds) + random.integers(cycle)) % cycle
    return phase[:, None] * count // cycle == np.arange(clients) * count // clients


def thinned(random, rounds, clients, cycle, rate=0.5):
    return groups(random, rounds, clients, cycle) & (random.random((rounds, clients)) < rate)


def phase_jitter(random, rounds, clients, cycle):
    """Each turn of each client starts early or late, by a twentieth of the cycle."""
    time = np.arange(rounds)[:, None] / cycle - np.arange(clients) * 5 // clients / 5 + random.random() + 1
    late = random.normal(0, 0.05, (int(time.max()) + 1, clients))
    return abs(time % 1 - 0.5 - np.take_along_axis(late, time.astype(int), 0)) < 0.1


def length_jitter(random, rounds, clients, cycle):
    """Each group's turn is up to 30% long or short, so the phase drifts. A tenth drop out of each round."""
    ends = np.cumsum(random.uniform(0.7, 1.3, 8 * rounds // cycle + 8) * cycle / 5)
    online = np.searchsorted(ends, np.arange(rounds))[:, None] % 5 == np.arange(clients) * 5 // clients
    return online & (random.random((rounds, clients)) < 0.9)


def diurnal(random, rounds, clients, cycle, zones=3):
    """Rates that swell and fade in overlapping time zones, and differ tenfold between clients."""
    zone = random.integers(zones, size=clients) / 4 + random.random()
    daylight = 0.5 + 0.45 * np.cos(2 * np.pi * (np.arange(rounds)[:, None] / cycle - zone))
    return random.random((rounds, clients)) < daylight * np.geomspace(0.1, 1, clients)


def weekly(random, rounds, clients, cycle):
    """Diurnal, with most clients away for two days in seven."""
    weekend = (np.arange(rounds) // cycle + random.integers(7)) % 7 >= 5
    return diurnal(random, rounds, clients, cycle) & ~np.outer(weekend, random.random(clients) < 0.7)


def shifts(random, rounds, clients, cycle):
    """Five groups, each online for the same stretch of every cycle: a fifth to four fifths of it."""
    group = random.integers(5, size=clients)
    start, length = random.random(5)[group], random.uniform(0.2, 0.8, 5)[group]
    return (np.arange(rounds)[:, None] % cycle / cycle - start) % 1 < length


def always(random, rounds, clients):
    return np.ones((rounds, clients), bool)


def bernoulli(random, rounds, clients):
    return random.random((rounds, clients)) < np.geomspace(0.005, 0.9, clients)[::-1] * random.uniform(0.1, 1)


def markov(random, rounds, clients):
    """Spells on and off that last from 3 rounds to a third of the run, on average."""
    spell = np.exp(random.uniform(np.log(3), np.log(max(3, rounds / 3))))
    switches = random.random((rounds, clients)) < 1 / spell
    return np.logical_xor.accumulate(switches) ^ (random.random(clients) < 0.5)


def regions(random, rounds, clients):
    """Three regions that each come and go as one Markov chain, with drop-outs."""
    return markov(random, rounds, 3)[:, np.arange(clients) % 3] & (random.random((rounds, clients)) < 0.8)


def joiners_and_leavers(random, rounds, clients):
    """Five batches that each join once and leave once, online always or half of the time in between."""
    joins, leaves = np.sort(random.uniform(-0.3, 1.3, (2, 5)) * rounds, 0)[:, np.arange(clients) % 5]
    time = np.arange(rounds)[:, None]
    return (joins <= time) & (time < leaves) & (random.random((rounds, clients)) < random.choice([0.5, 1]))


def outages(random, rounds, clients):
    """Always online, but for a few rounds in which nobody is."""
    online = always(random, rounds, clients)
    online[random.integers(rounds, size=4)] = False
    return online


NOISY = [thinned, phase_jitter, length_jitter, diurnal, weekly]
ACYCLIC = [always, bernoulli, markov, regions, joiners_and_leavers, outages]
