"""The launcher of `fedtide run`'s client processes, which forks them so that torch is imported only once.

Its arguments are the server's `sys.path`, and its orders are one line of JSON on standard input.
gRPC, CUDA and thread pools do not survive a fork, so nothing may start them or run a user's code before it.
"""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedtide.cli.boundary import guarded
from fedtide.runtime import allocator, logs
from fedtide_proto import rate_limited_log


def preload() -> None:
    allocator.preload("fedtide.runtime.client", "fedtide.experiment.loading")


def _launch() -> None:
    sys.path[:] = sys.argv[1:]
    preload()
    orders = json.loads(sys.stdin.readline() or sys.exit(1))
    sys.path[:] = orders["path"]
    logs.use_format(orders["log_format"])
    logs.outlive_terminal()
    jobs = [partial(_serve, orders, *share) for share in orders["shares"]]
    (_fork(jobs) if orders["fork"] else jobs[0])()


def _fork(jobs: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """Return each job in a child of its own. The parent ends once all are done, or as soon as one fails."""
    children = set()
    for job in jobs:
        if not (child := os.fork()):
            return job
        children.add(child)

    status = 0
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        while children and not status:
            child, outcome = os.wait()
            children.remove(child)
            status = os.waitstatus_to_exitcode(outcome)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for child in children:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    os._exit(status if status >= 0 else 128 - status)


def _serve(orders: dict[str, Any], number: int, ids: list[str]) -> None:
    import numpy as np
    import torch

    from fedtide.experiment.loading import load_experiment
    from fedtide.runtime.client import run_client
    from fedtide.runtime.processes import device_of
    from fedtide_client.transport.options import ClientOptions
    from fedtide_proto.wire.address import Address

    threading.Thread(target=_end_with_server, daemon=True).start()
    # Forked processes would otherwise all draw the same numbers wherever a task does not seed them.
    np.random.seed()
    torch.default_generator.seed()
    experiment = load_experiment(orders["experiment"])
    device = device_of(orders["device"], number)
    server, site = Address.parse(orders["server"]), orders["site"] and Path(orders["site"])
    run_client(experiment, ClientOptions(server, ids, site=site, device=device))


def _end_with_server() -> None:
    # Not sys.stdin, whose lock a daemon thread must not hold when the interpreter shuts down.
    os.read(0, 1)
    try:
        rate_limited_log.flush()
    finally:
        os._exit(0)


if __name__ == "__main__":
    guarded(_launch, logging.WARNING)
