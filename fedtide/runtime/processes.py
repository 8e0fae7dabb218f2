"""The client processes of `fedtide run`."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedtide.experiment.schema import Experiment
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.wire.address import Address
from fedtide_server.transport.grid import EventGrid

_MOST_BY_DEFAULT = 8


def cores() -> int:
    """The cores that this process may use, with a container's limit taken into account."""
    from joblib import cpu_count

    return int(cpu_count())


def process_count(experiment: Experiment, wanted: int | None) -> int:
    clients = len(experiment.clients.ids)
    if wanted is None:
        return min(clients, max(1, cores() // experiment.local.threads), _MOST_BY_DEFAULT)
    if not 1 <= wanted <= clients:
        raise InputError(f"--processes {wanted} must be from 1 to the {clients} clients of the roster.")
    return wanted


@contextmanager
def launched(
    experiment: Experiment, server: Address, count: int, device: str, grid: EventGrid
) -> Iterator[None]:
    """Each process ends when its standard input closes, which happens however this process ends."""
    threads = str(experiment.local.threads)
    environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
    children: list[subprocess.Popen[bytes]] = []

    def watch(child: subprocess.Popen[bytes]) -> None:
        if status := child.wait():
            kind = InputError if status == 2 else FedtideError
            grid.interrupt(
                kind(
                    f"A client process ended with status {status}, so the run has stopped. --resume goes on."
                )
            )

    try:
        for _ in range(count):
            # A session of its own keeps Ctrl-C from reaching it before the server has checkpointed.
            command = [sys.executable, "-P", "-m", "fedtide.cli.child"]
            children.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            )
            threading.Thread(target=watch, args=(children[-1],), daemon=True).start()
        for place, child in enumerate(children):
            # Dealt like cards, so that a group of a cycle is spread over all the processes.
            ids = experiment.clients.ids[place::count]
            brief = {"experiment": experiment.to_dict(), "server": str(server), "ids": ids, "device": device}
            assert child.stdin is not None
            with suppress(BrokenPipeError):  # `watch` reports it.
                child.stdin.write(json.dumps(brief | {"path": sys.path}).encode() + b"\n")
                child.stdin.flush()
        yield
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()
            with suppress(BrokenPipeError):
                assert child.stdin is not None
                child.stdin.close()
