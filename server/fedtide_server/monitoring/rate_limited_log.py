"""Warnings that other machines can cause at will, and that must not fill the log."""

import logging
import time
from collections.abc import Callable
from math import inf

from fedtide_proto.wire import limits

log = logging.getLogger("fedtide")


class RateLimitedLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._minute_began = -inf
        self._count = 0

    def warn(self, text: str) -> None:
        if self._clock() >= self._minute_began + 60:
            if (unshown := self._count - limits.REFUSALS_LOGGED) > 0:
                log.warning("%d more refusals were not shown.", unshown)
            self._minute_began, self._count = self._clock(), 0
        self._count += 1
        if self._count <= limits.REFUSALS_LOGGED:
            log.warning("%s", text)
        elif self._count == limits.REFUSALS_LOGGED + 1:
            log.warning("Further refusals in this minute are not shown.")
