"""Where a run's clients are: what every backend offers, and the one for remote clients."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import terms_of
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.messages.setup import Setup
from fedtide_server.exchange import Exchange
from fedtide_server.exchange.joining import JoiningExchange
from fedtide_server.loop import Fleet
from fedtide_server.roster.health import ClientHealth
from fedtide_server.roster.quorum import Quorum, QuorumConfig
from fedtide_server.roster.registration import Registration
from fedtide_server.roster.roster import Roster
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.round import Mask

Poll = Callable[[], bool]
"""Applies changes of the roster, and tells whether there were any."""


class Backend(Fleet):
    """The defaults are for clients that are always there."""

    carrier = "simulation"
    in_process = True
    """Whether training shares this process, and with it torch's random generator."""
    is_local = True
    """Whether the clients' folders are in the run directory."""
    has_clock = True
    """Whether replies take time, so that some can be late."""

    def __init__(self, roster: Roster, grid: EventGrid) -> None:
        self.roster, self.grid = roster, grid
        self.personal = {}
        self._poll: Poll = lambda: False

    @property
    def awaited(self) -> int:
        """How many clients the run is waiting for."""
        return 0

    @abstractmethod
    def joining(self) -> Exchange:
        """The exchange for jobs that come before `open`."""

    @abstractmethod
    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor], poll: Poll) -> dict[str, Any]:
        """Let clients join. The result goes into run.json."""

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        self.grid.check()

    def await_any(self, clients: Mask, seconds: float) -> bool:
        """Wait for one of these to be connected. False if the time ran out."""
        return False

    def note(self, result: RoundResult) -> None:
        pass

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
        super().__init__(prepared.new_roster(), grid)
        server = prepared.experiment.server
        self.carrier = transport
        self._health = ClientHealth(self.roster, grid.clock, server.deadline, server.patience)
        self._registration = Registration(grid, self.roster, self._health, releases=not launch)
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
        self._quorum = Quorum(
            grid, self.roster, self._registration, self._health, config, self._poll_and_launch
        )
        self._launch, self.is_local = launch, bool(launch)

    def _poll_and_launch(self) -> bool:
        if (changed := self._poll()) and self._launch:
            self._launch(self.roster.names(~self.roster.excluded))
        return changed

    @property
    def awaited(self) -> int:
        return self._quorum.awaited

    def joining(self) -> Exchange:
        return JoiningExchange(self._registration, self._quorum)

    def note(self, result: RoundResult) -> None:
        self._health.note(result)

    def open(self, task: Task, setup: Setup, frozen: Mapping[str, Tensor], poll: Poll) -> dict[str, Any]:
        self._poll = poll
        self._registration.open(setup, frozen)
        return {"carrier": self.carrier}

    def await_start(self, *, resumed: bool, finished: bool) -> None:
        if resumed:
            self._quorum.await_return(finished=finished)
        else:
            self._quorum.await_start()

    def await_round(self, number: int) -> None:
        self._quorum.await_round(number)

    def await_any(self, clients: Mask, seconds: float) -> bool:
        return seconds > 0 and self._quorum.await_any(clients, seconds)

    def refresh(self) -> None:
        self._quorum.refresh()

    def missing(self) -> Mask:
        missing = self.roster.absent
        missing[list(self._health.failing)] = True
        return missing
