"""Evaluation on the clients' held-out data, in which a client that is away counts by its latest answer."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord

from fedtide_proto.messages.training import EVALUATE, MOST_METRICS, read_metrics
from fedtide_server.best import Sites, Votes
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.jobs import Context, Job, JobState
from fedtide_server.ledger.record import StaleRecord
from fedtide_server.target import digest_of
from fedtide_strategies.flower.requests import Replies, Requests, Summing
from fedtide_strategies.flower.strategy import RecipeStrategy, mean_evaluation
from fedtide_strategies.round import Floats, changed

log = logging.getLogger("fedtide")

Metrics = dict[str, float]

WORST_CLIENTS = 5
STALE_SHARE = 0.05
"""If no more of the objective than this counts by earlier evaluations, the mean describes today's model."""


class Evaluation(NamedTuple):
    round: int
    metrics: dict[str, float]
    """NaN for a metric that the client has given before, and that has no value now."""


class ClientEvaluation(Job[JobState, Metrics]):
    """Its state has each client's latest evaluation, the last `round` in which everybody was to evaluate,
    and who has been `asked` in that round or since.

    In other rounds, only those evaluate who were away then. A shift that falls between two evaluations would
    otherwise never be heard.
    """

    name = "evaluate"

    def __init__(
        self, strategy: RecipeStrategy, divergence: DivergenceCheck, best_by: str | None, *, in_sums: bool
    ) -> None:
        """Answers that come `in_sums` hold no client's own values, so none can count after its round."""
        self._strategy = strategy
        self._divergence = divergence
        self._best_by = best_by
        self._in_sums = in_sums

    def plan(self, state: JobState, context: Context) -> Requests[Metrics] | None:
        strategy, roster, clients = self._strategy, context.roster, self._to_ask(state, context)
        if not (clients or context.evaluates or _outdated(state, context)):
            return None
        content = strategy.format.evaluate_request(strategy.arrays, ConfigRecord(), strategy.state.average)
        return Requests(
            EVALUATE,
            context.record.round,
            dict.fromkeys(clients, content),
            lambda client, reply: read_metrics(reply),
            Summing(lambda members: {n: roster.target[n] for n in members}, lambda mean: dict(mean.metrics)),
        )

    def commit(self, state: JobState, context: Context, replies: Replies[Metrics]) -> JobState:
        number, previous, latest = context.record.round, state.get("round", 0), _unpack(state)
        answers = {client: own for client, own in replies.by_client().items() if own}
        for client in _outdated(state, context):
            del latest[client]
        for client in latest.keys() if self._in_sums else latest.keys() & answers.keys():
            names = list(latest[client].metrics)[:MOST_METRICS]
            latest[client] = latest[client]._replace(metrics=dict.fromkeys(names, math.nan))
        for client, own in answers.items():
            latest[client] = Evaluation(number, (latest[client].metrics if client in latest else {}) | own)
        asked = np.array(self._to_ask(state, context), np.int64)
        if not context.evaluates:
            return {"round": previous, "asked": np.union1d(state["asked"], asked), **_pack(latest)}
        if any(own.round > previous for own in latest.values()):
            self._report({n: latest[n] for n in sorted(latest) if not context.roster.excluded[n]}, context)
            self._divergence.check_client_losses(number, answers)
        return {"round": number, "asked": asked, **_pack(latest)}

    def _to_ask(self, state: JobState, context: Context) -> list[int]:
        connected = context.roster.connected
        if context.evaluates:
            return np.flatnonzero(connected).tolist()
        if self._in_sums or not state or len(state["asked"]) == len(connected):
            return []
        return np.flatnonzero(changed(connected, state["asked"], False)).tolist()

    def _report(self, latest: Mapping[int, Evaluation], context: Context) -> None:
        record, ids, target = context.record, context.roster.ids, context.roster.target
        counted = {n: own for n, (_, metrics) in latest.items() if (own := _finite(metrics))}
        attackers = context.roster.attackers
        voters = sum(self._best_by in own for own in counted.values()) or len(counted)
        if voters <= 2 * attackers:
            if attackers and context.is_last:
                log.warning(
                    "Only %d clients gave evaluations, and strategy.attackers = %d needs %d. So there are no "
                    "metrics, and no model is the best.",
                    *(voters, attackers, 2 * attackers + 1),
                )
            return
        worst = sorted(counted, key=lambda n: -counted[n].get("loss", math.inf))[:WORST_CLIENTS]
        record.metrics = mean_evaluation(counted, target, attackers)
        record.worst = {ids[n]: counted[n] for n in worst}
        if earlier := {n: latest[n].round for n in counted if latest[n].round < record.round}:
            record.stale = StaleRecord(share=float(target[list(earlier)].sum()), since=min(earlier.values()))
        if self._best_by and attackers:
            context.sites = _votes(latest, self._best_by, context)
        elif self._best_by:
            context.sites = _sites(latest, self._best_by, target, record.round)


def _outdated(state: JobState, context: Context) -> list[int]:
    """The clients whose evaluations no longer count, as they were revoked or have other data."""
    record = context.record
    ids = [*(record.changes or {}).get("revoked", ()), *(record.examples or ())]
    if not (ids and state):
        return []
    return list(map(int, np.intersect1d([context.roster.position[id] for id in ids], state["keys"][::3])))


def _sites(latest: Mapping[int, Evaluation], metric: str, target: Floats, round: int) -> Sites | None:
    """Over whom the mean of a metric is taken. None if it has failed at a client that answered."""
    expected = {n: own for n, own in latest.items() if target[n] and metric in own.metrics}
    counted = [n for n, own in expected.items() if math.isfinite(own.metrics[metric])]
    away = [n for n, own in expected.items() if own.round < round]
    if not counted or expected.keys() - counted - set(away):
        return None
    whole = len(counted) == len(expected) and target[away].sum() <= STALE_SHARE
    coverage = min(1.0, float(target[counted].sum()))
    return Sites(digest_of(target, counted), coverage, bool(whole), digest_of(target, list(expected)))


def _votes(latest: Mapping[int, Evaluation], metric: str, context: Context) -> Sites:
    """Unlike in `_sites`, no client can veto a model or restart the search by withholding its value."""
    target, attackers = context.roster.target, context.roster.attackers
    values = {
        n: own.metrics[metric] for n, own in latest.items() if target[n] and metric in _finite(own.metrics)
    }
    away = np.sort(target[[n for n in values if latest[n].round < context.record.round]])[:-attackers]
    votes = Votes({str(n): value for n, value in values.items()}, target, attackers)
    return Sites("", min(1.0, float(target[list(values)].sum())), bool(away.sum() <= STALE_SHARE), "", votes)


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
    if not state:
        return latest
    keys, values = state["keys"].reshape(-1, 3).tolist(), state["values"].tolist()
    for (client, round, name), value in zip(keys, values, strict=True):
        latest.setdefault(client, Evaluation(round, {})).metrics[state["names"][name]] = value
    return latest
