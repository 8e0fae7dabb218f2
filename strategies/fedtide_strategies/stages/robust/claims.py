"""Bounds on what clients send besides their updates: losses, steps and buffers.

Attackers can be most of a round, so each value is judged against the latest of the whole roster.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedtide_strategies.round import Need, Phase, Stage, StageState, Step, changed
from fedtide_strategies.stages.aggregation import convex_sum
from fedtide_strategies.stages.robust.bounds import winsorised


@dataclass(frozen=True)
class BoundedClaims(Stage):
    """Brings each update's loss and steps into the honest clients' range. At first they count as unknown."""

    phase = Phase.SCREEN
    needs = Need.SINGLE_UPDATES
    per_client = ("latest",)

    attackers: int

    def init(self, clients: int) -> StageState:
        return {"latest": np.full((clients, 2), np.nan)}

    def apply(self, state: StageState, step: Step) -> StageState:
        if not step.updates:
            return state
        latest = changed(state["latest"], step.counted, [(u.loss, u.steps) for u in step.updates.values()])
        heard, believed = ~np.isnan(latest[:, 0]), np.tile([np.nan, 0], (len(latest), 1))
        if heard.sum() > 2 * self.attackers:
            believed[heard] = winsorised(latest[heard], self.attackers)
        for client, update in step.updates.items():
            loss, steps = believed[client].tolist()
            step.updates[client] = bounded = copy(
                update
            )  # Not `replace`, which would load a deferred update.
            vars(bounded).update(loss=loss, steps=int(steps))
        return {"latest": latest}


@dataclass(frozen=True)
class BoundedBuffers(Stage):
    """The target-weighted mean of the clients' latest, with each value brought into the honest range."""

    needs = Need.SINGLE_UPDATES
    per_client = ()

    attackers: int

    def traits(self) -> dict[str, Any]:
        return {"remembers_buffers": True}

    def apply(self, state: StageState, step: Step) -> StageState:
        _, floats, integers = step.model
        if not floats.numel() + integers.numel() or not step.round.target[step.counted].any():
            return state
        new = {
            str(n): {"floats": u.float_buffers, "integers": u.int_buffers} for n, u in step.updates.items()
        }
        state = {**state, **new}
        clients = [client for client in sorted(map(int, state)) if step.round.target[client]]
        rows, own = (
            [state[str(client)] for client in clients],
            torch.cat([floats, torch.zeros(len(integers))]),
        )
        values = [torch.cat([row["floats"].double(), (row["integers"] - integers).double()]) for row in rows]
        # Until the attackers are outvoted, the model's own values make up the numbers.
        values += [own] * (2 * self.attackers + 1 - len(values))
        bounded = torch.from_numpy(winsorised(torch.stack(values).numpy(), self.attackers))
        target = step.round.target[clients]
        mean = convex_sum((target / target.sum()).tolist(), list(bounded[: len(clients)]))
        step.model = step.model._replace(
            float_buffers=mean[: len(floats)], int_buffers=integers + mean[len(floats) :].round().long()
        )
        return state

    def forget(self, state: StageState, client: int) -> StageState:
        return {key: row for key, row in state.items() if key != str(client)}
