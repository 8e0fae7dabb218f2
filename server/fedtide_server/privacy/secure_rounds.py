"""Training and evaluation in which the server learns only weighted means of its clients' answers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import Message, RecordDict

from fedtide_proto.errors import InputError, MalformedError
from fedtide_proto.messages.privacy import CLIPPED, Terms, with_clip
from fedtide_proto.messages.training import MOST_METRICS, reply_key, request_key
from fedtide_proto.model_layout import ModelState
from fedtide_proto.secure_aggregation.encoding import Shape, Words, decode, encode
from fedtide_proto.secure_aggregation.primitives import Member
from fedtide_proto.secure_aggregation.server import (
    Advertisement,
    VoidSumError,
    read_advertisement,
    secure_sum,
)
from fedtide_proto.secure_aggregation.summands import Summand, count_buffers, read_summand, update_of
from fedtide_proto.wire import limits
from fedtide_server.clients.roster import Roster
from fedtide_server.privacy.last_sum import LastSum
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import DEADLINE, SURPLUS, RecipeStrategy, miss_of
from fedtide_strategies.privacy.adaptive_clip import AdaptiveNoisyMean
from fedtide_strategies.privacy.stages import largest_share
from fedtide_strategies.round import Miss, Missed

EVALUATION_GROUP = 10
"""Everybody evaluates, which would be too many for one sum."""


def masked_bytes(model: ModelState) -> int:
    return 8 * Shape(len(model.parameters), count_buffers(model), ()).words


class SecureRounds:
    def __init__(
        self,
        grid: EventGrid,
        strategy: RecipeStrategy,
        roster: Roster,
        terms: Terms,
        deadline: float,
        run: Path,
    ) -> None:
        """The `deadline` holds for each step of the protocol. Each sum is noted in the `run` directory."""
        self._last_sum = LastSum(run)
        self._grid = grid
        self._strategy = strategy
        self._roster = roster
        self._terms = terms
        self._deadline = deadline
        self._offers: dict[int, Advertisement] = {}
        self._missed: dict[int, Miss] = {}

    def train(self, number: int, requests: Sequence[Message]) -> None:
        """Send a round's requests, and hand the strategy the mean of the updates."""
        strategy, clients = self._strategy, list(self._strategy.pending)
        if not requests:
            return
        sent = strategy.format.read_model(strategy.pending[clients[0]].arrays)
        for slot, stage in strategy.algorithm.stages.items():
            if isinstance(stage, AdaptiveNoisyMean):
                for request in requests:
                    with_clip(request.content, stage.current_clip(strategy.state.stages[slot]))
        self._collect(
            dict(zip(clients, requests, strict=True)), min(strategy.algorithm.per_round, limits.SECURE_COHORT)
        )
        weights = strategy.weigh(sorted(self._offers))
        if any(weight < 0 for weight in weights.values()):
            raise InputError("Secure aggregation needs weights of at least 0, and the weighting gave less.")
        if (cohort := self._cohort(weights)) != list(weights):
            weights = strategy.weigh(cohort)
        secret = self._last_sum.needs_secret_weights(number)
        mean, shares = self._mean(
            number,
            weights,
            Shape(len(sent.parameters), count_buffers(sent), ()),
            partial(self._approve_training, number),
            secret_weights=secret,
        )
        causes = {self._missed[n].reason for n in weights if n in self._missed} - {Missed.TOO_FEW}
        if mean is None and causes != {Missed.DISCONNECTED}:  # Shares that come late would still open it.
            self._last_sum.note_lost(number)
        update = mean and update_of(mean, sent)
        if update and self._terms.unit != "client":  # Rounding must not come before the noise.
            update = replace(update, delta=update.delta.to(strategy.algorithm.dtype))
        strategy.accept_mean(update, shares, self._missed)

    def evaluate(self, number: int, requests: Sequence[Message]) -> dict[int, dict[str, float]]:
        """For each client that was counted, the target-weighted mean of its group's metrics."""
        roster = self._roster
        by_client: dict[int, dict[str, float]] = {}
        positions = {node: client for client, node in enumerate(roster.nodes)}
        self._collect({positions[request.metadata.dst_node_id]: request for request in requests})
        able = [
            n for n, offer in sorted(self._offers.items()) if "loss" in offer.metrics and roster.target[n]
        ]
        size = max([EVALUATION_GROUP, *(self._offers[n].smallest for n in able)])
        for group in np.array_split(able, max(1, len(able) // size)):
            weights = {n: roster.target[n] for n in group.tolist()}
            weights = {n: weights[n] for n in self._cohort(weights)}
            approve = partial(_approve_evaluation, min(EVALUATION_GROUP, len(weights)))
            mean, shares = self._mean(number, weights, Shape(0, 0, ()), approve)
            by_client |= {client: dict(mean.metrics) for client in shares} if mean and mean.metrics else {}
        return by_client

    def _approve_training(self, number: int, shares: Mapping[int, float]) -> None:
        weights, target = np.array(list(shares.values())), self._roster.target[list(shares)]
        if weights.max() / weights.sum() > largest_share(target)[weights.argmax()] + 1e-9:
            raise VoidSumError("after the drop-outs, one client would have had over half of the secure sum")
        self._last_sum.approve(number, shares)

    def _collect(self, requests: Mapping[int, Message], enough: int | None = None) -> None:
        def take(client: int, reply: RecordDict) -> None:
            self._strategy.note_epsilon(reply)
            self._offers[client] = self._read_offer(client, reply)

        self._offers, self._missed = {}, {}
        self._ask(requests, take, lambda: len(self._offers) == enough)

    def _mean(
        self,
        number: int,
        weights: Mapping[int, float],
        shape: Shape,
        approve: Callable[[Mapping[int, float]], None],
        *,
        secret_weights: bool = False,
    ) -> tuple[Summand | None, dict[int, float]]:
        """The weighted mean over those who stay, and their weights. Everybody else is noted as missed."""
        if not (clients := list(weights)):
            return None, {}
        scale = sum(weights.values())
        shares = {client: float(weight / scale) for client, weight in weights.items()}
        offered = Counter(name for n in clients for name in set(self._offers[n].metrics))
        if secret_weights:
            del offered[CLIPPED]  # Under those weights, one client could change its mean by too much.
        names = sorted(name for name, times in offered.most_common(MOST_METRICS + 2) if times > 1)
        shape = shape._replace(metrics=names)
        trips = list(self._grid.traffic.trips)
        try:
            total, places = self._sum(
                number,
                shares,
                shape,
                lambda places: approve({clients[p]: shares[clients[p]] for p in places}),
                secret_weights,
            )
        except VoidSumError as void:
            self._missed = dict.fromkeys(clients, Miss(Missed.TOO_FEW, str(void))) | self._missed
            return None, {}
        finally:
            self._grid.traffic.trips[:] = trips  # The ledger times the requests for work.
        survivors = {clients[place]: shares[clients[place]] for place in places}
        for client in survivors:  # One that left at the last step is in the sum all the same.
            self._missed.pop(client, None)
        return decode(total, sum(survivors.values()), shape, survivors.values()), survivors

    def _cohort(self, weights: Mapping[int, float]) -> list[int]:
        """The largest group that meets each member's minimum size. Clients of weight 0 do not count."""
        clients = [n for n, weight in weights.items() if weight > 0]
        self._missed |= dict.fromkeys(weights.keys() - clients, Miss(Missed.SURPLUS, "its weight is 0"))
        while wanting := {n: need for n in clients if (need := self._smallest(n)) > len(clients)}:
            for client, need in wanting.items():
                detail = f"it joins no secure sum of under {need} clients, and there were {len(clients)}"
                self._missed[client] = Miss(Missed.TOO_FEW, detail)
            clients = [n for n in clients if n not in wanting]
        return clients

    def _smallest(self, client: int) -> int:
        return max(self._terms.min_cohort, self._offers[client].smallest)

    def _read_offer(self, client: int, reply: RecordDict) -> Advertisement:
        return read_advertisement(reply, self._roster.ids[client])

    def _sum(
        self,
        number: int,
        shares: Mapping[int, float],
        shape: Shape,
        approve: Callable[[list[int]], None],
        secret_weights: bool,
    ) -> tuple[Words, list[int]]:
        clients = list(shares)
        places, nodes = {client: place for place, client in enumerate(clients)}, self._roster.nodes

        def exchange(
            step: str, requests: Mapping[int, RecordDict], take: Callable[[int, RecordDict], None]
        ) -> None:
            messages = {
                clients[place]: Message(content, nodes[clients[place]], step, group_id=str(number))
                for place, content in requests.items()
            }
            self._ask(messages, lambda client, reply: take(places[client], reply))

        members = [self._offers[n].member for n in clients]
        smallest = max(map(self._smallest, clients))
        return secure_sum(
            members, list(shares.values()), shape, smallest, exchange, approve, secret_weights=secret_weights
        )

    def _ask(
        self,
        requests: Mapping[int, Message],
        take: Callable[[int, RecordDict], None],
        enough: Callable[[], bool] = lambda: False,
    ) -> None:
        unanswered = set(requests)
        clients: dict[str | int, int] = {}

        def receive(reply: Message) -> bool:
            if not clients:  # Only now has the Grid given the requests their ids.
                clients.update({request_key(request): client for client, request in requests.items()})
            if (client := clients.get(reply_key(reply))) in unanswered and not enough():
                unanswered.remove(client)
                if reply.has_error():
                    self._missed[client] = miss_of(reply.error)
                    return False
                try:
                    take(client, reply.content)
                except MalformedError as error:
                    self._missed[client] = Miss(Missed.MALFORMED, str(error))
                reply.content = RecordDict()  # A masked update need not stay in memory once it is added.
            return enough()

        # The simulator's Grid returns its replies without having shown them to `receive`.
        for reply in self._grid.gather(list(requests.values()), self._deadline, receive):
            receive(reply)
        self._missed |= dict.fromkeys(unanswered, SURPLUS if enough() else DEADLINE)


def _approve_evaluation(smallest: int, shares: Mapping[int, float]) -> None:
    if len(shares) < smallest:
        raise VoidSumError(f"only {len(shares)} clients were left of a group of at least {smallest}")


class SimulatedSums(SecureRounds):
    """The same words and so the same sum, without the masks, which hide nothing within one process."""

    def _collect(self, requests: Mapping[int, Message], enough: int | None = None) -> None:
        self._summands: dict[int, Summand] = {}
        super()._collect(requests, enough)

    def _read_offer(self, client: int, reply: RecordDict) -> Advertisement:
        self._summands[client] = read_summand(reply)
        return Advertisement(Member(b"", b"", b""), list(self._summands[client].metrics), 0)

    def _sum(
        self,
        number: int,
        shares: Mapping[int, float],
        shape: Shape,
        approve: Callable[[list[int]], None],
        secret_weights: bool,
    ) -> tuple[Words, list[int]]:
        total = np.zeros(shape.words, np.int64)
        for client, share in shares.items():
            total += encode(self._summands.pop(client), share, shape.metrics)
        return total, list(range(len(shares)))
