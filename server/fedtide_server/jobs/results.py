"""The job that ends a run: each site is given its model, and says how well that serves it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedtide_proto.messages.results import MODELS, RESULTS, Sharing, SiteResult
from fedtide_proto.score_counts import SIZE
from fedtide_proto.secure_aggregation.encoding import Shape
from fedtide_proto.secure_aggregation.summands import Summand
from fedtide_server.jobs import Context, Job, JobState
from fedtide_server.roster.roster import Roster
from fedtide_strategies.flower.requests import Replies, Requests, Summing
from fedtide_strategies.round import Floats, Mask, Missed

Answer = SiteResult | Floats
"""A site's own results, or the mean of the counts in a secure sum."""

AWAY = "it was away"
_ANSWERED = Missed.TOO_FEW, Missed.SURPLUS
"""Such a site has its model, and was only left out of a secure sum."""


@dataclass(frozen=True)
class SiteResults(Job[JobState, Answer]):
    """Its state has the ids to which a model was `delivered`, their entries in `sites`, and the sum of
    their `counts`. It is run again as sites come back, and asks each until it has answered or failed."""

    content: RecordDict
    sharing: Sharing
    deadline: float | None
    name = "results"

    def awaited(self, state: JobState, roster: Roster) -> Mask:
        awaited = ~roster.excluded
        done = [*state.get("delivered", ()), *state.get("failed", ())]
        awaited[[roster.position[id] for id in done if id in roster.position]] = False
        return awaited

    def plan(self, state: JobState, context: Context) -> Requests[Answer] | None:
        clients = np.flatnonzero(self.awaited(state, context.roster) & context.roster.connected).tolist()
        if not clients:
            return None
        summing = Summing[Answer](lambda members: dict.fromkeys(members, 1.0), _mean_counts, _shape)
        return Requests(
            RESULTS,
            context.record.round,
            dict.fromkeys(clients, self.content),
            lambda client, reply: SiteResult.read(reply),
            summing if self.sharing == "sum" else None,
            deadline=self.deadline,
        )

    def commit(self, state: JobState, context: Context, replies: Replies[Answer]) -> JobState:
        ids, missed = context.roster.ids, replies.missed
        singles = {ids[n]: own for n, own in replies.by_client().items() if isinstance(own, SiteResult)}
        answered = [*replies.by_client(), *(n for n in missed if missed[n].reason in _ANSWERED)]
        failed = {
            n: miss for n, miss in missed.items() if miss.reason not in (*_ANSWERED, Missed.DISCONNECTED)
        }
        counts = np.array(state.get("counts", 0)) + np.zeros((len(MODELS), SIZE), np.int64)
        for own in singles.values():
            counts += [own.counts.get(model, [0] * SIZE) for model in MODELS]
        for mean, members, _ in replies.sums:
            counts += np.rint(np.asarray(mean) * len(members)).astype(np.int64).clip(0)
        return {
            "delivered": [*state.get("delivered", ()), *(ids[n] for n in sorted(answered))],
            "failed": {**state.get("failed", {}), **{ids[n]: miss.detail for n, miss in failed.items()}},
            "sites": {**state.get("sites", {}), **{id: own.entry() for id, own in singles.items()}},
            "counts": counts.tolist(),
        }

    def sites(self, state: JobState, roster: Roster) -> dict[str, Any]:
        """What sites.json holds."""
        entries, failed = state.get("sites", {}), state.get("failed", {})
        members = roster.names(~roster.excluded)
        return {id: entries.get(id) or {"missing": failed.get(id, AWAY)} for id in members}

    def pooled(self, state: JobState) -> dict[str, Any]:
        return SiteResult.pooled(dict(zip(MODELS, state.get("counts", ()), strict=False))).entry()


def _mean_counts(mean: Summand) -> Floats:
    return mean.buffers.reshape(len(MODELS), SIZE).astype(np.float64)


def _shape() -> Shape:
    return Shape(0, len(MODELS) * SIZE, ())
