"""Admits new nodes to the roster, without holding up the rounds."""

from collections.abc import Callable, Mapping

from flwr.app import Message, RecordDict
from torch import Tensor

from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages import training
from fedtide_proto.messages.setup import BAD_INPUT, SETUP, Setup, read_json, write_json
from fedtide_proto.rate_limited_log import RateLimitedLog
from fedtide_server.roster.connection_log import ConnectionLog
from fedtide_server.roster.health import ClientHealth
from fedtide_server.roster.roster import Roster
from fedtide_server.transport.grid import EventGrid


class Registration:
    """Each new node is sent one request: a job's, or the setup that lets it train."""

    def __init__(
        self, grid: EventGrid, roster: Roster, health: ClientHealth, *, releases: bool = True
    ) -> None:
        """It `releases` a process whose clients have all been removed."""
        self._releases = releases
        self._take: Callable[[int, RecordDict], None] | None = None
        self._grid = grid
        self._roster = roster
        self._health = health
        self._first_request: tuple[str, RecordDict] | None = None
        self._contacted: set[int] = set()
        self._open: dict[str, int] = {}
        self._registered: dict[int, int] = {}
        self._examples: dict[int, int] = {}
        self._changes, self._refusals = ConnectionLog(), RateLimitedLog("refusal")
        self._with_frozen = RecordDict()
        self._sent_frozen: dict[str, int] = {}
        """By client: the node that has been sent the frozen tensors."""
        self._need_frozen: list[int] = []

    def ask(self, kind: str, content: RecordDict, take: Callable[[int, RecordDict], None]) -> None:
        """Until `open`, send this to every node, and hand each client's reply to `take`."""
        self._take = take
        self._start_sending(kind, content)

    def open(self, setup: Setup, frozen: Mapping[str, Tensor]) -> None:
        self._with_frozen = RecordDict({**write_json(vars(setup)), "frozen": training.write_tensors(frozen)})
        self._take = None
        self._start_sending(SETUP, write_json(vars(setup)))

    def refresh(self) -> None:
        """Bring the roster up to date with the grid."""
        assert self._first_request is not None, "ask or open comes first"
        nodes = set(self._grid.get_node_ids())
        if gone := self._contacted - nodes:
            self._disconnect(gone)
        if new := sorted(nodes - self._contacted):
            kind, content = self._first_request
            ids = self._grid.push_messages([Message(content, node, kind) for node in new])
            self._open.update(zip(ids, new, strict=True))
        self._contacted = nodes
        if self._open:
            replies = list(self._grid.pull_messages(list(self._open)))
            if joined := [id for reply in replies if (id := self._receive(reply))]:
                self._log_change("joined", joined)
            if len(joined) < len(replies):
                self._release_removed()
            if waiting := self._need_frozen:
                # Together, so that a process with many clients receives one copy.
                ids = self._grid.push_messages([Message(self._with_frozen, node, SETUP) for node in waiting])
                self._open.update(zip(ids, waiting, strict=True))
                self._need_frozen = []

    def _start_sending(self, kind: str, content: RecordDict) -> None:
        self._grid.cancel(self._open)
        self._first_request, self._contacted, self._open = (kind, content), set(), {}

    def _disconnect(self, nodes: set[int]) -> None:
        unanswered = [id for id, node in self._open.items() if node in nodes]
        self._grid.cancel(unanswered)
        for message_id in unanswered:
            del self._open[message_id]
        clients = sorted(self._registered.pop(node) for node in nodes if node in self._registered)
        clients = [client for client in clients if self._roster.connected[client]]
        for client in clients:
            self._roster.leave(client, self._grid.clock())
        if clients:
            self._log_change("left", [self._roster.ids[n] for n in clients])

    def _receive(self, reply: Message) -> str | None:
        """The id of the client that this reply registers, if it registers one."""
        # A transport's own error replies do not come from the node, so the request tells whose this is.
        node = self._open.pop(reply.metadata.reply_to_message_id)
        if reply.has_error() and reply.error.code == ErrorCode.NODE_UNAVAILABLE:
            return None
        try:
            return self._register(node, reply)
        except FedtideError as error:
            cause = str(error).rstrip(".")
            who = self._grid.client_of(node) or f"on node {node}"
            reason = f"Client {who} cannot join: {cause[:1].lower()}{cause[1:]}."
            self._refusals.warn(reason)
            self._grid.dismiss(node, reason, bad_input=isinstance(error, InputError))
            return None

    def _register(self, node: int, reply: Message) -> str | None:
        if reply.has_error():
            raise (InputError if reply.error.code == BAD_INPUT else FedtideError)(reply.error.reason)
        answer = read_json(reply.content)
        id = str(answer.get("client"))
        if id not in self._roster.position or self._grid.client_of(node) not in (id, None):
            raise InputError(f"It answers as {id!r:.140}, which is not its id on the roster.")
        if self._take:
            self._take(self._roster.position[id], reply.content)
            return None

        if answer.get("needs") == "frozen" and self._sent_frozen.get(id) != node:
            self._sent_frozen[id] = node
            self._need_frozen.append(node)
            return None
        client, examples = self._roster.position[id], answer.get("examples")
        if not (isinstance(examples, int) and 0 <= examples < 2**53):
            raise InputError(f"It reports {examples!r:.40} examples.")
        # Flower's runtime lists a dead node for a while after its successor has come.
        self._registered.pop(self._roster.nodes[client], None)
        self._registered[node] = client
        self._examples[client] = examples
        return id if self._admit(node, client) else None

    def _admit(self, node: int, client: int) -> bool:
        roster, examples = self._roster, self._examples[client]
        if client in roster.empty and examples:
            roster.include(client, self._grid.clock())
        if roster.excluded[client] or not roster.admit_examples(client, examples):
            return False
        roster.join(client, node)
        self._health.forget(client)
        return True

    def follow_roster(self) -> None:
        """After a change: admit the nodes of clients that are back, and let those of removed ones go."""
        for node, client in self._registered.items():
            if not self._roster.connected[client] and client not in self._roster.empty:
                self._admit(node, client)
        self._release_removed()

    def _release_removed(self) -> None:
        roster = self._roster
        if self._releases:
            self._grid.release(
                {node for node, n in self._registered.items() if roster.excluded[n] and n not in roster.empty}
            )

    def _log_change(self, change: str, ids: list[str]) -> None:
        self._changes.note(
            change, ids, int(self._roster.connected.sum()), int((~self._roster.excluded).sum())
        )
