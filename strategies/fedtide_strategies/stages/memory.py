"""From weighted updates to the round's direction d, with or without remembered updates h."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fedtide_strategies import rows
from fedtide_strategies.round import Floats, Round, StageState
from fedtide_strategies.stages.aggregation import weighted_sum


class Memory:
    """Remembers nothing: d = Σ_S q_n Δ_n."""

    vectors_per_client: ClassVar[int] = 0

    def init(self, clients: int, size: int) -> StageState:
        return {}

    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        """Called only when somebody replied: stepping on remembered updates alone diverges."""
        return weighted_sum(weights, deltas.values()), state


@dataclass(frozen=True)
class LastUpdates(Memory):
    """d = β Σ_all p_n h_n + Σ_S q_n (Δ_n − β h_n), then h_n ← Δ_n for n in S."""

    vectors_per_client: ClassVar[int] = 1

    beta: float = 1.0

    def init(self, clients: int, size: int) -> StageState:
        return rows.empty(clients, size)

    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        news = (
            delta if (remembered := rows.row(state, n)) is None else delta.sub(remembered, alpha=self.beta)
            for n, delta in deltas.items()
        )
        direction = weighted_sum(weights, news).add_(rows.total(state, round.target), alpha=self.beta)
        return direction, rows.replaced(state, round.target, deltas)
