"""When a round may start.

Rounds take milliseconds and absences take minutes, so an unpaced run that did not wait would spend
all its rounds on whoever happened to stay. A paced run follows the clock instead.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fedtide_proto.errors import InputError, listing
from fedtide_server.roster.health import ClientHealth
from fedtide_server.roster.registration import Registration
from fedtide_server.roster.roster import Roster
from fedtide_server.roster.shifts import Shifts, find_shifts, off_duty
from fedtide_server.target import TOLERATED_SHARE
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.round import Mask

log = logging.getLogger("fedtide")

FAILING_SHARE = 0.4
"""The share of the objective that may begin to raise errors without pausing the rounds."""
SHARED_PERIODS = 4
"""An unpaced run whose clients are never all online spreads its rounds over this many periods."""
LONGEST_SHARED_PERIOD = 150.0
"""Beyond this many seconds, the user must choose how long the run takes."""
_POLL_SECONDS = 1.0
_REPEAT_SECONDS = 10.0


@dataclass(frozen=True)
class QuorumConfig:
    start_with: int | None
    """None is everybody."""
    rounds: int
    patience: float
    round_seconds: float | None
    min_replies: int
    quiet_seconds: float
    """How long a wait may last before it is mentioned."""


class Quorum:
    def __init__(
        self,
        grid: EventGrid,
        roster: Roster,
        registration: Registration,
        health: ClientHealth,
        config: QuorumConfig,
        poll: Callable[[], bool],
    ) -> None:
        """`poll` applies changes of the roster, and tells whether there were any."""
        self.awaited = 0
        """How many clients the run is waiting for right now."""
        self._poll = poll
        self._shifts: Shifts | None = None
        self._hours: object = None
        self._shift_pace: float | None = None
        self._rounds_left = config.rounds
        self._grid = grid
        self._roster = roster
        self._registration = registration
        self._health = health
        self._config = config
        self._next_start: float | None = None
        self._failing_since: float | None = None

    def await_answers(self, answered: Collection[int]) -> None:
        """Wait until these, which grow meanwhile, are enough to start with."""
        self._await_roster(lambda: np.isin(np.arange(len(self._roster.ids)), list(answered)))

    def await_start(self) -> None:
        self._await_roster(lambda: self._roster.examples > 0)
        if not self._roster.examples.any():
            raise InputError("No client has any training examples. Check the task's data.")

    def await_return(self, *, finished: bool) -> None:
        """After a resume: give everybody who was connected the time to come back."""
        briefly = finished or self._config.round_seconds
        self._await_absent(self._grid.join_seconds if briefly else self._config.patience, tolerated=0)

    def await_any(self, clients: Mask, seconds: float) -> bool:
        """After the last round: wait until one of these is no longer absent."""
        clients = clients & ~self._refusing()[: len(clients)]
        why = f"to come back for its results, for up to {seconds:.0f} s (server.patience)"
        return bool(clients.any()) and self._wait(
            lambda: clients if self._roster.absent[: len(clients)][clients].all() else None, why, seconds
        )

    def await_round(self, number: int) -> None:
        self._rounds_left = self._config.rounds - number + 1
        self._await_clients()
        self._health.back_off()

    def _await_clients(self) -> None:
        self._grid.check()
        self.refresh()
        if pace := self._config.round_seconds or self._shift_pace:
            # A round that overran delays the next, and no burst of rounds makes up for it.
            start = max(self._next_start or 0, self._grid.clock())
            self._await_time(start)
            if self._shift_pace and self._roster.connected.sum() < self._config.min_replies:
                self._await_quorum(follow=False)
                start = self._grid.clock()
            self._next_start = start + pace
            return
        self._await_recovery()
        while self._roster.absent.any():
            self._await_hours()
            self._await_absent(self._config.patience, TOLERATED_SHARE)
            self._await_quorum(follow=True)
            if self._off_duty() is None:
                break

    def refresh(self) -> None:
        changed = self._poll()
        if changed:
            self._registration.follow_roster()
        self._registration.refresh()
        if not self._config.round_seconds and (changed or self._grid.hours is not self._hours):
            self._hours = self._grid.hours
            self._shifts = find_shifts(self._roster, self._grid.hours, self._grid.clock(), TOLERATED_SHARE)
            self._pace_over_shifts()

    def _pace_over_shifts(self) -> None:
        if not self._shifts or self._shifts.overlap:
            self._shift_pace = None
        elif not self._shift_pace:
            period, _, staffed = self._shifts
            pace = SHARED_PERIODS * period * staffed / self._rounds_left
            cause = (
                "The clients' --online hours never overlap, so the rounds must be spread over their shifts"
            )
            if period > LONGEST_SHARED_PERIOD:
                self._grid.interrupt(
                    InputError(
                        f"{cause}. Pace the run: --set server.round_seconds={pace:.4g} spreads the "
                        f"{self._rounds_left:,} rounds over about "
                        f"{SHARED_PERIODS * period * staffed / 3600:.3g} hours."
                    )
                )
                self._grid.check()
            log.info("%s: one starts every %.3g s (server.round_seconds).", cause, pace)
            self._shift_pace = pace

    def _off_duty(self) -> Mask | None:
        """The clients outside their hours, if the run must wait for them."""
        if not self._shifts or self._shift_pace:
            return None
        away = off_duty(self._roster, self._grid.hours, self._grid.clock())
        return away if self._roster.target[away].sum() > TOLERATED_SHARE else None

    def _await_hours(self) -> None:
        if (away := self._off_duty()) is not None:
            self._wait(self._off_duty, "to be within its --online hours")
            self._roster.left_at[away] = self._grid.clock()  # It needs a moment to connect.

    def _await_time(self, moment: float) -> None:
        while (left := moment - self._grid.clock()) > 0:
            self._grid.wait(left)
            self.refresh()

    def _await_recovery(self) -> None:
        """Pause while many clients are failing. Rounds must go on, since only they show a recovery."""
        roster, now = self._roster, self._grid.clock()
        failing = sorted(self._health.failing)
        if not failing or roster.target[failing].sum() <= FAILING_SHARE:
            self._failing_since = None
            return
        self._failing_since = self._failing_since or now
        lasted = now - self._failing_since
        if (pause := min(max(_POLL_SECONDS, lasted), self._config.patience - lasted)) > 0:
            names = listing([roster.ids[client] for client in failing])
            log.info("Waiting %.0f s for client %s to stop failing (server.patience).", pause, names)
            self._await_time(now + pause)

    def _await_roster(self, joined: Callable[[], Mask]) -> None:
        def missing() -> Mask | None:
            awaited = ~(joined() | self._roster.excluded)
            return awaited if awaited.any() and joined().sum() < needed else None

        needed = self._config.start_with or len(self._roster.ids)
        if needed > 1:
            self._wait(
                missing, f"to join. To start without them, add --set server.start_with=N (now {needed})"
            )
        else:
            self._wait(missing, "to join. The first to do so starts the run")

    def _await_quorum(self, *, follow: bool) -> None:
        roster, needed = self._roster, self._config.min_replies
        if roster.connected.sum() < needed:
            self._wait(
                lambda: roster.absent if roster.connected.sum() < needed else None,
                f"as a round needs {needed}",
            )
            if follow:  # Whoever else is coming back with them should not miss the rounds that follow.
                self._wait(
                    lambda: roster.absent if roster.absent.any() else None,
                    "to follow",
                    self._grid.join_seconds,
                )

    def _await_absent(self, seconds: float, tolerated: float) -> None:
        roster = self._roster
        awaited: set[int] = set()

        def absent() -> Mask | None:
            recent = roster.absent & (roster.left_at > self._grid.clock() - seconds) & ~self._refusing()
            if roster.target[recent].sum() <= tolerated:
                return None
            awaited.update(np.flatnonzero(recent).tolist())
            return recent

        if not self._wait(absent, f"to come back, for up to {seconds:g} s (server.patience)", seconds):
            # Do not wait for these clients again until they return, or steady churn would block the run.
            roster.left_at[:] = -np.inf
        if gone := [roster.ids[n] for n in np.flatnonzero(roster.absent).tolist() if n in awaited]:
            log.warning("Going on without client %s.", listing(gone))

    def _refusing(self) -> Mask:
        """The sites that have left the study, and so will not be back."""
        position, refusing = self._roster.position, np.zeros(len(self._roster.ids), bool)
        answers = dict(self._grid.answers)
        refusing[[position[id] for id in answers if answers[id] == "refused" and id in position]] = True
        return refusing

    def _wait(self, missing: Callable[[], Mask | None], why: str, seconds: float = np.inf) -> bool:
        """Wait until nobody is `missing`, and say who is. False if `seconds` ran out first."""
        began = self._grid.clock()
        next_log, logged_count, logged_at = began + self._config.quiet_seconds, 0, began
        try:
            self.refresh()
            while (clients := missing()) is not None:
                self.awaited, now = int(clients.sum()), self._grid.clock()
                if now >= began + seconds:
                    return False
                if now >= next_log:
                    if self.awaited != logged_count or now >= logged_at + _REPEAT_SECONDS:
                        log.info("Waiting for client %s %s.", listing(self._roster.names(clients)), why)
                        logged_count, logged_at = self.awaited, now
                    next_log = now + _POLL_SECONDS
                self._grid.wait(min(_POLL_SECONDS, began + seconds - now))
                self.refresh()
            return True
        finally:
            self.awaited = 0
