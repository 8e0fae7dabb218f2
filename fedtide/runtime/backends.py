"""Where a run's clients are: what every backend offers, and the one for remote clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import terms_of
from fedtide_client.task import Json, SurveyedTask, Task
from fedtide_proto.messages.setup import Setup, seal
from fedtide_server.clients.health import ClientHealth
from fedtide_server.clients.quorum import Quorum, QuorumConfig
from fedtide_server.clients.registration import Registration
from fedtide_server.clients.roster import Roster
from fedtide_server.loop import Callback
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.round import Mask


class Backend(ABC):
    """The defaults are for clients that are always there."""

    in_process = True
    """Whether training shares this process, and with it torch's random generator."""
    has_clock = True
    """Whether replies take time, so that some can be late."""
    callbacks: Sequence[Callback] = ()

    def __init__(self, prepared: Prepared, grid: EventGrid) -> None:
        clients = prepared.experiment.clients
        self.grid, self.roster = grid, Roster(clients.ids, clients.target, prepared.schedule)
        self.poll: Callable[[], bool] = lambda: False
        """Applies changes of the roster, and tells whether there were any."""

    @property
    def awaited(self) -> int:
        """How many clients the run is waiting for."""
        return 0

    @abstractmethod
    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]: ...

    @abstractmethod
    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        """Let clients join. The result goes into run.json."""

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        self.grid.check()

    @abstractmethod
    def await_round(self, number: int) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Bring the roster up to date, without waiting."""

    def missing(self) -> Mask:
        """Who is disconnected or failing."""
        return self.roster.absent


class RemoteBackend(Backend):
    in_process = False

    def __init__(
        self,
        prepared: Prepared,
        grid: EventGrid,
        transport: str = "grpc",
        launch: Callable[[Sequence[str]], None] | None = None,
    ) -> None:
        """`launch` starts those of the roster's clients that have no process yet.

        Such clients are known to be on their way, so waiting for them is not worth a log line. Their
        processes outlast a removal, since nobody would start them again.
        """
        super().__init__(prepared, grid)
        server = prepared.experiment.server
        self._transport = transport
        self._shared = prepared.task.for_clients
        self._health = ClientHealth(self.roster, grid.clock, server.deadline, server.patience)
        self._registration = Registration(grid, self.roster, self._health, releases=not launch)
        self.callbacks = [lambda result, record: self._health.note(result)]
        # A survey must hear from everybody, or a label that only one site has would be missing.
        paced = server.round_seconds and not launch and not isinstance(prepared.task.source, SurveyedTask)
        start_with = server.start_with or (1 if paced else None)
        config = QuorumConfig(
            start_with,
            prepared.experiment.rounds,
            server.patience,
            server.round_seconds,
            max(server.min_replies, terms_of(prepared.experiment).min_cohort),
            30 if launch else 1,
        )
        self._quorum = Quorum(grid, self.roster, self._registration, self._health, config)
        self._quorum.poll = self._poll_and_launch
        self._launch = launch

    def _poll_and_launch(self) -> bool:
        if (changed := self.poll()) and self._launch:
            self._launch(self.roster.names(~self.roster.excluded))
        return changed

    @property
    def awaited(self) -> int:
        return self._quorum.awaited

    def summaries(self, task: SurveyedTask) -> Mapping[str, Json]:
        self._registration.survey(seal(self._shared))
        self._quorum.await_summaries()
        summaries = self._registration.summaries
        return {id: summaries[id] for id in self.roster.ids if id in summaries}

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        self._registration.open(setup, frozen)
        return {"carrier": self._transport}

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        if resumed:
            self._quorum.await_return(finished=finished)
        else:
            self._quorum.await_start()

    def await_round(self, number: int) -> None:
        self._quorum.await_round(number)

    def refresh(self) -> None:
        self._quorum.refresh()

    def missing(self) -> Mask:
        missing = self.roster.absent
        missing[list(self._health.failing)] = True
        return missing
