"""Declared schedules of who is online, on top of who is really connected."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedtide_proto.randomness import generator
from fedtide_strategies.round import Floats, Indices, Mask


def blocks(clients: int, groups: int) -> Indices:
    """Each client's group, when the roster is cut into consecutive blocks as equal as can be."""
    return np.arange(clients) * groups // clients


class Pattern(ABC):
    """`online` depends on the round alone, so a resumed run sees the same schedule."""

    @property
    def cycle(self) -> int | None:
        return None

    @abstractmethod
    def online(self, round: int) -> Mask: ...

    @abstractmethod
    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats | None:
        """The long-run chance of being online and asked, under uniform selection or else balanced.

        None where it has no closed form.
        """


@dataclass(frozen=True)
class Cycle(Pattern):
    """Groups take turns. With one group, everybody is always online."""

    group: Indices
    rounds_online: int
    offset: int = 0
    """Rounds of the cycle that have passed before round 1."""

    @property
    def cycle(self) -> int | None:
        return (int(self.group[-1]) + 1) * self.rounds_online if self.group[-1] else None

    def online(self, round: int) -> Mask:
        turn = (round - 1 + self.offset) // self.rounds_online % (self.group[-1] + 1)
        return np.asarray(self.group == turn)

    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats:
        # Either selection treats the members of a group alike.
        sizes = np.bincount(self.group)
        return np.minimum(1, cohort / sizes[self.group]) / len(sizes)


@dataclass(frozen=True)
class Bernoulli(Pattern):
    rate: Floats
    seed: int

    def online(self, round: int) -> Mask:
        return generator(self.seed, "availability", round).random(len(self.rate)) < self.rate

    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats | None:
        return _independent(self.rate, cohort, uniform)


class Markov(Pattern):
    """Each client stays online and offline for geometric intervals of the given mean lengths."""

    def __init__(self, rounds_online: Floats, rounds_offline: Floats, seed: int) -> None:
        self._leave, self._come, self._seed = 1 / rounds_online, 1 / rounds_offline, seed
        self._rate = rounds_online / (rounds_online + rounds_offline)
        self._latest = self._first = 1, self._draw(1) < self._rate

    def online(self, round: int) -> Mask:
        at, online = self._latest if self._latest[0] <= round else self._first
        for step in range(at + 1, round + 1):
            online = online ^ (self._draw(step) < np.where(online, self._leave, self._come))
        self._latest = round, online
        return online

    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats | None:
        return _independent(self._rate, cohort, uniform)

    def _draw(self, round: int) -> Floats:
        return generator(self._seed, "availability", round).random(len(self._rate))


@dataclass(frozen=True)
class Recorded(Pattern):
    """A recorded trace of `rounds` rounds. Its length says nothing of its cycle."""

    recorded: Callable[[int], Mask]
    rounds: int

    def online(self, round: int) -> Mask:
        return self.recorded(round)

    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats | None:
        if not uniform:
            return None
        total = np.zeros(len(self.online(1)))
        for round in range(1, self.rounds + 1):
            online = self.online(round)
            total[online] += cohort / max(cohort, int(online.sum()))
        return total / self.rounds


@dataclass(frozen=True)
class Schedule:
    """A pattern, with clients that join late or leave for good, and replies that get lost."""

    pattern: Pattern
    seed: int = 0
    lost: float = 0.0
    span: tuple[Floats, Floats] | None = None
    """Each client's first round, and the first in which it is gone."""

    def online(self, round: int) -> Mask:
        online = self.pattern.online(round)
        return online if self.span is None else online & (self.span[0] <= round) & (round < self.span[1])

    def loses(self, round: int, client: str) -> bool:
        return self.lost > 0 and generator(self.seed, "lost", round, client).random() < self.lost

    def inclusion_probability(self, cohort: int, uniform: bool) -> Floats | None:
        # With joiners or leavers the chance changes over time, and no one number is right.
        probability = None if self.span else self.pattern.inclusion_probability(cohort, uniform)
        return None if probability is None else probability * (1 - self.lost)


def _independent(rate: Floats, cohort: int, uniform: bool) -> Floats | None:
    """rate_n E[min(1, m / (1 + K))], where K counts the others who are online."""
    if cohort >= len(rate):
        return rate
    if not uniform and np.ptp(rate) > 0:
        return None
    # K's distribution is the inverse Fourier transform of Π (1 − r + r z) over the others.
    # An odd number of points avoids z = −1, where a factor can be zero.
    points = len(rate) | 1
    angles = 2 * np.pi * np.arange(points) / points
    share = np.fft.fft(np.minimum(1, cohort / np.arange(1, points + 1))) / points
    # The product is at most exp(−variance (1 − cos angle)), so a large roster needs few of the points.
    needed = (rate * (1 - rate)).sum() * (1 - np.cos(angles)) < 50
    rates, position, counts = np.unique(rate, return_inverse=True, return_counts=True)
    asked = np.zeros(len(rates))
    for angle, coefficient in zip(angles[needed], share[needed], strict=True):
        factors = 1 - rates + rates * np.exp(1j * angle)
        asked += (np.prod(factors**counts) / factors * coefficient).real
    return rate * asked[position]
