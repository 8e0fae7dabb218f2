"""The plain exchange: it waits for all replies, for enough of them, or until the deadline."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from fedtide_server.exchange import Exchange, OpenRequest
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.round import Value


class DeadlineExchange(Exchange):
    def __init__(self, grid: EventGrid, nodes: Sequence[int], deadline: float | None) -> None:
        """`nodes` has each client's node, and is kept up to date by the roster."""
        self._grid = grid
        self._nodes = nodes
        self._deadline = deadline
        self._open: dict[int, OpenRequest] = {}

    def collect(self, requests: Requests[Value]) -> Replies[Value]:
        replies: Replies[Value] = Replies()
        clients, traffic = list(requests.contents), self._grid.traffic
        if not clients:
            return replies
        self._open, before = (
            dict.fromkeys(clients, OpenRequest(requests.round)),
            traffic.sent + traffic.received,
        )
        messages, deadline = requests.messages(self._nodes), requests.deadline or self._deadline
        with closing(self._grid.gather(messages, deadline)) as arrivals:
            for place, reply in arrivals:
                del self._open[clients[place]]
                replies.add(clients[place], reply, requests)
                if len(replies.singles) == requests.enough:
                    break
        unanswered, self._open = self._open, {}
        replies.give_up(requests)
        if requests.follow_up is not None:
            again = replace(requests, contents=dict.fromkeys(unanswered, requests.follow_up))
            self._grid.send_and_receive(again.messages(self._nodes), timeout=deadline)
        replies.bytes = traffic.sent + traffic.received - before
        return replies

    def open_requests(self) -> dict[int, OpenRequest]:
        return self._open.copy()
