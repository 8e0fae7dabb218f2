"""How often each client was online, counted and missed, how stale its update was, and who is starved."""

import numpy as np

from fedtide.analysis.participation.bias import FALSE_ALARMS
from fedtide.analysis.participation.chunks import Chunk
from fedtide_strategies.round import Floats

OFFLINE_SHARE = 0.1
"""Availability matters when it keeps this share of the objective offline while others train."""


class ClientCounts:
    def __init__(self, target: Floats) -> None:
        self._target = target
        self.rounds = self.last_round = 0
        self.online, self.counted, self.missed = np.zeros((3, len(target)), np.int64)
        self.first_counted, self.last_counted, self._last_online = np.zeros((3, len(target)), np.int64)
        self.first_online = np.zeros(len(target), np.int64)
        """Round numbers, or 0 for never."""
        self.busy_rounds = 0
        """Rounds in which anybody was online."""
        self.member_rounds, self._busy_member_rounds = np.zeros((2, len(target)), np.int64)
        self._ages, self._expected = np.zeros((2, len(target)))
        self._members = self._wanted = target > 0
        """Who is on the roster at the end, and who has any weight then."""

    def add(self, chunk: Chunk) -> None:
        self.rounds, self.last_round = self.rounds + len(chunk.rounds), int(chunk.rounds[-1])
        online = chunk.online.sum(0)
        new = np.flatnonzero((online > 0) & (self.online == 0))
        self.first_online[new] = chunk.rounds[chunk.online[:, new].argmax(0)]
        self.online += online
        left = np.flatnonzero((online > 0) & ~chunk.online[-1])
        self._last_online[left] = chunk.rounds[-1 - chunk.online[::-1, left].argmax(0)]
        self._last_online[chunk.online[-1]] = self.last_round
        np.add.at(self.missed, np.flatnonzero(chunk.missed) % len(self.missed), 1)
        members, busy = chunk.interval.members, int(chunk.online.any(1).sum())
        self.busy_rounds += busy
        self.member_rounds += members * len(chunk.rounds)
        self._busy_member_rounds += members * busy
        self._members, self._wanted = members, chunk.interval.target > 0
        # The counted updates, by client and then by round. Most cells are empty, so this beats a matrix.
        rows, clients = np.divmod(np.flatnonzero(chunk.counted), len(self.online))
        order = np.argsort(clients, kind="stable")
        clients, rounds = clients[order], chunk.rounds[rows[order]]
        first, last = np.diff(clients, prepend=-1) > 0, np.diff(clients, append=len(self.online)) > 0
        before = np.where(first, self.last_counted[clients], np.roll(rounds, 1))
        gaps = np.where(before > 0, rounds - before, 0)
        # Through a gap of g rounds the update's age runs 0, 1, ..., g − 1.
        self._ages += np.bincount(clients, gaps * (gaps - 1) / 2, len(self.online))
        self._expected += members * (len(clients) / max(int(members.sum()), 1))
        self.counted += np.bincount(clients, minlength=len(self.online))
        self.first_counted[clients[before == 0]] = rounds[before == 0]
        self.last_counted[clients[last]] = rounds[last]

    @property
    def age(self) -> Floats:
        """Rounds since each client's latest update, or NaN if it has given none or has left the roster."""
        return np.where((self.counted > 0) & self._members, self.last_round - self.last_counted, np.nan)

    @property
    def staleness(self) -> Floats:
        """The mean age of each client's latest update, over the rounds since its first."""
        return (self._ages + self.age * (self.age + 1) / 2) / (self.last_round - self.first_counted + 1)

    @property
    def online_share(self) -> Floats:
        """The share of its rounds on the roster in which each client was online."""
        share: Floats = self.online / self.member_rounds.clip(1)
        return share

    @property
    def offline_share(self) -> float:
        """The share of the objective that is offline in a round in which anybody is online."""
        present = self._target * (self.online > 0)
        online = self.online / self._busy_member_rounds.clip(1)
        return 1 - float(present.dot(online) / present.sum()) if present.any() else 0.0

    @property
    def all_take_part(self) -> bool:
        """Whether nearly everybody is online, and replies when asked."""
        online = self._target.dot(self.online / self._busy_member_rounds.clip(1))
        return bool(online >= 1 - OFFLINE_SHARE and self.missed.sum() <= OFFLINE_SHARE * self.counted.sum())

    @property
    def all_always_there(self) -> bool:
        return not self.missed.any() and bool((self.online == self._busy_member_rounds).all())

    def starved(self, realised: Floats, replied: Floats, target: Floats, cycle: int | None) -> dict[int, str]:
        """The cause for each member that has under half its weight or is long silent, beyond chance."""
        surprising = np.log(max(self._wanted.sum(), 1) / FALSE_ALARMS)
        expected, span, online = self._expected, self.member_rounds.clip(1), self.online_share
        # Chernoff's bound on the chance of so few updates, if every client were as likely to get each.
        ratio = self.counted.clip(1) / expected.clip(1e-300)
        shortfall = expected - self.counted + self.counted * np.log(ratio)
        few = (self.counted < expected) & (shortfall > surprising) & (realised < target / 2)
        age = np.nan_to_num(self.age)
        # The chance that all of a client's updates would fall before its silence.
        early = -self.counted * np.log1p(-(age / span).clip(max=1 - 1e-12))
        silent = (age > np.maximum(span / 4, 2 * (cycle or 0))) & (early > surprising)
        # In a large roster a client has too few updates to tell by, but it is online in many rounds.
        away = self.last_round - self._last_online
        gone = -self.online * np.log1p(-(away / span).clip(max=1 - 1e-12)) > surprising
        silent |= gone & (away > np.maximum(span / 2, 2 * (cycle or 0)))
        # A client that was online early in a short run is silent too, but has had its share.
        silent &= (replied < 0.9 * target) & (realised < 1.1 * target)
        # Chance does not explain a client that is never online, once the others have been online many times.
        absent = (self.online == 0) & (online.mean() * span > surprising)
        cause = np.select(
            [self.online == 0, self.missed > self.counted, silent, online < online.mean() / 2],
            ["never online", "replies missed", "gone silent", "rarely online"],
            "rarely asked",
        )
        return {n: str(cause[n]) for n in np.flatnonzero(self._wanted & (few | silent | absent)).tolist()}
