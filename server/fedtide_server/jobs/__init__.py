"""A job asks clients for something, and uses their replies. It knows no transport, and no deadline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from fedtide_server.best import Sites
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.roster.roster import Roster
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.round import Value

State = TypeVar("State")
JobState = Mapping[str, Any]
"""Nested dicts of arrays, tensors and JSON values, which a checkpoint holds. At first it is empty."""


@dataclass
class Context:
    """What the jobs of one round see of the run, and what they hand on."""

    roster: Roster
    record: RoundRecord
    """Each job fills in its own fields."""
    result: RoundResult = field(init=False)
    """What the training did, for the jobs after it."""
    is_last: bool = False
    evaluates: bool = False
    """Whether an evaluation is due."""
    sites: Sites | None = field(default_factory=Sites)
    """The data behind the metric that decides the best model, or None if this model cannot be the best."""


class Job(Protocol[State, Value]):
    """After each round's training, the loop runs those whose state is a `JobState`."""

    name: str
    """Of its state in a checkpoint, and of its time in the ledger's `seconds`."""

    def plan(self, state: State, context: Context) -> Requests[Value] | None:
        """What to ask of whom. With None, the job has nothing to do in this round."""

    def commit(self, state: State, context: Context, replies: Replies[Value]) -> State:
        """The next state. It never writes into the old one, which may be on its way into a checkpoint."""
