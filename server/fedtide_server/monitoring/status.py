"""The live side of `fedtide status`, `pause`, `continue` and `stop`, which work through files."""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedtide_server.loop import InterruptedRunError, Loop
from fedtide_server.storage.file_names import PAUSE, ROSTER_CHANGES, STATUS, STOP
from fedtide_server.transport.grid import EventGrid

log = logging.getLogger("fedtide")

MOST_IDS = 1_000
_POLL_SECONDS = 0.1
_POLLS_PER_STATUS = 5


class LiveRun:
    """A context in which a thread writes the run's status and looks for an operator's commands."""

    def __init__(self, run: Path, grid: EventGrid, awaited: Callable[[], int]) -> None:
        self._loop: Loop | None = None
        self._round_seconds: float | None = None
        self.paused = False
        self._run = run
        self._grid = grid
        self._awaited = awaited
        self._progress: deque[tuple[float, int]] = deque(maxlen=120)
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fedtide-control", daemon=True)

    def __enter__(self) -> Self:
        self._clear()
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._over.set()
        self._thread.join()
        # A pause outlasts a crash, a signal and a reboot, after which a service resumes by itself.
        if error is None or (self._run / STOP).exists():
            (self._run / PAUSE).unlink(missing_ok=True)
        self._clear()

    def follow(self, loop: Loop, round_seconds: float | None) -> None:
        """Report on this loop, whose rounds may be paced."""
        self._round_seconds, self._loop = round_seconds, loop

    def hold(self, meanwhile: Callable[[], object]) -> float:
        """Wait while the run is paused, and return how many seconds that took on the Grid's clock."""
        if not (self._run / PAUSE).exists():
            return 0.0
        began, self.paused = self._grid.clock(), True
        log.info("Paused. To go on: fedtide continue %s", self._run)
        while (self._run / PAUSE).exists():
            time.sleep(_POLL_SECONDS)
            self._grid.check()
            meanwhile()
        log.info("Continuing.")
        self.paused = False
        self._progress.clear()
        return self._grid.clock() - began

    def _clear(self) -> None:
        for name in STOP, STATUS:
            (self._run / name).unlink(missing_ok=True)

    def _watch(self) -> None:
        polls, roster_bytes = 0, 0
        while not self._over.wait(_POLL_SECONDS if polls else 0):
            # A full disk must not end the run from here. Nor must a roster that is growing just now.
            with suppress(OSError, ValueError):
                if (self._run / STOP).exists():
                    self._grid.interrupt(InterruptedRunError(0))
                if polls % _POLLS_PER_STATUS == 0:
                    scratch = self._run / f".{STATUS}.part"
                    scratch.write_text(json.dumps(self._status()))
                    scratch.replace(self._run / STATUS)
                changes = self._run / ROSTER_CHANGES
                size = changes.stat().st_size if changes.exists() else 0
                if size != roster_bytes:
                    roster_bytes = size
                    self._grid.wake()
            polls += 1

    def _status(self) -> dict[str, Any]:
        if (loop := self._loop) is None:
            return {"state": "starting"}
        done, roster, state = loop.snapshot.state.round, loop.fleet.roster, loop.snapshot.state
        self._progress.append((time.monotonic(), done))
        (then, before), (now, _) = self._progress[0], self._progress[-1]
        pace = loop.snapshot.elapsed / done if done else None
        if done - before > 2:
            pace = (now - then) / (done - before)
        pace = max(pace or 0, self._round_seconds or 0) or None
        left = None if pace is None else pace * (loop.config.rounds - done)
        if left is not None and loop.config.time_limit:
            left = min(left, max(0.0, loop.config.time_limit - loop.snapshot.elapsed))
        pending = loop.exchange.open_requests()
        groups = {
            "connected": np.flatnonzero(roster.connected).tolist(),
            "disconnected": np.flatnonzero(roster.absent).tolist(),
            "working": sorted(pending),
            "late": sorted(client for client, request in pending.items() if request.round <= done),
            "set_aside": loop.strategy.algorithm.set_aside(state).tolist(),
        }
        return {
            "state": "paused" if self.paused else "waiting" if self._awaited() else "running",
            "round": done,
            "seconds_per_round": pace,
            "seconds_left": left,
            "counts": {name: len(clients) for name, clients in groups.items()},
            **{name: [roster.ids[n] for n in clients[:MOST_IDS]] for name, clients in groups.items()},
            "metrics": loop.writer.metrics,
        }
