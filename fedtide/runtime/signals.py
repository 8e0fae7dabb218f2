"""Ctrl-C and SIGTERM stop a run between rounds, so that it can checkpoint first. SIGHUP only saves."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fedtide_proto import rate_limited_log
from fedtide_server.loop import InterruptedRunError
from fedtide_server.transport.grid import EventGrid


@contextmanager
def interruptible(grid: EventGrid) -> Iterator[None]:
    """A second Ctrl-C does not wait for the round."""
    interrupted = False

    def stop(number: int, _: object) -> None:
        nonlocal interrupted
        if interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted = True
        grid.interrupt(InterruptedRunError(number))

    def save(number: int, _: object) -> None:
        grid.save_requested = True
        grid.wake()

    handlers = {signal.SIGINT: stop, signal.SIGTERM: stop}
    # The commands ignore it, as `nohup` does. A user's own program keeps its own handling.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        handlers[signal.SIGHUP] = save
    if threading.current_thread() is not threading.main_thread():
        handlers = {}  # Python lets only the main thread handle signals.
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        rate_limited_log.flush()
