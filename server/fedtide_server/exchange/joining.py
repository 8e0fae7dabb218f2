"""The exchange before a run has a model: each client is asked as it connects, for as long as that takes."""

from fedtide_server.exchange import Exchange
from fedtide_server.roster.quorum import Quorum
from fedtide_server.roster.registration import Registration
from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.round import Value


class JoiningExchange(Exchange):
    """A node says who it is only in its reply, so all requests must have the same content.

    A client whose reply is invalid is dismissed, and is waited for like one that has not come yet.
    """

    def __init__(self, registration: Registration, quorum: Quorum) -> None:
        self._registration = registration
        self._quorum = quorum

    def collect(self, requests: Requests[Value]) -> Replies[Value]:
        replies: Replies[Value] = Replies()
        content = next(iter(requests.contents.values()))
        self._registration.ask(
            requests.kind, content, lambda client, reply: replies.note(client, requests.read(client, reply))
        )
        self._quorum.await_answers(replies.singles)
        return replies
