"""When a round ends, if requests stay open after it.

A round waits for everybody who is at work, also for earlier rounds, until the deadline or a full buffer.
So while a slow client works, the run advances at most one round a deadline, and never races ahead of it.
"""

import logging
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from flwr.app import Message

from fedtide_proto.errors import listing
from fedtide_server.exchange import OpenRequest
from fedtide_server.exchange.deadline import DeadlineExchange
from fedtide_server.roster.roster import Roster
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.requests import DEADLINE, SURPLUS, Replies, Requests
from fedtide_strategies.round import Value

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
    buffer: int | None
    """How many updates end a round, in place of the cohort's."""
    over_selects: bool
    """Whether the requests beyond a full round are given up."""
    max_staleness: int


@dataclass
class _Sent:
    client: int
    requests: Requests[Any]
    at: float
    overdue: bool = False


class LateUpdates(DeadlineExchange):
    """Keeps the requests for updates open. All others end at the deadline."""

    def __init__(self, grid: EventGrid, roster: Roster, config: LateConfig) -> None:
        super().__init__(grid, roster.nodes, config.deadline)
        self._roster = roster
        self._config = config
        self._sent: dict[str, _Sent] = {}
        """By message id."""
        self._inbox: deque[Message] = deque()
        """Replies that came after a round was full."""
        self._took: dict[int, float] = {}

    def open_requests(self) -> dict[int, OpenRequest]:
        return {
            sent.client: OpenRequest(sent.requests.round, sent.overdue) for sent in [*self._sent.values()]
        }

    def withdraw(self, client: int) -> None:
        self._close([id for id, sent in self._sent.items() if sent.client == client])

    def collect(self, requests: Requests[Value]) -> Replies[Value]:
        if requests.model is None:
            return super().collect(requests)
        began, replies = self._grid.clock(), Replies[Value]()
        ids = self._grid.push_messages(requests.messages(self._nodes)) if requests.contents else ()
        self._sent |= {id: _Sent(n, requests, began) for id, n in zip(ids, requests.contents, strict=True)}
        self._wait(requests, replies, began + self._config.deadline)
        if self._config.over_selects and self._has_enough(requests, replies):
            replies.missed |= dict.fromkeys(self._close(list(self._sent)), SURPLUS)
        return replies

    def _wait(self, requests: Requests[Value], replies: Replies[Value], deadline: float) -> None:
        grid, config, number = self._grid, self._config, requests.round

        def is_full() -> bool:
            return self._has_enough(requests, replies) and not self._would_be_too_stale(number)

        # With everybody overdue, nobody was asked, and empty rounds must not race by.
        at_work = {sent.client for sent in self._sent.values()}
        stalled = not requests.contents and at_work and at_work >= {*self._roster.connected.nonzero()[0]}
        while True:
            self._inbox += grid.pull_messages(list(self._sent))
            while self._inbox and not is_full():
                reply = self._inbox.popleft()
                if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                    self._accept(sent, reply, replies, number)
                    stalled = False
            now = grid.clock()
            next_overdue = self._mark_overdue(now, replies)
            if next_overdue == math.inf and (not stalled or now >= deadline):
                return
            timed_out = now >= deadline and not config.buffer and len(replies.singles) >= config.min_replies
            if is_full() or (timed_out and not self._would_be_too_stale(number)):
                return
            grid.wait(min(next_overdue, deadline if now < deadline else math.inf) - now)

    def _accept(self, sent: _Sent, reply: Message, replies: Replies[Value], number: int) -> None:
        if sent.overdue and reply.has_content():
            self._took[sent.client] = self._grid.clock() - sent.at
        replies.add(sent.client, reply, sent.requests)
        if sent.client in replies.singles and sent.requests.round < number:
            replies.late[sent.client] = sent.requests

    def _has_enough(self, requests: Requests[Value], replies: Replies[Value]) -> bool:
        return len(replies.singles) >= (self._config.buffer or requests.enough or math.inf)

    def _would_be_too_stale(self, number: int) -> bool:
        """Whether one more round would make an awaited update too stale."""
        oldest = number - self._config.max_staleness
        return any(sent.requests.round <= oldest and not sent.overdue for sent in self._sent.values())

    def _mark_overdue(self, now: float, replies: Replies[Value]) -> float:
        """Stop waiting for clients that took too long, and return the time when the next becomes overdue."""
        least = max(self._config.patience, AWAITED_DEADLINES * self._config.deadline)
        soonest, names = math.inf, []
        for sent in (sent for sent in self._sent.values() if not sent.overdue):
            if now < (due := sent.at + max(least, 2 * self._took.get(sent.client, 0))):
                soonest = min(soonest, due)
            else:
                sent.overdue = True
                names.append(self._roster.ids[sent.client])
        if names:
            log.warning(
                "Client %s is taking so long that the run goes on without it. Its update will count if it "
                "comes. If the client is merely slow, raise server.deadline.",
                listing(names),
            )
            overdue = {id: sent.requests.round for id, sent in self._sent.items() if sent.overdue}
            kept = sorted(set(overdue.values()))[-OVERDUE_MODELS:]
            dropped = self._close([id for id, round in overdue.items() if round not in kept])
            replies.missed |= dict.fromkeys(dropped, DEADLINE)
        return soonest

    def _close(self, ids: list[str]) -> list[int]:
        """Cancel these requests, and return their clients."""
        self._grid.cancel(ids)
        return [self._sent.pop(id).client for id in ids]
