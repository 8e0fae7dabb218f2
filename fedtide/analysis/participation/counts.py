"""How often each client was online, counted and missed, how old its latest update was, and who is starved."""

import numpy as np

from fedtide.analysis.participation.bias import FALSE_ALARMS
from fedtide.analysis.participation.chunks import Stretch
from fedtide_strategies.round import Floats


class Turns:
    def __init__(self, target: Floats) -> None:
        self._target = target
        self.rounds = self.last_round = 0
        self.online, self.counted, self.missed = np.zeros((3, len(target)), np.int64)
        self.first_counted, self.last_counted = np.zeros((2, len(target)), np.int64)
        """Round numbers, or 0 for never."""
        self.busy_rounds = 0
        """Rounds in which anybody was online."""
        self._ages = np.zeros(len(target))

    def add(self, stretch: Stretch) -> None:
        self.rounds, self.last_round = self.rounds + len(stretch.rounds), int(stretch.rounds[-1])
        self.online += stretch.online.sum(0)
        self.missed += stretch.missed.sum(0)
        self.busy_rounds += int(stretch.online.any(1).sum())
        clients, rows = np.divmod(np.flatnonzero(stretch.counted.T), len(stretch.rounds))
        rounds = stretch.rounds[rows]
        first, last = np.diff(clients, prepend=-1) > 0, np.diff(clients, append=len(self.online)) > 0
        before = np.where(first, self.last_counted[clients], np.roll(rounds, 1))
        gaps = np.where(before > 0, rounds - before, 0)
        # Through a gap of g rounds the update's age runs 0, 1, ..., g − 1.
        self._ages += np.bincount(clients, gaps * (gaps - 1) / 2, len(self.online))
        self.counted += np.bincount(clients, minlength=len(self.online))
        self.first_counted[clients[before == 0]] = rounds[before == 0]
        self.last_counted[clients[last]] = rounds[last]

    @property
    def age(self) -> Floats:
        """Rounds since each client's latest update, or NaN if it has given none."""
        return np.where(self.counted > 0, self.last_round - self.last_counted, np.nan)

    @property
    def staleness(self) -> Floats:
        """The mean age of each client's latest update, over the rounds since its first."""
        return (self._ages + self.age * (self.age + 1) / 2) / (self.last_round - self.first_counted + 1)

    @property
    def share_away(self) -> float:
        """The share of the objective that is offline in a round in which anybody is online."""
        present = self._target * (self.online > 0)
        return (
            1 - float(present.dot(self.online) / (present.sum() * self.busy_rounds)) if present.any() else 0.0
        )

    def starved(self, realised: Floats, cycle: int | None) -> dict[int, str]:
        """Clients with under half their weight, or long silent, beyond what chance explains; and why."""
        wanted = self._target > 0
        surprising = np.log(wanted.sum() / FALSE_ALARMS)
        fair = self.counted.sum() / len(wanted)
        # Chernoff's bound on the chance of so few turns, if every client were as likely to get each.
        shortfall = fair - self.counted + self.counted * np.log(self.counted.clip(1) / max(fair, 1e-300))
        few = (self.counted < fair) & (shortfall > surprising) & (realised < self._target / 2)
        age = np.nan_to_num(self.age)
        # The chance that all of a client's turns would fall before its silence.
        early = -self.counted * np.log1p(-age / self.rounds)
        silent = (age > max(self.rounds / 4, 2 * (cycle or 0))) & (early > surprising)
        # Whoever is never online is no matter of sampling, once the others have all had many chances.
        absent = (self.online == 0) & (self.online.mean() > surprising)
        cause = np.select(
            [self.online == 0, self.missed > self.counted, silent, self.online < self.online.mean() / 2],
            ["never online", "replies missed", "gone silent", "rarely online"],
            "rarely asked",
        )
        return {n: str(cause[n]) for n in np.flatnonzero(wanted & (few | silent | absent)).tolist()}
