"""Ctrl-C and SIGTERM stop a run between rounds, so that it can checkpoint first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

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

    # Python lets only the main thread handle signals.
    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, stop) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
