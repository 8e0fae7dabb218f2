"""Workers that torchrun has started, on any number of machines."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import distributed

from fedtide.runtime.executors import WorkerLostError
from fedtide.runtime.executors.link import Link

_PATIENCE = timedelta(days=30)
"""A rank waits through any round, and through a pause. A lost connection ends the wait at once."""
_runs = count()


class Place(NamedTuple):
    rank: int
    size: int
    on_machine: int
    """The rank among those of this machine."""


def place() -> Place:
    """Without torchrun, this process is the only rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or "RANK" not in os.environ:
        return Place(0, 1, 0)
    return Place(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


@contextmanager
def joined() -> Iterator[list[Link]]:
    """On rank 0, a link to each other rank. On those, the link to rank 0.

    The group is not torch's default one, and torchrun's variables are hidden. A task's metrics or its
    Trainer would otherwise take the ranks for one data-parallel job, and wait for each other.
    """
    rank, size, _ = place()
    links = []
    if size > 1:
        _choose_interface()
        c10d: Any = distributed
        store = next(c10d.rendezvous("env://"))[0]
        prefix = f"fedtide/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}"
        # Gloo also serves GPUs, as models and updates are in the host's memory.
        group = c10d.ProcessGroupGloo(c10d.PrefixStore(prefix, store), rank, size, _PATIENCE)
        links = [_RankLink(group, other) for other in ([0] if rank else range(1, size))]
        del group
    names = (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if "TORCHELASTIC_RUN_ID" in os.environ
        else ()
    )
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield list(links)
    finally:
        os.environ.update(hidden)
        for link in links:
            link.close()


def _choose_interface() -> None:
    """Use the one that leads to rank 0. Gloo would look up the host's name, which often gives 127.0.1.1."""
    family, kind, _, _, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # It sends nothing.
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _RankLink(Link):
    def __init__(self, group: Any, rank: int) -> None:
        self._group, self._rank = group, rank

    def write(self, data: memoryview) -> None:
        self._transfer("send", torch.from_numpy(np.require(data, requirements="W")))

    def _fill(self, data: memoryview) -> None:
        self._transfer("recv", torch.frombuffer(data, dtype=torch.uint8))

    def _transfer(self, direction: str, tensor: torch.Tensor) -> None:
        try:
            getattr(self._group, direction)([tensor], self._rank, 0).wait()
        except RuntimeError:
            raise WorkerLostError(
                f"Rank {self._rank} has ended or cannot be reached, so the run has stopped. See its log. "
                "--resume goes on."
            ) from None

    def close(self) -> None:
        self._group = None
