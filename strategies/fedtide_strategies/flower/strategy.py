"""The Flower Strategy that hosts every recipe: it turns plans into messages, and replies into commits."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedtide_proto.errors import MalformedError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages import privacy
from fedtide_proto.messages.training import EVALUATE, TRAIN, Update, read_metrics, reply_key, request_key
from fedtide_strategies.algorithm import Algorithm, RoundResult
from fedtide_strategies.flower.formats import MessageFormat
from fedtide_strategies.round import Base, Floats, Mask, Miss, Missed, Plan
from fedtide_strategies.stages.aggregation import mean_metrics
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")

_REASONS: dict[int, Missed] = {
    ErrorCode.NODE_UNAVAILABLE: Missed.DISCONNECTED,
    ErrorCode.MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    privacy.BUDGET_SPENT: Missed.BUDGET_SPENT,
    privacy.NOT_FINITE: Missed.NON_FINITE,
    privacy.TOO_LARGE: Missed.TOO_LARGE,
}
DEADLINE = Miss(Missed.DEADLINE, "it did not reply before the deadline")
SURPLUS = Miss(Missed.SURPLUS, "others were first")


def miss_of(error: Error) -> Miss:
    return Miss(_REASONS.get(error.code, Missed.ERROR), error.reason or "no reason given")


class RosterView(Protocol):
    """What the strategy needs of the server's roster."""

    nodes: list[int]
    connected: Mask
    examples: Floats

    @property
    def target(self) -> Floats: ...

    def reachable(self, round: int) -> Mask: ...

    def loses(self, round: int, client: int) -> bool: ...

    def note_examples(self, client: int, count: float) -> bool: ...


@dataclass
class Pending:
    """A request that has not been answered yet."""

    message: Message
    round: int
    arrays: ArrayRecord
    overdue: bool = False
    """Whether the run has stopped waiting for it."""


