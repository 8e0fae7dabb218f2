"""The exchange in which the server learns only weighted means of its clients' answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import RecordDict

from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import CLIPPED
from fedtide_proto.messages.training import MOST_METRICS
from fedtide_proto.model_layout import ModelState
from fedtide_proto.secure_aggregation.encoding import Shape, Words, decode, encode
from fedtide_proto.secure_aggregation.primitives import Member
from fedtide_proto.secure_aggregation.server import (
    Advertisement,
    VoidSumError,
    read_advertisement,
    secure_sum,
)
from fedtide_proto.secure_aggregation.summands import Summand, count_buffers, read_summand
from fedtide_proto.wire import limits
from fedtide_server.exchange import Exchange, OpenRequest
from fedtide_server.exchange.last_sum import LastSum
from fedtide_server.roster.roster import Roster
from fedtide_server.transport.grid import Traffic
from fedtide_strategies.flower.requests import Replies, Requests, Summing
from fedtide_strategies.privacy.stages import largest_share
from fedtide_strategies.round import Miss, Missed, Sum, Value

GROUP = 10
"""Apart from training, a job may ask everybody, which would be too many for one sum."""

_Approve = Callable[[Mapping[int, float]], None]
"""Gets the weights of those who have stayed, before their sum is opened. It may raise VoidSumError."""


def masked_bytes(model: ModelState) -> int:
    return 8 * Shape(len(model.parameters), count_buffers(model), ()).words


class SecureSums(Exchange):
    """Every step of the protocol goes through the `inner` exchange, and has that one's deadline."""

    def __init__(self, inner: Exchange, traffic: Traffic, roster: Roster, min_cohort: int, run: Path) -> None:
        """Each sum of updates is noted in the `run` directory."""
        self._inner = inner
        self._traffic = traffic
        self._roster = roster
        self._min_cohort = min_cohort
        self._last_sum = LastSum(run)
        self._offers: dict[int, Advertisement] = {}
        self._missed: dict[int, Miss] = {}

    def open_requests(self) -> Mapping[int, OpenRequest]:
        return self._inner.open_requests()

    def collect(self, requests: Requests[Value]) -> Replies[Value]:
        """Requests that cannot be summed pass through. A client answers them only if its terms allow it."""
        if (summing := requests.summing) is None or not requests.contents:
            return self._inner.collect(requests)
        enough = requests.enough and min(requests.enough, limits.SECURE_COHORT)
        offering = replace(cast(Requests[Advertisement], requests), read=self._read_offer, enough=enough)
        offers = self._inner.collect(offering)
        self._offers, self._missed = offers.singles, offers.missed
        take_sums = self._sums_of_groups if requests.model is None else self._sum_of_updates
        sums = [Sum(summing.read(own.value), *own[1:]) for own in take_sums(requests.round, summing)]
        return Replies(sums=sums, missed=self._missed, epsilon=offers.epsilon)

    def _sum_of_updates(self, number: int, summing: Summing[Any]) -> Iterator[Sum[Summand]]:
        weights = summing.weigh(sorted(self._offers))
        if any(weight < 0 for weight in weights.values()):
            raise InputError("Secure aggregation needs weights of at least 0, and the weighting gave less.")
        if (cohort := self._cohort(weights)) != list(weights):
            weights = summing.weigh(cohort)
        secret = self._last_sum.needs_secret_weights(number)
        if mean := self._mean(
            number, weights, summing.shape(), partial(self._approve_updates, number), secret
        ):
            yield mean
            return
        causes = {self._missed[n].reason for n in weights if n in self._missed} - {Missed.TOO_FEW}
        if causes != {Missed.DISCONNECTED}:  # Shares that come late would still open it.
            self._last_sum.note_lost(number)

    def _sums_of_groups(self, number: int, summing: Summing[Any]) -> Iterator[Sum[Summand]]:
        shape, offers = summing.shape(), self._offers
        weights = summing.weigh([n for n in sorted(offers) if offers[n].metrics or shape.words > 1])
        able = [client for client, weight in weights.items() if weight]
        size = max([GROUP, *(offers[n].smallest for n in able)])
        for group in np.array_split(able, max(1, len(able) // size)):
            cohort = {n: weights[n] for n in self._cohort({n: weights[n] for n in group.tolist()})}
            if mean := self._mean(number, cohort, shape, partial(_approve_group, min(GROUP, len(cohort)))):
                yield mean

    def _approve_updates(self, number: int, shares: Mapping[int, float]) -> None:
        weights, target = np.array(list(shares.values())), self._roster.target[list(shares)]
        if weights.max() / weights.sum() > largest_share(target)[weights.argmax()] + 1e-9:
            raise VoidSumError("after the drop-outs, one client would have had over half of the secure sum")
        self._last_sum.approve(number, shares)

    def _mean(
        self, number: int, weights: Mapping[int, float], shape: Shape, approve: _Approve, secret: bool = False
    ) -> Sum[Summand] | None:
        """The weighted mean over those who stay. Everybody else is noted as missed."""
        if not (clients := list(weights)):
            return None
        scale = sum(weights.values())
        shares = {client: float(weight / scale) for client, weight in weights.items()}
        offered = Counter(name for n in clients for name in set(self._offers[n].metrics))
        if secret:
            del offered[CLIPPED]  # Under secret weights, one client could change its mean by too much.
        names = sorted(name for name, times in offered.most_common(MOST_METRICS + 2) if times > 1)
        shape, trips = shape._replace(metrics=names), list(self._traffic.trips)
        try:
            total, members = self._add_up(number, shares, shape, approve, secret)
        except VoidSumError as void:
            self._missed = dict.fromkeys(clients, Miss(Missed.TOO_FEW, str(void))) | self._missed
            return None
        finally:
            self._traffic.trips[:] = trips  # The ledger times the requests for work.
        for client in members:  # One that left at the last step is in the sum all the same.
            self._missed.pop(client, None)
        parts = [shares[client] for client in members]
        return Sum(decode(total, sum(parts), shape, parts), members, parts)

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
        return max(self._min_cohort, self._offers[client].smallest)

    def _read_offer(self, client: int, reply: RecordDict) -> Advertisement:
        return read_advertisement(reply, self._roster.ids[client])

    def _add_up(
        self, number: int, shares: Mapping[int, float], shape: Shape, approve: _Approve, secret: bool
    ) -> tuple[Words, list[int]]:
        """The sum of the words of those who stay, and who they are."""
        clients = list(shares)
        places = {client: place for place, client in enumerate(clients)}

        def ask(
            step: str, requests: Mapping[int, RecordDict], take: Callable[[int, RecordDict], None]
        ) -> None:
            contents = {clients[place]: content for place, content in requests.items()}
            asked = Requests(step, number, contents, lambda client, reply: take(places[client], reply))
            self._missed |= self._inner.collect(asked).missed

        total, stayed = secure_sum(
            [self._offers[n].member for n in clients],
            list(shares.values()),
            shape,
            max(map(self._smallest, clients)),
            ask,
            lambda stayed: approve({clients[place]: shares[clients[place]] for place in stayed}),
            secret_weights=secret,
        )
        return total, [clients[place] for place in stayed]


def _approve_group(smallest: int, shares: Mapping[int, float]) -> None:
    if len(shares) < smallest:
        raise VoidSumError(f"only {len(shares)} clients were left of a group of at least {smallest}")


class SimulatedSums(SecureSums):
    """The same words and so the same sum, without the masks, which hide nothing within one process."""

    def collect(self, requests: Requests[Value]) -> Replies[Value]:
        self._summands: dict[int, Summand] = {}
        return super().collect(requests)

    def _read_offer(self, client: int, reply: RecordDict) -> Advertisement:
        self._summands[client] = read_summand(reply)
        return Advertisement(Member(b"", b"", b""), list(self._summands[client].metrics), 0)

    def _add_up(
        self, number: int, shares: Mapping[int, float], shape: Shape, approve: _Approve, secret: bool
    ) -> tuple[Words, list[int]]:
        total = np.zeros(shape.words, np.int64)
        for client, share in shares.items():
            total += encode(self._summands.pop(client), share, shape.metrics)
        return total, list(shares)
