"""Where simulated clients run."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from flwr.app import Error, RecordDict
from torch import Tensor

from fedtide_client.task import Task
from fedtide_proto.errors import FedtideError
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import LocalWork

Reply = RecordDict | Error


class WorkerLostError(FedtideError):
    """A worker has ended. The rounds before this one are whole, so they are saved."""


class Executor(Protocol):
    """It is given each cohort whole, and may spread it over cores or machines. Clients are their ids."""

    def run(self, kind: str, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[Reply]:
        """A reply for each request of one round. Bad input is raised, as it would stop a real client."""

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        """Set the clients up. Before this, they answer only a survey."""

    def examples(self, clients: Sequence[str]) -> list[int]:
        """Load their data, and return the counts that they tell the server."""

    def prepare(self, clients: Sequence[str], work: LocalWork) -> dict[str, Any]:
        """Choose the engine on the first of these that has examples, and return what run.json says of it."""
