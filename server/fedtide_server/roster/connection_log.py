"""The log lines on clients that join and leave, gathered so that a large or restless fleet writes few."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from math import inf

from fedtide_proto.errors import listing
from fedtide_proto.rate_limited_log import PERIOD_SECONDS, summarise_in

log = logging.getLogger("fedtide")

_SHORTEST_GAP_SECONDS = 1.0


class ConnectionLog:
    """A change after a quiet time is logged at once.

    While changes keep coming, the gap between two lines doubles, up to a minute.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._changes: dict[str, dict[str, None]] = {}
        self._tally = ""
        self._gap = _SHORTEST_GAP_SECONDS
        self._last_line = -inf
        self._was_complete = False

    def note(self, change: str, ids: Sequence[str], connected: int, clients: int) -> None:
        """`change` is "joined" or "left"."""
        with self._lock:
            quiet_for = self._clock() - self._last_line
            if quiet_for >= 2 * self._gap:
                self._gap = _SHORTEST_GAP_SECONDS
            self._changes.setdefault(change, {}).update(dict.fromkeys(ids))
            self._tally = f"{connected:,} of {clients:,} connected"
            # The first round follows at once, and its lines should come after this one.
            completes = connected == clients and not self._was_complete
            self._was_complete |= completes
            wait = 0 if completes else self._gap - quiet_for
        if wait > 0:
            summarise_in(wait, self._write)
        else:
            self._write()

    def _write(self) -> None:
        with self._lock:
            changes, self._changes = self._changes, {}
            if not changes:
                return
            if self._clock() - self._last_line < 2 * self._gap:
                self._gap = min(2 * self._gap, PERIOD_SECONDS)
            self._last_line = self._clock()
            parts = [f"{listing(list(ids))} {change}" for change, ids in changes.items()]
            text = f"Client {', and client '.join(parts)} ({self._tally})."
        log.info("%s", text)
