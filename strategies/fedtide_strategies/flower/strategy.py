"""The Flower Strategy that hosts every recipe: it turns plans into requests, and replies into commits."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedtide_proto.messages.privacy import with_clip
from fedtide_proto.messages.training import EVALUATE, TRAIN, Update, read_metrics
from fedtide_proto.model_layout import ModelState
from fedtide_proto.secure_aggregation.encoding import Shape
from fedtide_proto.secure_aggregation.summands import Summand, count_buffers, update_of
from fedtide_strategies.algorithm import Algorithm, RoundResult
from fedtide_strategies.flower.formats import MessageFormat
from fedtide_strategies.flower.requests import Replies, Requests, Summing
from fedtide_strategies.round import Base, Floats, Mask, Miss, Missed, Phase, Plan, Step, Sum
from fedtide_strategies.stages.aggregation import mean_metrics
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")

_LOST = Miss(Missed.LOST, "its reply was lost")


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


class RecipeStrategy(Strategy):
    """Any recipe as a Flower Strategy. `state` holds the model, and `arrays` is a copy of it to send.

    Only its own methods change `algorithm` and `state`. Flower's two for training are `plan` and `commit`,
    for a caller that carries the messages itself.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        state: State,
        roster: RosterView,
        format: MessageFormat,
        *,
        min_replies: int = 1,
        max_update_norm: float | None = None,
    ) -> None:
        self.algorithm, self.state, self.format = algorithm, state, format
        self.arrays = format.write_model(state.model)
        self._roster = roster
        self._min_replies = min_replies
        self._max_update_norm = max_update_norm or math.inf
        self._plan: Plan | None = None
        self._lost: dict[int, Miss] = {}
        self._sent: tuple[Requests[Update], list[Message]] | None = None

    def plan(
        self, config: ConfigRecord | None = None, busy: Sequence[int] = (), at_work: int = 0
    ) -> Requests[Update]:
        """The next round's requests. The `busy` have an open one, and `at_work` of them fill a place."""
        roster, number, arrays = self._roster, self.state.round + 1, self.arrays
        if self.state.as_declared and not roster.connected.all():
            self.state = replace(self.state, as_declared=False)
        self._plan = plan = self.algorithm.plan(
            self.state, roster.reachable(number), roster.target, busy, at_work, roster.examples
        )
        if plan.parameters is not None:
            arrays = self.format.write_model(self.state.model._replace(parameters=plan.parameters))
        # A request whose reply the schedule would lose is not worth sending.
        self._lost = {n: _LOST for n in plan.asked.tolist() if roster.loses(number, n)}
        asked = [client for client in plan.asked.tolist() if client not in self._lost]
        shifts = [plan.shifts.get(client) for client in asked]
        contents = list(self.format.train_requests(arrays, config or ConfigRecord(), plan.work, shifts))
        if plan.clip:
            for content in contents:
                with_clip(content, plan.clip)
        return Requests(
            TRAIN,
            number,
            dict(zip(asked, contents, strict=True)),
            partial(self._validate, sent=arrays),
            Summing(self._weigh, partial(self._mean_update, arrays), partial(self._shape, arrays)),
            enough=self.algorithm.per_round,
            model=arrays,
        )

    def commit(self, replies: Replies[Update], *, others_at_work: bool = False) -> RoundResult:
        """Apply the replies to the last plan. The result holds the old model, so do not keep it."""
        plan, self._plan, roster = self._plan, None, self._roster
        assert plan is not None, "plan comes first"
        updates: Mapping[int, Update] | Sum[Update] = replies.sums[0] if replies.sums else replies.singles
        missed = self._lost | replies.missed
        if len(counted := replies.by_client()) < self._min_replies:
            missed |= dict.fromkeys(counted, Miss(Missed.TOO_FEW, f"only {len(counted)} replied"))
            updates = {}
        late = {
            client: Base(earlier.round, self.format.read_model(earlier.model).parameters)
            for client, earlier in replies.late.items()
        }
        # An ordinary ClientApp tells its number of examples only with its update.
        if roster.target is not plan.round.target:
            plan = replace(plan, round=replace(plan.round, target=roster.target))
        state = replace(self.state, as_declared=False) if others_at_work else self.state
        result = self.algorithm.commit(state, plan, updates, missed, late)
        self.state, self.arrays = result.state, self.format.write_model(result.state.model)
        return result

    def grow(self, added: int) -> None:
        """Make room for clients at the end of the roster. `resize` must follow."""
        self.state = self.algorithm.grow(self.state, added)

    def resize(self, clients: int, excluded: int, per_round: int) -> None:
        self.algorithm = replace(self.algorithm, clients=clients, excluded=excluded, per_round=per_round)

    def forget(self, clients: Iterable[int]) -> None:
        """Let nothing that these clients have sent go on acting."""
        state = self.state
        for client in clients:
            state = self.algorithm.forget(state, client)
        self.state = replace(state, as_declared=False)

    def adopt(self, arrays: ArrayRecord, average: ModelState, plan: Plan | None) -> None:
        """Go on from another model. As the result of the round of `plan`, it joins the earlier `average`."""
        model = self.format.read_model(arrays).to(torch.float64)
        if plan:
            step = Step(plan, {}, model, average)
            self.algorithm.stages["average"].apply(self.state.stages["average"], step)
            average = step.average
        self.state, self.arrays = replace(self.state, model=model, average=average), arrays

    def read_replies(self, messages: Iterable[Message]) -> Replies[Update]:
        """Of those that answer the last `configure_train`. Each request counts once."""
        assert self._sent is not None, "configure_train comes first"
        (requests, sent), self._sent, replies = self._sent, None, Replies[Update]()
        # Some Grids give messages no ids.
        keys = (request.metadata.message_id or request.metadata.dst_node_id for request in sent)
        clients = dict(zip(keys, requests.contents, strict=True))
        for reply in messages:
            client = clients.pop(reply.metadata.reply_to_message_id or reply.metadata.src_node_id, None)
            if client is not None and len(replies.singles) != requests.enough:
                replies.add(client, reply, requests)
        replies.give_up(requests)
        return replies

    def summary(self) -> None:
        log.info("%d of %d clients a round", self.algorithm.per_round, self.algorithm.clients)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.arrays = arrays
        requests = replace(self.plan(config), round=server_round)
        self._sent = requests, requests.messages(self._roster.nodes)
        return self._sent[1]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, None]:
        self.commit(self.read_replies(replies))
        return self.arrays, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The last and the averaged model go to every connected client, whatever the declared schedule."""
        content, group = self.format.evaluate_request(arrays, config, self.state.average), str(server_round)
        return [Message(content, node, EVALUATE, group_id=group) for node in self._roster.nodes if node]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        by_node = {reply.metadata.src_node_id: reply.content for reply in replies if reply.has_content()}
        answered = {n: by_node[node] for n, node in enumerate(self._roster.nodes) if node in by_node}
        metrics = {n: own for n, reply in answered.items() if (own := read_metrics(reply))}
        return MetricRecord(mean_evaluation(metrics, self._roster.target)) if metrics else None

    def _weigh(self, clients: Sequence[int]) -> dict[int, float]:
        assert self._plan is not None, "plan comes first"
        return self.algorithm.weigh(self.state, self._plan, clients)

    def _shape(self, sent: ArrayRecord) -> Shape:
        model = self.format.read_model(sent)
        return Shape(len(model.parameters), count_buffers(model), ())

    def _mean_update(self, sent: ArrayRecord, mean: Summand) -> Update:
        update = update_of(mean, self.format.read_model(sent))
        if any(stage.phase == Phase.PROTECT for stage in self.algorithm.stages.values()):
            return update  # Rounding must not come before the noise.
        return replace(update, delta=update.delta.to(self.algorithm.dtype))

    def _validate(self, client: int, reply: RecordDict, sent: ArrayRecord) -> Update | Miss:
        update = self.format.read_update(reply, sent)
        size, buffers = update.norm, update.float_buffers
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


def mean_evaluation(
    metrics: Mapping[int, Mapping[str, float]], target: Floats, attackers: int = 0
) -> dict[str, Any]:
    """Target-weighted means over these clients, and their share of the target."""
    shares = target[list(metrics)]
    return mean_metrics(metrics.values(), shares, attackers) | {"coverage": min(1.0, float(shares.sum()))}
