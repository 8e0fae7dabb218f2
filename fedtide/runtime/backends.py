"""The clients of a run as the session sees them, and the kind that connect through a Grid."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.messages.training import Setup
from fedtide_server.clients.health import ClientHealth
from fedtide_server.clients.quorum import Patience, Quorum
from fedtide_server.clients.registration import Registration
from fedtide_server.clients.roster import Roster
from fedtide_server.transport.grid import EventGrid


class Fleet(Protocol):
    roster: Roster
    in_process: bool
    """Whether training shares this process, and with it torch's random generator."""

    @property
    def grid(self) -> EventGrid: ...

    @property
    def awaited(self) -> int: ...

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]: ...

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        """Let clients join. The result goes into the run's facts."""

    def await_start(self, *, resumed: bool, finished: bool) -> None: ...

    def await_round(self) -> None: ...


def new_roster(prepared: Prepared) -> Roster:
    clients, server = prepared.experiment.clients, prepared.experiment.server
    standing = ClientHealth(clients.ids, server.deadline, server.patience)
    return Roster(clients.ids, clients.target, prepared.schedule, standing)


class RemoteFleet:
    in_process = False

    def __init__(
        self, prepared: Prepared, grid: EventGrid, carrier: str = "grpc", launched: bool = False
    ) -> None:
        """`launched` clients are known to be on their way, so waiting for them is no news."""
        server = prepared.experiment.server
        self.grid = grid
        self.roster = new_roster(prepared)
        self._carrier = carrier
        self._shared = prepared.task.shared
        self._reception = Registration(grid, self.roster)
        # A survey must hear from everybody, or a label that only one site has would be missing.
        paced = server.round_seconds and not launched and not isinstance(prepared.task.source, SurveyedTask)
        start_with = server.start_with or (1 if paced else len(self.roster.ids))
        patience = Patience(
            start_with,
            server.patience,
            server.round_seconds,
            server.min_replies,
            quiet_seconds=30 if launched else 1,
        )
        self._gate = Quorum(grid, self.roster, self._reception, patience)

    @property
    def awaited(self) -> int:
        return self._gate.awaited

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]:
        self._reception.survey(self._shared)
        self._gate.await_summaries()
        summaries = self._reception.summaries
        return {id: summaries[id] for id in self.roster.ids if id in summaries}

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        self._reception.open(setup, frozen)
        return {"carrier": self._carrier}

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        if resumed:
            self._gate.await_return(finished=finished)
        else:
            self._gate.await_start()

    def await_round(self) -> None:
        self._gate.await_round()
