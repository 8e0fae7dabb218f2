"""Clients that are connected and yet give nothing: those that keep failing, and those that hang."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from fedtide_proto.errors import listing
from fedtide_strategies.flower.strategy import Report
from fedtide_strategies.round import Mask
from fedtide_strategies.stages.screening import Missed

log = logging.getLogger("fedtide")

BENCH_DEADLINES = 10
"""A hung client is tried again after this many deadlines, so it costs about a tenth of the time."""


class ClientHealth:
    def __init__(self, ids: Sequence[str], deadline: float, patience: float) -> None:
        self.broken: set[int] = set()
        """Clients that used to work, and whose last answer was an error."""
        self._ids = ids
        self._deadline = deadline
        self._patience = patience
        self._late_since: dict[int, float] = {}
        self._benched_until: dict[int, float] = {}

    def note(self, report: Report) -> None:
        now, history = time.monotonic(), report.plan.round.history
        for client in report.outcome.weights:
            self.forget(client)
        hung = []
        for client, miss in report.missed.items():
            if miss.reason == Missed.ERROR and history.times_counted[client]:
                self.broken.add(client)
            elif (
                miss.reason == Missed.DEADLINE
                and now - self._late_since.setdefault(client, now) > self._patience
            ):
                hung += [] if client in self._benched_until else [self._ids[client]]
                self._benched_until[client] = now + BENCH_DEADLINES * self._deadline
        if hung:
            log.warning(
                "Client %s has missed every deadline for %g s, and will be asked only every %g s until it "
                "replies. If it is merely slow, raise server.deadline.",
                *(listing(hung), self._patience, BENCH_DEADLINES * self._deadline),
            )

    def forget(self, client: int) -> None:
        self.broken.discard(client)
        self._late_since.pop(client, None)
        self._benched_until.pop(client, None)

    def fit(self, connected: Mask) -> Mask:
        """The connected clients that are worth asking. If none is, rounds must not race by, so all are."""
        if not self._benched_until:
            return connected
        now, fit = time.monotonic(), connected.copy()
        fit[[client for client, until in self._benched_until.items() if until > now]] = False
        return fit if np.any(fit) else connected
