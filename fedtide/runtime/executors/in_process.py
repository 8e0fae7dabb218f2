"""Simulated clients in the server's own process."""

from collections.abc import Mapping, Sequence

from flwr.app import RecordDict
from torch import Tensor

from fedtide.runtime.executors import Executor, Reply
from fedtide_client.failures import Failures
from fedtide_client.handlers.runtime import ClientRuntime
from fedtide_client.site.policy import SitePolicy
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.setup import SURVEY, Setup, write_json
from fedtide_proto.messages.training import TRAIN, LocalWork


class InProcess(Executor):
    def __init__(self, source: Task | SurveyedTask, device: str, workers: int, policy: SitePolicy) -> None:
        """A cohort may be trained together on so many `workers`, which are threads."""
        self._source = source
        self._options = device, workers, policy
        self._failures = Failures()

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        self._runtime = ClientRuntime(task, setup, frozen, *self._options)

    def examples(self, clients: Sequence[str]) -> list[int]:
        return [self._runtime.examples(client) for client in clients]

    def prepare(self, clients: Sequence[str], work: LocalWork) -> str:
        trainer = self._runtime.trainer
        trainer.prepare(next(filter(trainer.examples, clients)), work)
        return trainer.engine

    def run(self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[Reply]:
        if kind == SURVEY and isinstance(self._source, SurveyedTask):
            return [write_json({"summary": self._source.describe(client)}) for client in clients]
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
