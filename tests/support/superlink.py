"""A real SuperLink and SuperNodes, on loopback."""

import itertools
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support import free_address, until

BIN = Path(sys.executable).parent


class Federation:
    def __init__(self, folder):
        self.folder = folder
        self.address = free_address()
        self._processes = []
        self._numbers = itertools.count()
        (folder / "home").mkdir()
        (folder / "home" / "config.toml").write_text(
            f'[superlink.trial]\naddress = "{self.address}"\ninsecure = true\n'
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end(*self._processes)

    def superlink(self):
        link = self._start("flower-superlink", "--insecure", *_listening_at(self.address))
        until(lambda: link.poll() is not None or _answers(self.address))
        assert link.poll() is None, self.logs

    def supernode(self, node_config):
        arguments = "--insecure", "--superlink", self.address, "--node-config", node_config
        return self._start("flower-supernode", *arguments, *_listening_at(free_address()))

    def run(self, app, run_config):
        """Starts `flwr run`, which ends when the run does."""
        return self._start("flwr", "run", str(app), "trial", "--stream", "--run-config", run_config)

    def end(self, *processes):
        """SIGTERM first, on which a SuperNode signs off, and then whatever is left of them."""
        family = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
                process.terminate()
        psutil.wait_procs(processes, timeout=10)
        for process in (*processes, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def logs(self):
        logs = sorted(self.folder.glob("*.log"))
        return "\n".join(f"--- {log.name}\n{log.read_text()[-3000:]}" for log in logs)

    def _start(self, program, *arguments):
        # Flower starts its other programs by name.
        environment = os.environ | {
            "FLWR_HOME": str(self.folder / "home"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        with (self.folder / f"{next(self._numbers)}-{program}.log").open("w") as log:
            process = psutil.Popen(
                [BIN / program, *arguments],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._processes.append(process)
        return process


def _listening_at(address):
    host, port = address.split(":")
    return "--host", host, "--port", port


def _answers(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
