"""The Flower Strategy that hosts every recipe: it turns plans into messages, and replies into commits."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Protocol

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedtide_proto import flower_internals
from fedtide_proto.errors import DivergenceError, MalformedError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import Update
from fedtide_proto.model_layout import Layout
from fedtide_strategies.algorithm import Algorithm, Outcome, Plan
from fedtide_strategies.dialect import Dialect
from fedtide_strategies.flower.client_metrics import read_figures, weighted_means
from fedtide_strategies.round import Floats, Indices, Mask
from fedtide_strategies.stages.screening import Missed, RejectedError, screen
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")


class Attendance(Protocol):
    """What the strategy needs to know of the roster."""

    ids: Sequence[str]
    nodes: list[int]
    """Each client's Flower node, or 0 while it is not connected."""
    examples: Indices
    """What each client first reported, or 0."""

    @property
    def target(self) -> Floats: ...

    def reachable(self, round: int) -> Mask: ...

    def all_connected(self) -> bool: ...

    def note_examples(self, client: int, count: int) -> None: ...


@dataclass(frozen=True)
class Report:
    """The last round, for the record."""

    plan: Plan
    outcome: Outcome
    missed: dict[int, RejectedError]
    train_loss: float | None
    median_loss: float | None


class RecipeStrategy(Strategy):
    """Any recipe as a Flower Strategy. `state` is the truth; the arrays that Flower hands round mirror it."""

    def __init__(
        self,
        algorithm: Algorithm,
        state: State,
        roster: Attendance,
        layout: Layout,
        dialect: Dialect,
        *,
        min_replies: int = 1,
        max_update_norm: float | None = None,
        retarget: Callable[[Mapping[int, RecordDict]], Floats] | None = None,
    ) -> None:
        """`retarget` gives a round's target from its sound replies, where only those tell clients' sizes."""
        self.algorithm = algorithm
        self.state = state
        self.roster = roster
        self.dialect = dialect
        self.report: Report | None = None
        self._min_replies = min_replies
        self._max_update_norm = max_update_norm
        self._retarget = retarget
        self._largest = min(torch.finfo(slot.dtype).max for slot in layout.having("parameters"))
        self._open: tuple[Plan, ArrayRecord, list[Message]] | None = None

    @property
    def asked(self) -> list[int]:
        """The clients of the round under way, in the order of its messages."""
        return self._open[0].asked.tolist() if self._open else []

    def summary(self) -> None:
        log.info("%d of %d clients a round", self.algorithm.per_round, self.algorithm.clients)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self.state.as_declared and not self.roster.all_connected():
            self.state = replace(self.state, as_declared=False)
        plan = self.algorithm.plan(self.state, self.roster.reachable(server_round), self.roster.target)
        messages = [
            flower_internals.order(content, self.roster.nodes[client], training.TRAIN, str(server_round))
            for client, content in zip(
                plan.asked.tolist(), self.dialect.orders(plan, arrays, config), strict=True
            )
        ]
        self._open = plan, arrays, messages
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        assert self._open is not None, "configure_train comes first"
        (plan, sent, orders), self._open = self._open, None
        answers = _match(plan, orders, replies)
        updates, missed = self._sort(plan, sent, answers)
        if self._retarget:
            target = self._retarget({client: answers[client].content for client in updates})
            plan = replace(plan, round=replace(plan.round, target=target))
        state, outcome = self.algorithm.commit(self.state, plan, updates)
        low, high = state.model.parameters.aminmax()
        if not -self._largest <= low.item() <= high.item() <= self._largest:
            raise DivergenceError(f"the model overflowed in round {server_round}")
        if any(rejection.reason != Missed.LOST for rejection in missed.values()):
            state = replace(state, as_declared=False)

        for client, update in updates.items():
            self.roster.note_examples(client, update.examples)
        losses = [update.loss for update in updates.values()]
        loss, median = (sum(losses) / len(losses), median_low(losses)) if losses else (None, None)
        self.state, self.report = state, Report(plan, outcome, missed, loss, median)
        return self.dialect.arrays(state.model), None if loss is None else flower_internals.record(
            MetricRecord, {"loss": loss}
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The last and the averaged model go to every connected client, whatever the declared schedule."""
        content = self.dialect.evaluation(self.state, arrays, config)
        return [
            Message(content, node, training.EVALUATE, group_id=str(server_round))
            for node in self.roster.nodes
            if node
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Target-weighted means over the clients that answered, and their share of the target."""
        figures = self.client_figures(replies)
        if not figures:
            return None
        return MetricRecord(dict(weighted_means(figures, self.roster.target)))

    def client_figures(self, replies: Iterable[Message]) -> dict[int, dict[str, float]]:
        """Each client's evaluation, in roster order. Failed and non-finite ones are left out."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies if reply.has_content()}
        answered = {n: by_node[node] for n, node in enumerate(self.roster.nodes) if node in by_node}
        return {n: figures for n, reply in answered.items() if (figures := read_figures(reply.content))}

    def _sort(
        self, plan: Plan, sent: ArrayRecord, answers: Mapping[int, Message]
    ) -> tuple[dict[int, Update], dict[int, RejectedError]]:
        """Sound updates and misses, in roster order."""
        updates: dict[int, Update] = {}
        missed: dict[int, RejectedError] = {}
        for client in plan.asked.tolist():
            try:
                updates[client] = self._read(client, answers.get(client), sent)
            except RejectedError as rejection:
                # A fresh one, because a traceback would keep the reply in memory.
                missed[client] = RejectedError(rejection.reason, str(rejection))
        if len(updates) < self._min_replies:
            too_few = RejectedError(Missed.TOO_FEW, f"only {len(updates)} replied")
            return {}, missed | dict.fromkeys(updates, too_few)
        return updates, missed

    def _read(self, client: int, reply: Message | None, sent: ArrayRecord) -> Update:
        if reply is None:
            raise RejectedError(Missed.DEADLINE, "it did not reply before the deadline")
        if reply.has_error():
            raise RejectedError.of(reply.error)
        try:
            update = self.dialect.update(reply.content, sent)
        except MalformedError as error:
            raise RejectedError(Missed.MALFORMED, str(error)) from error
        screen(
            update, self.state.model.float_buffers, int(self.roster.examples[client]), self._max_update_norm
        )
        return update


def _match(plan: Plan, orders: list[Message], replies: Iterable[Message]) -> dict[int, Message]:
    """Each asked client's reply. An order counts once, and only in its own round."""
    answers: dict[str | int, Message] = {}
    # A Grid that a user wrote for a test may give its messages no ids.
    for reply in replies:
        answers.setdefault(reply.metadata.reply_to_message_id or reply.metadata.src_node_id, reply)
    keys = (order.metadata.message_id or order.metadata.dst_node_id for order in orders)
    return {n: answers[key] for n, key in zip(plan.asked.tolist(), keys, strict=True) if key in answers}
