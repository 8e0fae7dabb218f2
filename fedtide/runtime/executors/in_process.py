"""Simulated clients in one process."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import RecordDict
from torch import Tensor

from fedtide.runtime.allocator import expect_large_blocks
from fedtide.runtime.executors import Executor, Reply
from fedtide_client.failures import Failures
from fedtide_client.handlers.runtime import ClientRuntime
from fedtide_client.site.policy import SitePolicy
from fedtide_client.survey import summary_for
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.setup import SURVEY, Setup, write_json
from fedtide_proto.messages.training import TRAIN, LocalWork

WARM_UP_SECONDS = 3.0
"""What the first request of a kind may spend on imports and tracing."""


class InProcess(Executor):
    def __init__(self, source: Task | SurveyedTask, device: str, policy: SitePolicy) -> None:
        self.source, self._device, self._policy = source, device, policy
        self.opened: tuple[Setup, Mapping[str, Tensor]] | None = None
        self.block_size = 1
        """The most clients that the engine trains together."""
        self._failures = Failures()
        self._warm: set[str] = set()

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        expect_large_blocks()
        self._runtime = ClientRuntime(task, setup, frozen, self._device, True, self._policy)
        self.opened = setup, frozen

    def examples(self, clients: Sequence[str]) -> list[int]:
        return [self._runtime.examples(client) for client in clients]

    def prepare(self, clients: Sequence[str], work: LocalWork) -> dict[str, Any]:
        trainer = self._runtime.trainer
        trainer.prepare(next(filter(self._runtime.examples, clients)), work)
        self.block_size = trainer.block_size
        return {"engine": trainer.engine, "device": str(trainer.model.device)}

    def timed(
        self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]
    ) -> tuple[list[Reply], float]:
        """The replies, and the seconds that such requests take, or 0 if these do not show that."""
        began = time.perf_counter() + (0 if kind in self._warm else WARM_UP_SECONDS)
        self._warm.add(kind)
        return self.run(kind, clients, requests), max(0.0, time.perf_counter() - began)

    def run(self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[Reply]:
        if kind == SURVEY and isinstance(self.source, SurveyedTask):
            summaries = (summary_for(self.source, id, requests[0], self._policy.terms) for id in clients)
            return [write_json({"summary": own}) for own in summaries]
        if kind == TRAIN:
            self.examples(clients)  # Data that will not load stops the run.
            results = self._runtime.train(clients, requests)
        else:
            results = [self._answer(kind, *asked) for asked in zip(clients, requests, strict=True)]
        return [self._reply(client, result) for client, result in zip(clients, results, strict=True)]

    def _answer(self, kind: str, client: str, request: RecordDict) -> RecordDict | Exception:
        try:
            return self._runtime.answer(kind, client, request)
        except Exception as error:  # The task's code may raise anything, and only this client has failed.
            return error

    def _reply(self, client: str, result: RecordDict | Exception) -> Reply:
        if isinstance(result, InputError) and self._runtime.trainer.examples(client):
            raise result
        return self._failures.report(client, result) if isinstance(result, Exception) else result
