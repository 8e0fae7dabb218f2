"""Worker processes on this machine."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch
from joblib.externals.loky.backend import get_context, reduction

from fedtide.runtime import allocator
from fedtide.runtime.executors import WorkerLostError
from fedtide.runtime.executors.in_process import InProcess
from fedtide.runtime.executors.link import Link, SocketLink
from fedtide.runtime.executors.pool import Starter, answers, opening
from fedtide.runtime.executors.worker import serve
from fedtide.runtime.memory_estimate import free_bytes, peak_bytes
from fedtide.runtime.processes import FORKS
from fedtide_client.errors import Attempt, describe

log = logging.getLogger("fedtide")

FORK_SECONDS, SPAWN_SECONDS = 0.4, 15.0
"""The work that must be left for workers to pay. A new interpreter has to import torch and load the task."""
FORKED_BYTES = 0.15e9
"""What a forked worker ends up copying of Python and its libraries."""
_OWN_THREAD_POOLS = {"polars", "jax", "tensorflow", "duckdb"}


class LocalWorkers(ExitStack, Starter):
    """A context whose workers end when it is left."""

    def __init__(
        self,
        own: InProcess,
        build: Callable[[int], InProcess],
        most: int,
        on_start: Callable[[int], None] | None,
    ) -> None:
        """`build` makes the clients of the worker with a given number, in a new interpreter.

        Without `on_start`, it starts all the workers before round 1. With it, it starts them once they pay,
        as far as memory allows, and tells it how many there are. `most` includes this process.
        """
        super().__init__()
        self._own, self._build, self._on_start = own, build, on_start
        self._most = 1 if multiprocessing.current_process().daemon else most  # A daemon may have no children.
        self._bytes_before, self._may_fork = 0, FORKS

    def start(self, seconds: float, blocks: int) -> list[Link]:
        self._bytes_before = self._bytes_before or psutil.Process().memory_info().rss
        count = min(self._most, blocks) - 1
        if count < 1 or (self._on_start and seconds < FORK_SECONDS):
            return []
        forks = self._may_fork = self._may_fork and _can_fork()
        if self._on_start:
            if seconds < SPAWN_SECONDS and not forks:
                return []
            # A forked worker shares the data that was loaded before round 1.
            each = peak_bytes() + (FORKED_BYTES - self._bytes_before if forks else 0)
            if (room := int(0.8 * free_bytes() / max(each, FORKED_BYTES))) < count:
                log.info("Memory has no room for %d workers. --workers overrides that.", count + 1)
                count = room
        self._most = 1
        with Attempt(any_error=True) as starting:
            links = (self._fork if forks else self._spawn)(count) if count > 0 else []
        if starting.error:
            self.close()
            log.warning("Training in one process, as no worker could start. %s.", describe(starting.error))
            return []
        if links:
            log.info("Training in %d processes.", 1 + len(links))
            if self._on_start:
                self._on_start(1 + len(links))
        return links

    def _fork(self, count: int) -> list[Link]:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About our own threads.
            make = multiprocessing.get_context("fork").Process
            return [self._launch(make, _forked, self._own) for _ in range(count)]

    def _spawn(self, count: int) -> list[Link]:
        # Loky pickles a notebook's functions and classes by value, and does not run the user's script again.
        pickled = memoryview(reduction.dumps(self._build))
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(torch.get_num_threads()))
        make = partial(get_context("loky").Process, env=threads)
        links = [
            self._launch(make, _spawned, 1 + n, len(pickled), log.getEffectiveLevel()) for n in range(count)
        ]
        assert self._own.opened
        for link in links:
            link.write(pickled)
            link.send(*opening(*self._own.opened))
        answers(links)
        return links

    def _launch(self, make: Callable[..., BaseProcess], job: Callable[..., None], *arguments: object) -> Link:
        near, far = socket.socketpair()
        self.enter_context(near)
        with far:
            process = make(target=_work, args=(job, far, os.getpid(), arguments), name="fedtide-simulate")
            process.start()
        self.callback(_end, process)
        return _ProcessLink(near, process)


class _ProcessLink(SocketLink):
    def __init__(self, end: socket.socket, process: BaseProcess) -> None:
        super().__init__(end)
        self._process = process

    def _lost(self) -> WorkerLostError:
        self._process.join(5)
        status = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        advice = " If memory ran out, lower --workers." if status == -9 else ""
        return WorkerLostError(f"A worker process {how}, so the run has stopped. --resume goes on.{advice}")


def _can_fork() -> bool:
    """A fork starts at once and shares the data, but devices, thread pools and connections do not survive."""
    if torch.accelerator.is_available() or torch.get_num_threads() > 1:
        return False
    connected = any(connection.raddr for connection in psutil.Process().net_connections())
    return not connected and _OWN_THREAD_POOLS.isdisjoint(sys.modules)


def _work(job: Callable[..., None], end: socket.socket, parent: int, arguments: tuple[object, ...]) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the round is finished and saved.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.name == "posix":
        threading.Thread(target=end_with_parent, daemon=True).start()
    allocator.reuse_memory()
    with suppress(WorkerLostError):
        job(SocketLink(end), *arguments)


def _forked(link: Link, own: InProcess) -> None:
    gc.freeze()
    # The live display holds a lock in the streams that it puts in their place.
    sys.stdout, sys.stderr = (open(n, "w", 1, errors="backslashreplace", closefd=False) for n in (1, 2))  # noqa: SIM115
    # A data set may read from a file that it keeps open, and a fork shares the position in it.
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            if path.is_file() and not path.lstat().st_mode & 0o200:
                number, again = int(path.name), os.open(path, os.O_RDONLY)
                os.lseek(again, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(again, number, os.get_inheritable(number))
                os.close(again)
    serve(link, lambda: own)


def _spawned(link: Link, number: int, size: int, level: int) -> None:
    log.setLevel(level)
    pickled = link.read(size)  # From this process's parent, over a socket that has no address.
    serve(link, lambda: pickle.loads(pickled)(number))


def _end(process: BaseProcess) -> None:
    if process.is_alive():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).kill()
    process.join()
