"""Buffers under `auto`: a convex, target-weighted mean of the latest buffers that represent each client.

Only the latest counts. A client's BatchNorm statistics are mostly the ones that it was sent, so an average
over its earlier replies would lag many times as far behind the model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedtide_strategies.round import Indices, Need, Stage, StageState, Step, changed
from fedtide_strategies.stages.aggregation import BufferMean, convex_sum, weighted_sum
from fedtide_strategies.stages.cohorts import FEW_CLIENTS, remembers_each, represented

NONE = -1
MOST_OWN_ROWS, MOST_OWN_VALUES = 512, 2**22
"""Within these limits on clients and on values in all, each client may have a row of its own."""
RENEWAL = 0.1
FRESH = 0.5
"""A reachable client's own row gives way to a cohort's if it is from before this share of the run so far."""


@dataclass(frozen=True)
class RememberedBuffers(Stage):
    """Keeps each client's buffers or, beyond `few_clients`, those of the last cohort that represented it.

    On a roster of middling size, a cohort that represents only itself is kept client by client. On a large
    one, at most `copies` cohort means are kept: the two neighbours in time that weigh least are merged.
    """

    in_warmup = True
    per_client = ("place", "barred")

    few_clients: int = FEW_CLIENTS
    copies: int = 24

    @property
    def needs(self) -> Need:  # type: ignore[override]
        return Need.SINGLE_UPDATES if self.few_clients else Need.NOTHING

    def traits(self) -> dict[str, Any]:
        return {"remembers_buffers": True}

    def init(self, clients: int) -> StageState:
        return {"rows": {}, "senders": {}, "place": np.full(clients, NONE), "barred": np.zeros(clients, bool)}

    def apply(self, state: StageState, step: Step) -> StageState:
        before, state = step.model, self._remember(state, step)
        if step.round.warms_up:
            step.model = before
            BufferMean().apply({}, step)
        return state

    def _remember(self, state: StageState, step: Step) -> StageState:
        round, counted, (_, floats, integers) = step.round, step.counted, step.model
        if not floats.numel() + integers.numel() or not round.target[counted].any():
            return state
        shares = step.weights.clip(0) if (step.weights > 0).any() else round.target[counted]
        shares, updates = shares / shares.sum(), step.updates.values()
        change = weighted_sum(shares, ((update.int_buffers - integers).double() for update in updates))
        step.model = step.model._replace(int_buffers=integers + change.round().long())
        if not floats.numel():
            return state

        rows, senders = list(state["rows"].values()), list(state["senders"].values())
        barred, few = changed(state["barred"], counted, False), round.members <= self.few_clients
        affordable = few or (
            self.few_clients and round.members <= min(MOST_OWN_ROWS, MOST_OWN_VALUES / floats.numel())
        )
        place, shared = state["place"].copy(), represented(step, barred, own=few)
        each = remembers_each(round, self.few_clients)
        if affordable and (each or np.count_nonzero(shared) == len(counted)):
            place[counted] = len(rows) + np.arange(len(counted))
            rows += [update.float_buffers for update in updates]
            senders += list(counted[:, None])
            shared = changed(shared & (round.history.last_counted <= FRESH * round.number), counted, False)
            # Only some move to this cohort, so that together they average over several.
            shared &= (place == NONE) | (round.random("buffers").random(len(place)) < RENEWAL)
        if shared.any():
            place[shared] = len(rows)
            mean = convex_sum(shares.tolist(), [update.float_buffers.double() for update in updates])
            rows.append(mean.to(round.dtype))
            senders.append(counted)
        weights = np.bincount(place + 1, round.target, len(rows) + 1)[1:]
        used = np.flatnonzero(weights)
        mean = convex_sum((weights[used] / weights.sum()).tolist(), [rows[k].double() for k in used])
        step.model = step.model._replace(float_buffers=mean)
        while not affordable and len(used) > self.copies:
            best = np.argmax(1 / weights[used[:-1]] + 1 / weights[used[1:]])
            j, k = used[best : best + 2]
            rows[j] = convex_sum((weights[[j, k]] / weights[[j, k]].sum()).tolist(), [rows[j], rows[k]])
            senders[j], weights[j] = np.union1d(senders[j], senders[k]), weights[j] + weights[k]
            place[place == k], used = j, used[used != k]
        return _keep_rows(used, rows, senders, place) | {"barred": barred}

    def forget(self, state: StageState, client: int) -> StageState:
        rows, senders = list(state["rows"].values()), list(state["senders"].values())
        where = np.array([client])
        others = np.flatnonzero([client not in held for held in senders])
        kept = _keep_rows(others, rows, senders, changed(state["place"], where, NONE))
        return kept | {"barred": changed(state["barred"], where, True)}


def _keep_rows(
    kept: Indices, rows: list[Tensor], senders: list[Indices], place: Indices
) -> dict[str, object]:
    renumbered = changed(np.full(len(rows) + 1, NONE), kept, np.arange(len(kept)))
    return {
        "rows": {str(new): rows[old] for new, old in enumerate(kept)},
        "senders": {str(new): senders[old] for new, old in enumerate(kept)},
        "place": renumbered[place],
    }
