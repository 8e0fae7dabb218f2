"""The client processes of `fedtide run`. Importing this module does not import torch."""

import itertools
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtide.runtime import logs
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address

if TYPE_CHECKING:
    from fedtide.experiment.schema import Experiment
    from fedtide_server.transport.grid import EventGrid

FORKS = sys.platform == "linux"
"""Windows cannot fork, and on macOS the system's libraries do not survive it."""
_MOST_BY_DEFAULT = 8
_GRACE_SECONDS = 2
"""For the client processes to finish their logs."""


def cores() -> int:
    """The cores that this process may use, with a container's limit taken into account."""
    from joblib import cpu_count

    return int(cpu_count())


def device_of(device: str, number: int) -> str:
    """The device of one of several processes. Unless `device` names one GPU, they take the GPUs in turn."""
    return f"cuda:{number % gpus}" if (gpus := _gpus(device)) > 1 else device


def device_slots(device: str, threads: int, most_cores: int | None = None) -> int:
    """How many processes can train at once: one for each GPU, or for each `threads` cores."""
    from fedtide_client.model.devices import choose_device

    if choose_device(device).type != "cpu":
        return max(1, _gpus(device))
    return max(1, (most_cores or cores()) // threads)


def _gpus(device: str) -> int:
    import torch

    return torch.cuda.device_count() if device.lower() in ("auto", "cuda") else 0


def process_count(experiment: "Experiment", clients: int, wanted: int | None) -> int:
    if wanted is None:
        return min(clients, max(1, cores() // experiment.local.threads), _MOST_BY_DEFAULT)
    if not 1 <= wanted <= clients:
        raise InputError(f"--processes {wanted} must be from 1 to the {clients} clients of the roster.")
    return wanted


class Launcher:
    """A new interpreter that imports torch at once, and runs client processes when it gets its orders.

    They end when its standard input closes, which happens however this process ends.
    """

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._watcher: threading.Thread | None = None
        # The numerical libraries read these only when they are imported.
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        # A session of its own keeps Ctrl-C from reaching it before the server has checkpointed.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedtide.cli.child", *map(str, sys.path)],
            stdin=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )

    def start(self, orders: Mapping[str, Any], grid: "EventGrid") -> None:
        """A client process that fails interrupts the `grid`."""
        self._watcher = threading.Thread(target=self._watch, args=(grid,), daemon=True)
        self._watcher.start()
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `_watch` reports it.
            self._process.stdin.write(json.dumps({**orders, "path": sys.path}).encode() + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if self._watcher:
            self._watcher.join(_GRACE_SECONDS)
        if FORKS:
            self._process.terminate()  # It kills its children first.
        else:
            self._process.kill()
        self._process.wait()

    def _watch(self, grid: "EventGrid") -> None:
        if status := self._process.wait():
            kind = InputError if status == 2 else FedtideError
            grid.interrupt(
                kind(
                    f"A client process ended with status {status}, so the run has stopped. --resume goes on."
                )
            )


class ClientProcesses(ExitStack):
    """A context whose client processes end when it is left."""

    def __init__(
        self,
        experiment: "Experiment",
        server: Address,
        device: str,
        grid: "EventGrid",
        early: Launcher | None = None,
        site: Path | None = None,
    ) -> None:
        """A launcher that was made `early` has had time for its imports."""
        super().__init__()
        self._threads = experiment.local.threads
        self._grid = grid
        self._started: set[str] = set()
        self._numbers = itertools.count()
        self._orders = {
            "experiment": experiment.to_dict(),
            "site": site and str(site.absolute()),
            "server": str(server),
            "device": device,
            "log_format": logs.current_format(),
            "fork": FORKS,
        }
        if early and early.threads != self._threads:
            early.close()
            early = None
        self._early = early

    def start(self, ids: Sequence[str], count: int = 1) -> None:
        """Spread those of `ids` that have no process yet over `count` new ones."""
        if not (new := [id for id in ids if id not in self._started]):
            return
        self._started.update(new)
        count = max(count, math.ceil(len(new) / limits.CLIENTS_PER_STREAM))
        # Round-robin, so that each group of a cycle is spread over all the processes.
        shares = [new[place::count] for place in range(count)]
        groups = [shares] if FORKS else [[share] for share in shares]
        launchers = [self._launcher() for _ in groups]
        for launcher, group in zip(launchers, groups, strict=True):
            launcher.start(
                self._orders | {"shares": [(next(self._numbers), ids) for ids in group]}, self._grid
            )

    def _launcher(self) -> Launcher:
        launcher, self._early = self._early or Launcher(self._threads), None
        return self.enter_context(closing(launcher))
