"""Keeps what simulated sites would keep in their folders, since any worker may train any client."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import RecordDict
from torch import Tensor

from fedtide.runtime.executors import Executor, Reply
from fedtide_client.personal.folder import SiteModels
from fedtide_client.site.folder import SiteFolder
from fedtide_client.task import Task
from fedtide_proto.messages.results import RESULTS
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import LocalWork

DELIVERED_AT_ONCE = 32
"""Each of these replies holds a model until it is written."""


class InMemory(SiteModels):
    """A checkpoint takes the personal tensors from `held`, so that a resume gives the same bits."""

    def __init__(self, site: SiteFolder, setup: Setup, held: dict[str, Mapping[str, Tensor]]) -> None:
        super().__init__(site, setup)
        self._held = held

    def read_personal(self, client: str) -> Mapping[str, Tensor]:
        return self._held.get(client) or super().read_personal(client)

    def keep_personal(self, client: str, tensors: Mapping[str, Tensor]) -> None:
        self._held[client] = {name: tensor.clone() for name, tensor in tensors.items()}


class Keeping(Executor):
    def __init__(self, inner: Executor, run: Path) -> None:
        self.personal: dict[str, Mapping[str, Tensor]] = {}
        self._inner, self._site = inner, SiteFolder(run)
        self._models: SiteModels | None = None

    def run(self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[Reply]:
        if (models := self._models) is None or not (kind == RESULTS or self._has_personal):
            return self._inner.run(kind, clients, requests)
        replies, size = list[Reply](), DELIVERED_AT_ONCE if kind == RESULTS else len(clients)
        for start in range(0, len(clients), size):
            some = clients[start : start + size]
            given = list(map(models.give, some, requests[start : start + size]))
            for client, reply in zip(some, self._inner.run(kind, some, given), strict=True):
                replies.append(models.take(client, reply) if isinstance(reply, RecordDict) else reply)
        return replies

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        self._models, self._has_personal = InMemory(self._site, setup, self.personal), bool(setup.personal)
        self._inner.open(task, setup, frozen)

    def examples(self, clients: Sequence[str]) -> list[int]:
        return self._inner.examples(clients)

    def prepare(self, clients: Sequence[str], work: LocalWork) -> dict[str, Any]:
        return self._inner.prepare(clients, work)
