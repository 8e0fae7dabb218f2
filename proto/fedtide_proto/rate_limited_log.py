"""Messages that can come in floods. Those that are not shown are counted, and the count is always logged."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Hashable
from math import inf

log = logging.getLogger("fedtide")

SHOWN = 10
"""The most messages that are shown in one period."""
PERIOD_SECONDS = 60.0
_KEYS_KEPT = 1_000

_due: dict[Callable[[], None], threading.Timer] = {}


def summarise_in(seconds: float, summarise: Callable[[], None]) -> None:
    """Have it called after that time, or by `flush` if that comes first. Asking again changes nothing."""
    timer = threading.Timer(seconds, _summarise, (summarise,))
    timer.daemon = True
    if _due.setdefault(summarise, timer) is timer:
        timer.start()


@atexit.register
def flush() -> None:
    """Log every summary that is still to come."""
    for summarise in list(_due):
        _summarise(summarise)


def _summarise(summarise: Callable[[], None]) -> None:
    if timer := _due.pop(summarise, None):
        timer.cancel()
        summarise()


class RateLimitedLog:
    def __init__(
        self, what: str = "warning", level: int = logging.WARNING, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`what` is the noun that the summaries count."""
        self._what = what
        self._level = level
        self._clock = clock
        self._lock = threading.Lock()
        self._period_ends = -inf
        self._shown = self._hidden = 0
        self._latest = ""
        self._keys: set[Hashable] = set()

    def warn(self, text: str, *, key: Hashable = None, error: BaseException | None = None) -> None:
        """Messages with the same `key` are shown once, and counted from then on."""
        with self._lock:
            now = self._clock()
            if now >= self._period_ends:
                self._period_ends, self._shown = now + PERIOD_SECONDS, 0
            if self._shown >= SHOWN or key in self._keys:
                self._hidden += 1
                self._latest = f"{text} {type(error).__name__}: {error}" if error else text
                if self._hidden == 1:
                    summarise_in(self._period_ends - now, self._summarise)
                return
            self._shown += 1
            if key is not None:
                if len(self._keys) >= _KEYS_KEPT:
                    self._keys.clear()
                self._keys.add(key)
        log.log(self._level, "%s", text, exc_info=error)

    def _summarise(self) -> None:
        with self._lock:
            count, self._hidden = self._hidden, 0
            what = self._what + "s" * (count > 1)
            text = f"{count:,} more {what} in the last minute. The latest: {self._latest}"
        log.log(self._level, "%s", text)