class RecipeStrategy(Strategy):
    """Any recipe as a Flower Strategy. `state` holds the model, and Flower's arrays are copies of it."""

    def __init__(
        self,
        algorithm: Algorithm,
        state: State,
        roster: RosterView,
        format: MessageFormat,
        *,
        min_replies: int = 1,
        max_update_norm: float | None = None,
        late_updates: bool = False,
        buffer: int | None = None,
    ) -> None:
        """With `late_updates`, a request stays open after its round. A `buffer` of updates ends a round."""
        self.algorithm = algorithm
        self.state = state
        self.format = format
        self._roster = roster
        self._min_replies = min_replies
        self._max_update_norm = max_update_norm or math.inf
        self._late_updates = late_updates
        self._buffer = buffer
        self.pending: dict[int, Pending] = {}
        """By client."""
        self._clients: dict[str | int, int] = {}
        """Whose each request is. It is filled in once the Grid has given the requests their ids."""
        self._plan: Plan | None = None
        self._updates: dict[int, Update] = {}
        self._missed: dict[int, Miss] = {}
        self._late: dict[int, Base] = {}
        self._shares: Mapping[int, float] | None = None
        self._result: RoundResult | None = None
        self.reported_epsilon = 0.0
        """The most that any site says it has spent on DP-SGD."""

    def summary(self) -> None:
        log.info("%d of %d clients a round", self.algorithm.per_round, self.algorithm.clients)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        roster = self._roster
        if self._plan:  # A wrapper has dropped the last round without passing on its replies.
            self.pending, self._updates, self._missed = {}, {}, {}
        if self.state.as_declared and not roster.connected.all():
            self.state = replace(self.state, as_declared=False)
        at_work = sum(not request.overdue for request in self.pending.values())
        reachable = roster.reachable(server_round)
        self._plan = plan = self.algorithm.plan(
            self.state, reachable, roster.target, list(self.pending), at_work, roster.examples
        )
        if plan.parameters is not None:
            arrays = self.format.write_model(self.state.model._replace(parameters=plan.parameters))
        self._clients, messages, asked = {}, [], plan.asked.tolist()
        contents = self.format.train_requests(arrays, config, plan.work, [plan.shifts.get(n) for n in asked])
        for client, content in zip(asked, contents, strict=True):
            # A request whose reply the schedule would lose is not worth sending.
            if roster.loses(server_round, client):
                self._missed[client] = Miss(Missed.LOST, "its reply was lost")
            else:
                messages.append(Message(content, roster.nodes[client], TRAIN, group_id=str(server_round)))
                self.pending[client] = Pending(messages[-1], server_round, arrays)
        return messages

    @property
    def arrived(self) -> int:
        """How many valid updates the open round has."""
        return len(self._updates)

    @property
    def has_enough(self) -> bool:
        return len(self._updates) >= (self._buffer or self.algorithm.per_round)

    def accept(self, reply: Message) -> bool:
        """Validate a reply as it arrives, and tell whether the round now has enough valid ones."""
        assert self._plan is not None, "configure_train comes first"
        self._clients = self._clients or {request_key(own.message): n for n, own in self.pending.items()}
        client = self._clients.get(reply_key(reply), -1)
        # A request counts once, and only while it is open.
        if request := self.pending.pop(client, None):
            if isinstance(checked := self._validate(client, reply, request.arrays), Miss):
                self._missed[client] = checked
            else:
                self._updates[client] = checked
                if request.round < self._plan.round.number:
                    self._late[client] = Base(
                        request.round, self.format.read_model(request.arrays).parameters
                    )
        return self.has_enough

    def note_epsilon(self, reply: RecordDict) -> None:
        if "privacy" in reply:
            self.reported_epsilon = max(self.reported_epsilon, privacy.read_epsilon(reply))

    def weigh(self, clients: Sequence[int]) -> dict[int, float]:
        assert self._plan is not None, "configure_train comes first"
        return self.algorithm.weigh(self.state, self._plan, clients)

    def accept_mean(
        self, mean: Update | None, shares: Mapping[int, float], missed: Mapping[int, Miss]
    ) -> None:
        """In place of all replies: one mean of the updates of the clients in `shares`, with those weights."""
        self.pending.clear()
        self._updates, self._shares = dict.fromkeys(shares, mean) if mean else {}, shares
        self._missed |= missed

    def give_up(self, client: int) -> None:
        del self.pending[client]
        self._missed[client] = DEADLINE

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        assert self._plan is not None, "configure_train comes first"
        for reply in replies:
            if not self.has_enough:
                self.accept(reply)
        if self.has_enough and self.algorithm.over_select:
            self._missed |= dict.fromkeys(self.pending, SURPLUS)
            self.pending.clear()
        if not self._late_updates:
            for client in list(self.pending):
                self.give_up(client)
        plan, updates, missed, late = self._plan, self._updates, self._missed, self._late
        self._plan, self._updates, self._missed, self._late = None, {}, {}, {}
        if len(updates) < self._min_replies:
            missed |= dict.fromkeys(updates, Miss(Missed.TOO_FEW, f"only {len(updates)} replied"))
            updates = {}
        # An ordinary ClientApp tells its number of examples only with its update.
        if self._roster.target is not plan.round.target:
            plan = replace(plan, round=replace(plan.round, target=self._roster.target))
        state = replace(self.state, as_declared=False) if self.pending else self.state
        shares, self._shares = self._shares, None
        self._result = self.algorithm.commit(state, plan, updates, missed, late, shares)
        self.state = self._result.state
        return self.format.write_model(self.state.model), None

    def take_result(self) -> RoundResult:
        """What the last `aggregate_train` did. It is handed over once, because it holds the old model."""
        result, self._result = self._result, None
        assert result is not None, "aggregate_train comes first"
        return result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The last and the averaged model go to every connected client, whatever the declared schedule."""
        content = self.format.evaluate_request(arrays, config, self.state.average)
        return [
            Message(content, node, EVALUATE, group_id=str(server_round))
            for node in self._roster.nodes
            if node
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Target-weighted means over the clients that answered, and their share of the target."""
        return self.mean_evaluation(self.client_metrics(replies))

    def mean_evaluation(self, metrics: Mapping[int, Mapping[str, float]]) -> MetricRecord | None:
        if not metrics:
            return None
        target = self._roster.target[list(metrics)]
        return MetricRecord(
            mean_metrics(metrics.values(), target) | {"coverage": min(1.0, float(target.sum()))}
        )

    def client_metrics(self, replies: Iterable[Message]) -> dict[int, dict[str, float]]:
        """Each client's evaluation, in roster order. Those that failed are left out."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies if reply.has_content()}
        answered = {n: by_node[node] for n, node in enumerate(self._roster.nodes) if node in by_node}
        return {n: metrics for n, reply in answered.items() if (metrics := read_metrics(reply.content))}

    def _validate(self, client: int, reply: Message, sent: ArrayRecord) -> Update | Miss:
        """Return the reply's update, or why it is not counted. Other clients are not affected."""
        if reply.has_error():
            return miss_of(reply.error)
        self.note_epsilon(reply.content)
        try:
            update = self.format.read_update(reply.content, sent)
            size, buffers = update.norm, update.float_buffers
        except MalformedError as error:
            return Miss(Missed.MALFORMED, str(error))
        # A buffer may hold an infinity or NaN by design, but only where the server's model has it too.
        own = self.state.model.float_buffers
        finite = not len(own) or (buffers.isfinite() | (buffers == own) | buffers.isnan() & own.isnan()).all()
        if not (finite and math.isfinite(size) and math.isfinite(update.loss)):
            return Miss(Missed.NON_FINITE, "its update or its loss holds NaN or infinity")
        if size > self._max_update_norm:
            return Miss(
                Missed.TOO_LARGE,
                f"its update has norm {size:.3g}, over the bound of {self._max_update_norm:g}",
            )
        if not (0 < update.examples < 2**53 and self._roster.note_examples(client, update.examples)):
            return Miss(
                Missed.EXAMPLES,
                f"it reported {update.examples} examples, which is not its count when it joined",
            )
        return update
