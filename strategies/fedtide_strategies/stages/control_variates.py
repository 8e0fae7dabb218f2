"""What is added to each client's gradient. Control variates stay on the server, so clients hold no state."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtide_proto.messages.training import LocalWork
from fedtide_strategies import rows
from fedtide_strategies.round import Indices, Round, StageState


@dataclass(frozen=True)
class ControlVariates:
    """shift_n = c − c_n, where c_n is the client's mean raw gradient and c = Σ_all p_n c_n.

    With `per_window`, c_n and c change only when a window closes, to the mean over the client's turns in it.
    """

    per_window: bool = False

    @property
    def vectors_per_client(self) -> int:
        return 2 if self.per_window else 1

    def init(self, clients: int, size: int) -> StageState:
        return {"variates": rows.empty(clients, size), "sums": {}, "turns": {}}

    def shifts(
        self, state: StageState, round: Round, asked: Indices, dtype: torch.dtype
    ) -> dict[int, Tensor]:
        mean = rows.total(state["variates"], round.target).to(dtype)
        return {
            n: mean if (own := rows.row(state["variates"], n)) is None else mean - own for n in asked.tolist()
        }

    def update(
        self,
        state: StageState,
        round: Round,
        work: LocalWork,
        shifts: Mapping[int, Tensor],
        deltas: Mapping[int, Tensor],
    ) -> StageState:
        sums, turns = dict(state["sums"]), dict(state["turns"])
        for client, delta in deltas.items():
            gradient = delta / (-work.lr * work.steps) - shifts[client]
            key = str(client)
            sums[key] = sums[key] + gradient if key in sums else gradient
            turns[key] = turns.get(key, 0) + 1
        if self.per_window and not round.closes_window:
            return {**state, "sums": sums, "turns": turns}
        means = {int(key): sums[key] / turns[key] for key in sorted(sums, key=int)}
        return {"variates": rows.replaced(state["variates"], round.target, means), "sums": {}, "turns": {}}
