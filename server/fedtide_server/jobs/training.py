"""Training, which takes the run from one snapshot to the next and describes the round."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedtide_proto.messages.training import Update
from fedtide_server.exchange import Exchange
from fedtide_server.jobs import Context, Job
from fedtide_server.ledger.record import RoundRecord, WindowRecord, brief
from fedtide_server.roster.membership import Membership
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.run_directory import Snapshot
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.requests import Replies, Requests
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Floats
from fedtide_strategies.stages.aggregation import mean_metrics

STARVED_WINDOWS = 10
"""A client is starved when it has not been counted in this many windows."""
LEAST_LOWERED = 0.05
"""The ledger names a client once the defence takes this share of its weight."""


class Training(Job[Snapshot, Update]):
    name = "train"

    def __init__(
        self, strategy: RecipeStrategy, exchange: Exchange, membership: Membership, settings: dict[str, Any]
    ) -> None:
        """`settings` are the keys of the experiment that decide the result."""
        self._strategy = strategy
        self._open_requests = exchange.open_requests
        self._membership = membership
        self._settings = settings

    def plan(self, state: Snapshot, context: Context) -> Requests[Update]:
        busy = self._open_requests()
        return self._strategy.plan(None, list(busy), sum(not request.overdue for request in busy.values()))

    def commit(self, state: Snapshot, context: Context, replies: Replies[Update]) -> Snapshot:
        roster, record = context.roster, context.record
        result = context.result = self._strategy.commit(replies, others_at_work=bool(self._open_requests()))
        _describe_clients(record, result, roster, state.examples)
        _describe_updates(record, result, roster)
        changes = self._membership.take_changes()
        if state.settings is not self._settings:
            changes |= _changed_settings(state.settings, self._settings)
        record.changes = changes or None
        return replace(
            state,
            state=result.state,
            examples=roster.examples.copy() if record.examples or changes else state.examples,
            connected=roster.connected.copy(),
            settings=self._settings,
            membership=self._membership.state,
        )


def _describe_clients(record: RoundRecord, result: RoundResult, roster: Roster, known: Floats) -> None:
    """Who took part. `known` are the counts of examples that the ledger already has."""
    ids, round = roster.ids, result.plan.round
    before = (round.history.last_reachable == round.number - 1) & (round.number > 1)
    if len(known) < len(ids):
        known = np.pad(known, (0, len(ids) - len(known)))
    record.asked = [ids[client] for client in result.plan.asked.tolist()]
    record.weights = {ids[client]: weight for client, weight in result.weights.items()}
    record.missed = {ids[client]: str(miss.reason) for client, miss in result.missed.items()}
    record.reachable = int(np.count_nonzero(round.reachable))
    record.online = roster.names(round.reachable & ~before)
    record.offline = roster.names(before & ~round.reachable)
    counts = np.flatnonzero(roster.examples != known).tolist()
    record.examples = {ids[client]: int(roster.examples[client]) for client in counts} or None
    record.staleness = {ids[client]: rounds for client, rounds in result.staleness.items()} or None
    record.set_aside = [ids[client] for client in result.set_aside.tolist()] or None
    if result.notes.imbalance is not None:
        period = round.window_end - round.window_start + 1
        starved = result.state.history.last_counted <= round.number - STARVED_WINDOWS * period
        record.window = WindowRecord(
            period=period,
            imbalance=brief(result.notes.imbalance),
            amplified=result.notes.amplified,
            starved=int(np.count_nonzero(starved & (round.target > 0))),
            learnt_cycle=round.learnt_cycle,
        )


def _describe_updates(record: RoundRecord, result: RoundResult, roster: Roster) -> None:
    ids, notes = roster.ids, result.notes
    record.lr, record.steps = result.plan.work.lr, result.plan.work.steps
    record.update_norm, record.probabilities = brief(min(notes.update_norm, 1e300)), notes.basis
    if notes.influence is not None:
        record.influence = {ids[client]: float(f"{own:.4g}") for client, own in notes.influence.items()}
    record.contraction = notes.contraction and brief(notes.contraction)
    record.lowered = {
        ids[n]: round(part, 2) for n, part in notes.lowered.items() if part >= LEAST_LOWERED
    } or None
    record.extrapolates = notes.extrapolates or None
    if result.reports:
        record.norms = {ids[client]: brief(report.norm) for client, report in result.reports.items()}
        steps = {ids[client]: report.steps for client, report in (result.reports | result.believed).items()}
        record.client_steps = steps if len(set(steps.values())) > 1 else None
        record.losses = {ids[client]: brief(report.loss) for client, report in result.reports.items()}
    if counted := list(result.believed.values()):
        equally = [1] * len(counted)
        means = mean_metrics(({"loss": report.loss, "steps": report.steps} for report in counted), equally)
        record.train_loss = brief(means["loss"]) if "loss" in means else None
        record.steps = math.ceil(means["steps"]) or record.steps
        record.steps_spread = float(f"{counted[0].steps_spread:.2f}") or None
        if len(counted) > 2 * roster.attackers:
            own = mean_metrics((report.metrics for report in counted), equally, roster.attackers)
            record.train_metrics = {
                name: value for name, value in own.items() if name not in ("loss", "steps")
            } or None


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """For the `changes` of the first round after a resume."""
    changed = {
        key: [old.get(key), new.get(key)] for key in sorted({*old, *new}) if old.get(key) != new.get(key)
    }
    return {"settings": changed} if changed else {}
