"""Which roster client each node is, when the nodes run an ordinary ClientApp."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedtide.flower.nodes import roster_id
from fedtide_proto.errors import InputError, MismatchError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_server.roster.roster import Roster
from fedtide_server.target import Target
from fedtide_server.transport.grid import EventGrid

log = logging.getLogger("fedtide")

IDENTITY = "query.identity"
ANSWER_SECONDS = 300.0


class NodeRoster(Roster, ABC):
    """A roster with a place for each client. Subclasses decide whose place a node takes."""

    def __init__(self, ids: Sequence[str], target: Target, attackers: int = 0) -> None:
        super().__init__(ids, target, fixed_examples=False, attackers=attackers)

    def refresh(self, grid: Grid, nodes: Sequence[int]) -> None:
        """Bring the places up to date with the nodes that are connected."""
        self.nodes = self._place(grid, nodes)
        self.connected = np.array([node != 0 for node in self.nodes])

    @abstractmethod
    def _place(self, grid: Grid, nodes: Sequence[int]) -> list[int]:
        """Each place's node, or 0."""


class AnonymousRoster(NodeRoster):
    """A known node gets its place back. A new one takes an unused place, or the one empty for longest."""

    def __init__(self, ids: Sequence[str], target: Target, attackers: int = 0) -> None:
        super().__init__(ids, target, attackers)
        self._holders: dict[int, int | str] = {}
        self._refreshes = 0
        self._crowded = False

    def _place(self, grid: Grid, nodes: Sequence[int]) -> list[int]:
        present: dict[int | str, int] = {_checked_id(grid, node) or node: node for node in nodes}
        placed = [present.pop(self._holders.get(place, 0), 0) for place in range(len(self.ids))]
        free = [place for place in np.argsort(self.left_at, kind="stable").tolist() if not placed[place]]
        # Sorted, so that the same nodes are sampled alike whichever connected first.
        newcomers = sorted(present, key=lambda holder: (len(str(holder)), str(holder)))
        for place, holder in zip(free, newcomers, strict=False):
            self._holders[place], placed[place] = holder, present[holder]
            self.ids[place] = holder if isinstance(holder, str) else f"on node {holder}"
        self._refreshes += 1
        self.left_at[np.flatnonzero(placed)] = self._refreshes
        if len(newcomers) > len(free) and not self._crowded:
            log.warning(
                "%d nodes are connected and clients=%d, so the newest wait for a place. Flower lists a "
                "killed node for another minute. If none was killed, raise `clients`.",
                len(nodes),
                len(self.ids),
            )
        self._crowded = len(newcomers) > len(free)
        return placed


class NamedRoster(NodeRoster):
    """Each node is asked once for its id, unless the Grid has already checked that."""

    def __init__(self, ids: Sequence[str], target: Target, attackers: int = 0) -> None:
        super().__init__(ids, target, attackers)
        self._places: dict[int, int | None] = {}
        """By node, oldest first. None for a node that cannot join."""

    def _place(self, grid: Grid, nodes: Sequence[int]) -> list[int]:
        present = set(nodes)
        self._places = {node: place for node, place in self._places.items() if node in present}
        refusals = []
        for node, answer in _identities(grid, [node for node in nodes if node not in self._places]).items():
            try:
                place = self._places[node] = self.position[self._id_in(answer)]
                if (former := self.nodes[place]) in present:
                    log.warning("Node %d replaces node %d as client %s.", node, former, self.ids[place])
                self.nodes[place] = node
            except MismatchError as error:
                self._places[node] = None
                refusals.append(f"Node {node} cannot join. {error}")
                log.warning("%s", refusals[-1])
                if isinstance(grid, EventGrid):
                    grid.dismiss(node, refusals[-1], bad_input=True)
        # Flower lists a killed node for a while after its successor has come, so the newest wins.
        holders = {place: node for node, place in self._places.items()}
        # A SuperNode cannot be dismissed. If all were refused, stop, or the run would wait for ever.
        if len(refusals) == len(nodes) > 0 and not (self.examples.any() or isinstance(grid, EventGrid)):
            raise InputError(refusals[0])
        return [holders.get(place, 0) for place in range(len(self.ids))]

    def _id_in(self, answer: Mapping[str, object] | None) -> str:
        if answer is None:
            raise MismatchError(
                'Its ClientApp does not answer when asked for its id. Add the @app.query("identity") '
                "function of docs/how-to/flower.md, or give the strategy only a count of `clients`."
            )
        return roster_id(answer, self.ids)


def _checked_id(grid: Grid, node: int) -> str | None:
    return grid.client_of(node) if isinstance(grid, EventGrid) else None


def _identities(grid: Grid, nodes: Sequence[int]) -> dict[int, Mapping[str, object] | None]:
    """What each node says of itself, or None if it cannot. One that is silent is asked again next time."""
    answers: dict[int, Mapping[str, object] | None] = {
        node: {CLIENT_ID: id} for node in nodes if (id := _checked_id(grid, node))
    }
    questions = [Message(RecordDict(), node, IDENTITY) for node in nodes if node not in answers]
    for reply in grid.send_and_receive(questions, timeout=ANSWER_SECONDS) if questions else ():
        if (node := reply.metadata.src_node_id) not in nodes:
            continue
        if reply.has_content():
            records = reply.content.config_records.values()
            answers[node] = {key: value for record in records for key, value in record.items()}
        elif reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
            answers[node] = None
    return answers
