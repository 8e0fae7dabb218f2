"""A client process of `fedtide run`, which gets its brief as one line on standard input."""

import json
import logging
import os
import sys
import threading

from fedtide.cli.boundary import guarded


def _serve() -> None:
    brief = json.loads(sys.stdin.readline() or sys.exit(1))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.path[:] = brief["path"]

    from fedtide.experiment.loading import load_experiment
    from fedtide.runtime.client import connect
    from fedtide_proto.wire.address import Address

    experiment = load_experiment(brief["experiment"])
    connect(experiment, Address.parse(brief["server"]), brief["ids"], device=brief["device"]).run()


def _end_with_parent() -> None:
    # Not sys.stdin, whose lock a daemon thread must not hold when the interpreter shuts down.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    guarded(_serve, logging.WARNING)
