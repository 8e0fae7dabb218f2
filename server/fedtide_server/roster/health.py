"""Clients that are connected and yet give nothing: those that keep failing, and those that hang."""

import logging
from collections.abc import Callable

from fedtide_proto.errors import listing
from fedtide_server.roster.roster import Roster
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.round import Missed

log = logging.getLogger("fedtide")

BACKOFF_DEADLINES = 10
"""A hung client is tried again after this many deadlines, so it costs about a tenth of the time."""


class ClientHealth:
    def __init__(self, roster: Roster, clock: Callable[[], float], deadline: float, patience: float) -> None:
        self.failing: set[int] = set()
        """Clients that used to work, and whose last answer was an error."""
        self._roster = roster
        self._clock = clock
        self._backoff = BACKOFF_DEADLINES * deadline
        self._patience = patience
        self._late_since: dict[int, float] = {}
        self._retry_at: dict[int, float] = {}

    def note(self, result: RoundResult) -> None:
        now, hung = self._clock(), []
        for client in result.weights:
            self.forget(client)
        for client, (reason, _) in result.missed.items():
            if reason == Missed.ERROR and result.state.history.times_counted[client]:
                self.failing.add(client)
            elif (
                reason == Missed.DEADLINE and now - self._late_since.setdefault(client, now) > self._patience
            ):
                if client not in self._retry_at:
                    hung.append(self._roster.ids[client])
                self._retry_at[client] = now + self._backoff
        if hung:
            log.warning(
                "Client %s has missed every deadline for %g s, and will be asked only every %g s until it "
                "replies. If it is merely slow, raise server.deadline.",
                listing(hung),
                self._patience,
                self._backoff,
            )

    def back_off(self) -> None:
        """Mark on the roster the hung clients that the next round should not ask."""
        for client, retry_at in self._retry_at.items():
            self._roster.backed_off[client] = retry_at > self._clock()

    def forget(self, client: int) -> None:
        self.failing.discard(client)
        self._late_since.pop(client, None)
        self._retry_at.pop(client, None)
        self._roster.backed_off[client] = False
