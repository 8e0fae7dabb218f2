"""What a job asks of clients, and what comes back. Clients are their positions on the roster."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from flwr.app import ArrayRecord, Message, RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages import privacy
from fedtide_proto.secure_aggregation.encoding import Shape
from fedtide_proto.secure_aggregation.summands import Summand
from fedtide_strategies.round import Miss, Missed, Sum, Value

DEADLINE = Miss(Missed.DEADLINE, "it did not reply before the deadline")
SURPLUS = Miss(Missed.SURPLUS, "others were first")

_REASONS: dict[int, Missed] = {
    ErrorCode.NODE_UNAVAILABLE: Missed.DISCONNECTED,
    ErrorCode.MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    privacy.BUDGET_SPENT: Missed.BUDGET_SPENT,
    privacy.NOT_FINITE: Missed.NON_FINITE,
    privacy.TOO_LARGE: Missed.TOO_LARGE,
}


@dataclass(frozen=True)
class Summing(Generic[Value]):
    """How replies are added up where the server may not see them singly."""

    weigh: Callable[[Sequence[int]], Mapping[int, float]]
    """The weights of the clients of one sum."""
    read: Callable[[Summand], Value]
    """The value of a weighted mean."""
    shape: Callable[[], Shape] = lambda: Shape(0, 0, ())
    """The lengths of a summand's vectors. By default it has only metrics."""


@dataclass(frozen=True)
class Requests(Generic[Value]):
    kind: str
    """Flower's message type."""
    round: int
    contents: Mapping[int, RecordDict]
    read: Callable[[int, RecordDict], Value | Miss]
    """Validates a client's reply as it arrives. It may also raise MalformedError."""
    summing: Summing[Value] | None = None
    enough: int | None = None
    """How many valid replies are wanted, if not all."""
    deadline: float | None = None
    """In place of the exchange's own."""
    model: ArrayRecord | None = None
    """The model to train from. Only an update of it can still count in a later round."""
    follow_up: RecordDict | None = None
    """Sent to whoever misses the deadline, and waited for. A process answers in order, so it is then free."""

    def messages(self, nodes: Sequence[int]) -> list[Message]:
        kind, group = self.kind, str(self.round)
        return [Message(own, nodes[client], kind, group_id=group) for client, own in self.contents.items()]


@dataclass
class Replies(Generic[Value]):
    singles: dict[int, Value] = field(default_factory=dict)
    sums: list[Sum[Value]] = field(default_factory=list)
    """In place of `singles`, under secure aggregation."""
    missed: dict[int, Miss] = field(default_factory=dict)
    late: dict[int, Requests[Value]] = field(default_factory=dict)
    """The earlier requests that some of `singles` answer."""
    epsilon: float = 0.0
    """The most that any of these sites says it has spent on DP-SGD."""
    bytes: int = 0
    """Sent and received for them, if they were all collected at once."""

    def by_client(self) -> dict[int, Value]:
        """In roster order: each client's own value, or the mean of the sum that it is in."""
        values = self.singles | {client: own.value for own in self.sums for client in own.members}
        return {client: values[client] for client in sorted(values)}

    def add(self, client: int, reply: Message, requests: Requests[Value]) -> None:
        """Take a reply's value, or why it has none. Other clients are not affected."""
        value: Value | Miss
        if reply.has_error():
            value = Miss(
                _REASONS.get(reply.error.code, Missed.ERROR), reply.error.reason or "no reason given"
            )
        else:
            self.epsilon = max(self.epsilon, privacy.read_epsilon(reply.content))
            try:
                value = requests.read(client, reply.content)
            except MalformedError as error:
                value = Miss(Missed.MALFORMED, str(error))
        self.note(client, value)

    def note(self, client: int, value: Value | Miss) -> None:
        if isinstance(value, Miss):
            self.missed[client] = value
        else:
            self.singles[client] = value

    def give_up(self, requests: Requests[Value]) -> None:
        """Note everybody who has not answered as missed."""
        unanswered = [n for n in requests.contents if n not in self.singles and n not in self.missed]
        self.missed |= dict.fromkeys(
            unanswered, SURPLUS if len(self.singles) == requests.enough else DEADLINE
        )
