"""An exchange sends a job's requests and collects the replies. It is the only owner of open requests."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.round import Value


class OpenRequest(NamedTuple):
    round: int
    overdue: bool = False
    """Whether the run has stopped waiting for it."""


class Exchange(Protocol):
    """Its policy decides when to stop waiting, and whether the server sees single replies."""

    def collect(self, requests: Requests[Value]) -> Replies[Value]: ...

    def open_requests(self) -> Mapping[int, OpenRequest]:
        """By client. Safe to call from any thread."""
        return {}

    def withdraw(self, client: int) -> None:
        """Between two rounds: give up this client's open request, if it has one."""
        return
