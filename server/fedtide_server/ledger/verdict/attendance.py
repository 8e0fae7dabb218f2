"""Each client's absences and failures, followed through the ledger."""

import numpy as np

from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.roster_history import RosterHistory
from fedtide_server.roster.roster import Roster
from fedtide_strategies.round import Indices, Mask, Missed

LAST_PART = 0.1
"""A share of the run. A client is left out if it counts only in this last part, or in so few rounds."""
FEW_ROUNDS = 3
_ALWAYS_SURPLUS = 20
"""A client that was too slow for over-selection this often, and never counted, was not merely unlucky."""
NO_STEP = "its training took no step, as when drop_last discards its only batch"
_CAUSES = {
    "absent": "it was not connected",
    "offline": "[availability] has it offline",
    "working": "its update did not arrive",
    Missed.DISCONNECTED: "it was not connected",
    Missed.DEADLINE: "it missed server.deadline",
    Missed.SURPLUS: "others always replied first",
    Missed.TOO_FEW: "its rounds had fewer than server.min_replies or privacy.min_cohort",
    Missed.ERROR: "it raised errors",
    Missed.BUDGET_SPENT: "its privacy budget was spent",
    Missed.NO_STEPS: NO_STEP,
}


class Attendance:
    """Give it every record in order. If it `excuses` them, the absences that are declared do not count."""

    def __init__(self, roster: Roster, history: RosterHistory, *, excuses: bool) -> None:
        size = len(roster.ids)
        self.rounds = self.empty_rounds = 0
        self.joined = np.ones(size, np.int64)
        """The round from which each has been on the roster."""
        self.first_reachable, self.first_counted, self.turns = np.zeros((3, size), np.int64)
        self.longest_gone = np.zeros(size, np.int64)
        """The longest absence that each has come back from."""
        self.usual_absence = np.zeros(size, np.int64)
        """The last of them, apart from the wait for its first round."""
        self.pattern = np.zeros(size, np.uint64)
        """Equal for clients that came and went together."""
        self.left_together = np.zeros(size)
        """The share of the reachable clients that went offline when each last did."""
        self.spent, self.revoked = np.zeros((2, size), bool)
        self.moved = np.zeros(size, bool)
        """False if its updates have all been zero, and it reported no step where others did."""
        self.first_delay = np.zeros(size, np.int64)
        """The rounds from its first request to its first counted update."""
        self._present_for = np.zeros(size, np.int64)
        self._roster, self._history, self._excuses = roster, history, excuses
        self._reachable = np.zeros(size, bool)
        self._away_since = np.full(size, 0 if excuses else 1)
        self._asked, self._misses, self._failing_since = np.zeros((3, size), np.int64)
        self._empty_for = self._longest_empty = 0
        self._cause: dict[int, str] = {}

    def read(self, record: RoundRecord) -> None:
        self.rounds, position = record.round, self._roster.position
        self._follow_presence(record)
        empty = not record.weights and bool(record.missed or self._away_since[self._members].any())
        self.empty_rounds += empty
        if record.weights:
            self._longest_empty, self._empty_for = max(self._longest_empty, self._empty_for), 0
        self._empty_for += empty
        for id in record.asked:
            self._asked[position[id]] += 1
            if id not in record.weights and id not in record.missed:
                self._fail(position[id], "working")
        for id, reason in record.missed.items():
            self._fail(position[id], reason)
        norms, steps = (record.norms or {}), (record.client_steps or {})
        for id in record.weights:
            client = position[id]
            self.moved[client] |= norms.get(id, 1) > 0 or steps.get(id, not steps) > 0
            self.turns[client] += 1
            since = self._failing_since[client]
            if not self.first_counted[client]:
                self.first_counted[client], self.first_delay[client] = (
                    self.rounds,
                    since and self.rounds - since,
                )
            if since:
                self.longest_gone[client] = max(self.longest_gone[client], self.rounds - since)
                self._failing_since[client] = self._misses[client] = 0

    @property
    def failing(self) -> Mask:
        """Where clients are drawn so seldom that some never were, one miss is no sign of anything."""
        return np.asarray((self._misses >= (2 if self._some_never_drawn else 1)) | self.spent)

    @property
    def gone(self) -> Indices:
        """For how many of the last rounds each has been absent or failing."""
        starts = np.stack([self._away_since, self._failing_since * self.failing])
        return np.asarray(self.rounds + 1 - np.where(starts, starts, self.rounds + 1).min(0))

    @property
    def presence(self) -> Indices:
        """In how many rounds each has been reachable."""
        return np.asarray(self._present_for + self._reachable * (self.rounds + 1))

    @property
    def has_stalled(self) -> bool:
        """Whether nobody has trained for far longer than at any time before."""
        return self._empty_for > max(self.rounds / 4, 2 * self._longest_empty, FEW_ROUNDS)

    @property
    def was_mostly_empty(self) -> bool:
        return self.empty_rounds > (1 - LAST_PART) * self.rounds

    def describe(self, clients: Mask) -> dict[int, str]:
        """Since when each of these has not been counted, and why."""
        gone, failing, online = self.gone, self.failing, self._roster.scheduled(self.rounds)
        reasons = {}
        for client in np.flatnonzero(clients).tolist():
            since, key = (
                self.rounds + 1 - gone[client],
                "absent" if online[client] or self._excuses else "offline",
            )
            if failing[client] and since == self._failing_since[client]:
                key = self._cause[client]
            when = f"not counted from round {since} on" if self.first_counted[client] else "never counted"
            reasons[client] = f"{when}: {_CAUSES.get(key, f'its updates were rejected as {key}')}"
        return reasons

    def describe_empty_rounds(self, clients: Mask) -> dict[int, str]:
        reason = f"only {self.rounds - self.empty_rounds} of the {self.rounds} rounds had any update"
        return dict.fromkeys(np.flatnonzero(clients).tolist(), reason)

    def left_out(self, *, remembers: bool) -> dict[int, str]:
        """Those whom a method that promises nothing has lost. Unless it `remembers` them, it soon drifts."""
        gone, span = self.gone, self.rounds + 1 - self.joined
        drifted = gone > np.maximum(np.maximum(LAST_PART * span, 2 * self.longest_gone), FEW_ROUNDS)
        lost = (gone > span / 2) | (drifted & (not remembers)) | ((gone > 0) & self.has_stalled)
        waited = self.first_counted - self.joined
        late = (
            (waited > (1 - LAST_PART) * span)
            & (self.longest_gone > waited / 2)
            & (not self._some_never_drawn)
        )
        return (
            self.describe_empty_rounds((gone + self.longest_gone > 0) & self.was_mostly_empty)
            | {n: f"first counted in round {self.first_counted[n]}" for n in np.flatnonzero(late).tolist()}
            | self.describe(lost | (self.failing & (self.first_counted == 0)))
        )

    @property
    def _members(self) -> Mask:
        return ~self._roster.excluded

    @property
    def _some_never_drawn(self) -> bool:
        return bool((self._reachable & (self._asked == 0)).any())

    def _follow_presence(self, record: RoundRecord) -> None:
        number = self.rounds
        if added := self._history.clients(number, "added"):
            self.joined[added], self._away_since[added] = number, 0 if self._excuses else number
            self.first_counted[added] = self.first_reachable[added] = self._failing_since[added] = 0
        if revoked := self._history.clients(number, "revoked"):
            self.revoked[revoked] = True
        if online := self._positions(record.online):
            since, first = self._away_since[online], self.first_reachable[online]
            self.longest_gone[online] = np.maximum(self.longest_gone[online], (number - since) * (since > 0))
            self.usual_absence[online] = (number - since) * (first > 0)
            self._present_for[online] -= number
            self.first_reachable[online] = np.where(first, first, number)
            self._reachable[online], self._away_since[online], self.revoked[online] = True, 0, False
        if offline := self._positions(record.offline):
            self._present_for[offline] += number
            self.left_together[offline] = len(offline) / (record.reachable - len(online) + len(offline))
            self._reachable[offline], self._away_since[offline] = False, 0 if self._excuses else number
        if moved := online + offline:
            self.pattern[moved] = self.pattern[moved] * np.uint64(1_000_003) + np.uint64(number)
        if self._excuses:
            away = self._roster.scheduled(number) & ~self._reachable & self._members
            self._away_since[away & (self._away_since == 0)] = number

    def _positions(self, ids: list[str]) -> list[int]:
        return [self._roster.position[id] for id in ids]

    def _fail(self, client: int, cause: str) -> None:
        never_first = not self.first_counted[client] and self._asked[client] >= _ALWAYS_SURPLUS
        if cause != Missed.LOST and (cause != Missed.SURPLUS or never_first):
            self._failing_since[client] = self._failing_since[client] or self.rounds
            self._misses[client] += 1
            self._cause[client] = cause
            if cause == Missed.SET_ASIDE:  # All that it had sent is forgotten.
                self.first_counted[client] = 0
            self.spent[client] |= cause == Missed.BUDGET_SPENT
