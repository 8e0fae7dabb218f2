"""Real `fedtide` processes. They are forked from one that has already imported torch, to save its seconds."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from support import free_address, until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fedtide.runtime.console", "fedtide.runtime.client", "pandas"])


def _main(arguments, folder, log):
    from fedtide.cli import main

    os.setsid()
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["fedtide", *arguments]
    try:
        main()
    finally:
        # As a real interpreter does first. Without it, multiprocessing would wait for joblib's idle workers.
        threading._shutdown()


class Process:
    def __init__(self, arguments, folder, log):
        self._log = log
        log.touch()
        self._process = _context.Process(target=_main, args=([str(a) for a in arguments], folder, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self, seconds=240):
        """The exit status."""
        self._process.join(seconds)
        assert not self.running, f"it did not end:\n{self.output}"
        return self._process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self.output

    def ends_incomplete(self):
        assert self.wait() == 3, self.output
        return self.output

    def refuses(self, *words):
        """It ends as for bad input, with a message that has these words."""
        assert self.wait() == 2, self.output
        assert "Traceback" not in self.output
        assert all(word in self.output for word in words), self.output

    def says(self, text):
        until(lambda: text in self.output or not self.running)
        assert text in self.output, self.output

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()


class Terminals:
    """Starts commands in one folder. The `fedtide` fixture is one of these."""

    def __init__(self, folder):
        self.folder = folder
        self.address = free_address()
        self._processes = []
        self._numbers = itertools.count()

    def __call__(self, *arguments):
        process = Process(arguments, self.folder, self.folder / f"process-{next(self._numbers)}.log")
        self._processes.append(process)
        return process

    def server(self, experiment, *arguments, out="run"):
        return self("server", experiment, "--listen", self.address, "--out", out, *arguments)

    def client(self, experiment, ids, *arguments):
        return self("client", experiment, "--server", self.address, "--id", ids, *arguments)

    def ledger(self, out="run"):
        return ledger(self.folder / out)

    def close(self):
        for process in self._processes:
            process.kill()


def ledger(run):
    """The whole lines of a run's ledger so far."""
    path = Path(run, "rounds.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
