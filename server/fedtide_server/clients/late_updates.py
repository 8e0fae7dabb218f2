"""When a round ends, if requests stay open after it.

A round waits for everybody who is at work, also for earlier rounds, until the deadline or a full buffer.
So while a slow client works, the run advances at most one round a deadline, and never races ahead of it.
"""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Message

from fedtide_proto.errors import listing
from fedtide_server.clients.roster import Roster
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy

log = logging.getLogger("fedtide")

AWAITED_DEADLINES = 10
"""A client is waited for this many deadlines, or for server.patience or twice its last time if longer."""
OVERDUE_MODELS = 8
"""The most old models that are kept for clients that are no longer waited for."""


@dataclass(frozen=True)
class LateConfig:
    deadline: float
    patience: float
    min_replies: int
    buffered: bool
    max_staleness: int


class LateUpdates:
    def __init__(self, grid: EventGrid, strategy: RecipeStrategy, roster: Roster, config: LateConfig) -> None:
        self._grid = grid
        self._strategy = strategy
        self._roster = roster
        self._config = config
        self._open: dict[str, tuple[int, float]] = {}
        """By message id: the client, and when the request was sent."""
        self._inbox: deque[Message] = deque()
        """Replies that came after a round was full."""
        self._took: dict[int, float] = {}

    def gather(self, number: int, requests: Sequence[Message]) -> list[Message]:
        """Send a round's requests, and pass replies to the strategy until the round should end."""
        grid, pending = self._grid, self._strategy.pending
        self._close_abandoned()
        began, replies = grid.clock(), []
        if requests:
            clients = [client for client, request in pending.items() if request.round == number]
            self._open |= {
                id: (n, began) for id, n in zip(grid.push_messages(requests), clients, strict=True)
            }
        # With everybody overdue, nobody was asked, and empty rounds must not race by.
        stalled = (
            not requests and bool(pending) and all(n in pending for n in self._roster.connected.nonzero()[0])
        )
        while True:
            self._inbox += grid.pull_messages(list(self._open))
            while self._inbox and not self._is_full(number):
                replies += self._accept(self._inbox.popleft())
            now, deadline = grid.clock(), began + self._config.deadline
            next_overdue = self._mark_overdue(now)
            if next_overdue == math.inf and (replies or not stalled or now >= deadline):
                return replies
            timed_out = (
                now >= deadline
                and not self._config.buffered
                and self._strategy.arrived >= self._config.min_replies
            )
            if self._is_full(number) or (timed_out and not self._would_be_too_stale(number)):
                return replies
            grid.wait(min(next_overdue, deadline if now < deadline else math.inf) - now)

    def _accept(self, reply: Message) -> list[Message]:
        if not (sent := self._open.pop(reply.metadata.reply_to_message_id, None)):
            return []
        if self._strategy.pending[sent[0]].overdue and reply.has_content():
            self._took[sent[0]] = self._grid.clock() - sent[1]
        self._strategy.accept(reply)
        return [reply]

    def _is_full(self, number: int) -> bool:
        return self._strategy.has_enough and not self._would_be_too_stale(number)

    def _would_be_too_stale(self, number: int) -> bool:
        """Whether one more round would make an awaited update too stale."""
        oldest = number - self._config.max_staleness
        return any(
            request.round <= oldest and not request.overdue for request in self._strategy.pending.values()
        )

    def _mark_overdue(self, now: float) -> float:
        """Stop waiting for clients that took too long, and return the time when the next becomes overdue."""
        pending, config, soonest, names = self._strategy.pending, self._config, math.inf, []
        for client, sent_at in self._open.values():
            if not pending[client].overdue:
                limit = max(
                    config.patience, AWAITED_DEADLINES * config.deadline, 2 * self._took.get(client, 0)
                )
                if now < sent_at + limit:
                    soonest = min(soonest, sent_at + limit)
                else:
                    pending[client].overdue = True
                    names.append(self._roster.ids[client])
        if names:
            log.warning(
                "Client %s is taking so long that the run goes on without it. Its update will count if it "
                "comes. If the client is merely slow, raise server.deadline.",
                listing(names),
            )
            overdue = {client: request.round for client, request in pending.items() if request.overdue}
            kept_rounds = sorted(set(overdue.values()))[-OVERDUE_MODELS:]
            for client, round in overdue.items():
                if round not in kept_rounds:
                    self._strategy.give_up(client)
            self._close_abandoned()
        return soonest

    def _close_abandoned(self) -> None:
        """Cancel what the strategy no longer wants: the surplus, and the work of removed clients."""
        wanted = {request.message.metadata.message_id for request in self._strategy.pending.values()}
        if abandoned := [id for id in self._open if id not in wanted]:
            self._grid.cancel(abandoned)
            self._open = {id: sent for id, sent in self._open.items() if id in wanted}
