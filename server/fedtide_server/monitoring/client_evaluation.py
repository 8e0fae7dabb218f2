"""Evaluation on the clients' held-out data, in which a client that is away counts by its latest answer."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message

from fedtide_proto.messages.training import MOST_METRICS
from fedtide_server.clients.roster import Roster
from fedtide_server.monitoring.best import Sites
from fedtide_server.monitoring.record import RoundRecord, StaleRecord
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Floats

Answers = dict[int, dict[str, float]]
"""Each client's finite metrics, in roster order."""

STALE_SHARE = 0.05
"""If no more of the objective than this counts by earlier evaluations, the mean describes today's model."""


class Evaluation(NamedTuple):
    round: int
    metrics: dict[str, float]
    """NaN for a metric that the client has given before, and that has no value now."""


class ClientEvaluation:
    """Asks the clients, and keeps each one's latest evaluation. A checkpoint holds `state`."""

    def __init__(
        self,
        strategy: RecipeStrategy,
        grid: EventGrid,
        roster: Roster,
        collect: Callable[[int, Sequence[Message]], Answers],
        state: Mapping[str, Any],
        *,
        in_sums: bool = False,
    ) -> None:
        """Answers that come `in_sums` hold no client's own values, so none can count after its round."""
        self.state = state
        self._strategy = strategy
        self._grid = grid
        self._roster = roster
        self._collect = collect
        self._in_sums = in_sums
        self._round: int = state.get("round", 0)
        """The last round in which everybody was to evaluate."""
        self._asked = set(state["asked"].tolist()) if state else set()
        """Who has been asked in that round or since."""
        self._latest = _unpack(state) if state else {}

    def after_round(self, record: RoundRecord, arrays: ArrayRecord, *, due: bool) -> Answers:
        """Evaluate if that is `due`, and add the means to the record. Return that evaluation's answers.

        In other rounds, only those evaluate who were away when it was due. A shift that falls between
        two evaluations would otherwise never be heard.
        """
        changed = [*(record.changes or {}).get("revoked", ()), *(record.examples or ())]
        forgotten = [n for id in changed if self._latest.pop(n := self._roster.position[id], None)]
        clients = np.flatnonzero(self._roster.connected).tolist() if due else self._returned()
        answers = self._ask(record.round, arrays, clients) if clients else {}
        previous = self._round
        if due:
            self._round, self._asked = record.round, set()
        self._asked.update(clients)
        self._remember(record.round, answers)
        if due or clients or forgotten:
            asked = np.array(sorted(self._asked), np.int64)
            self.state = {"round": self._round, "asked": asked, **_pack(self._latest)}
        if not (due and any(own.round > previous for own in self._latest.values())):
            return {}
        counted = {n: own for n, (_, metrics) in self._members().items() if (own := _finite(metrics))}
        if means := self._strategy.mean_evaluation(counted):
            record.add_client_metrics(means, {self._roster.ids[n]: own for n, own in counted.items()})
            record.stale = self.stale()
        return answers

    def stale(self) -> StaleRecord | None:
        """The part of the last means that comes from earlier evaluations."""
        earlier = {
            n: round for n, (round, own) in self._members().items() if round < self._round and _finite(own)
        }
        if not earlier:
            return None
        return StaleRecord(share=float(self._roster.target[list(earlier)].sum()), since=min(earlier.values()))

    def sites(self, metric: str) -> Sites | None:
        """Over whom the last mean of a metric was taken. None if it has failed at a client that answered."""
        target = self._roster.target
        expected = {n: own for n, own in self._members().items() if target[n] and metric in own.metrics}
        counted = [n for n, own in expected.items() if math.isfinite(own.metrics[metric])]
        away = [n for n, own in expected.items() if own.round < self._round]
        if not counted or expected.keys() - counted - set(away):
            return None
        whole = len(counted) == len(expected) and target[away].sum() <= STALE_SHARE
        coverage = min(1.0, float(target[counted].sum()))
        return Sites(digest_of(target, counted), coverage, bool(whole), digest_of(target, list(expected)))

    def _members(self) -> dict[int, Evaluation]:
        return {n: self._latest[n] for n in sorted(self._latest) if not self._roster.excluded[n]}

    def _returned(self) -> list[int]:
        if self._in_sums or not self._round or len(self._asked) == len(self._roster.ids):
            return []
        return [n for n in np.flatnonzero(self._roster.connected).tolist() if n not in self._asked]

    def _ask(self, number: int, arrays: ArrayRecord, clients: Sequence[int]) -> Answers:
        nodes = {self._roster.nodes[client] for client in clients}
        requests = self._strategy.configure_evaluate(number, arrays, ConfigRecord(), self._grid)
        return self._collect(
            number, [request for request in requests if request.metadata.dst_node_id in nodes]
        )

    def _remember(self, number: int, answers: Answers) -> None:
        latest = self._latest
        for client in latest.keys() if self._in_sums else latest.keys() & answers.keys():
            names = list(latest[client].metrics)[:MOST_METRICS]
            latest[client] = latest[client]._replace(metrics=dict.fromkeys(names, math.nan))
        for client, metrics in answers.items():
            latest[client] = Evaluation(
                number, (latest[client].metrics if client in latest else {}) | metrics
            )


def digest_of(target: Floats, clients: Sequence[int]) -> str:
    """Of these clients and their weights relative to each other."""
    weights = target[clients]
    shares = (weights / weights.sum()).astype(np.float32)  # A client outside them changes the last bits.
    return hashlib.sha256(np.array(clients, np.int64).tobytes() + shares.tobytes()).hexdigest()[:16]


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _pack(latest: Mapping[int, Evaluation]) -> dict[str, Any]:
    """As arrays, because a checkpoint has too little room for the JSON of a large roster."""
    names: dict[str, int] = {}
    keys = [
        (client, round, names.setdefault(name, len(names)))
        for client, (round, metrics) in latest.items()
        for name in metrics
    ]
    values = [value for _, metrics in latest.values() for value in metrics.values()]
    return {"names": list(names), "keys": np.array(keys, np.int64).ravel(), "values": np.array(values, float)}


def _unpack(state: Mapping[str, Any]) -> dict[int, Evaluation]:
    latest: dict[int, Evaluation] = {}
    keys, values = state["keys"].reshape(-1, 3).tolist(), state["values"].tolist()
    for (client, round, name), value in zip(keys, values, strict=True):
        latest.setdefault(client, Evaluation(round, {})).metrics[state["names"][name]] = value
    return latest
