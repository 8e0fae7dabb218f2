"""Remembered updates h, which stand in for clients while they are away."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Attribution, Floats, Round, StageState, Step
from fedtide_strategies.stages.aggregation import Aggregation, plus, weighted_sum


class ClientVectors(NamedTuple):
    """A vector for each client, with Σ p_n row_n kept up to date, so that a round costs O(cohort × model).

    A row that has not been set is zero. `_asdict()` gives the form that a state holds.
    """

    rows: Mapping[str, Tensor] = {}
    total: Tensor | None = None
    target: Floats | None = None
    """The p of `total`."""

    def row(self, client: int) -> Tensor | None:
        return self.rows.get(str(client))

    def mean(self, round: Round) -> Tensor:
        """Σ p_n row_n in float64. It is summed afresh only when the target has changed."""
        if self.total is not None and self.target is not None and np.array_equal(self.target, round.target):
            return self.total
        total = torch.zeros_like(round.model.parameters)
        for client in sorted(self.rows, key=int):
            total.add_(self.rows[client], alpha=round.target[int(client)])
        return total

    def attribution(self, step: Step, beta: float, scale: float = 1.0) -> Attribution:
        """Each client's weight in `scale` β Σ_all p_n row_n + Σ_S q_n (Δ_n − β row_n)."""
        remembered = np.zeros(len(step.round.target), bool)
        remembered[list(map(int, self.rows))] = True
        influence = scale * beta * step.round.target * remembered
        influence[step.counted] += step.weights * (1 - beta * remembered[step.counted])
        return Attribution(influence)

    def replaced(self, round: Round, new: Mapping[int, Tensor]) -> "ClientVectors":
        if not new:
            return self
        differences = (v if (old := self.row(n)) is None else v - old for n, v in new.items())
        return ClientVectors(
            {**self.rows, **{str(client): vector for client, vector in new.items()}},
            plus(self.mean(round), weighted_sum(round.target[list(new)], differences)),
            round.target,
        )

    def without(self, client: int) -> "ClientVectors":
        return ClientVectors({key: row for key, row in self.rows.items() if key != str(client)})


@dataclass(frozen=True)
class LastUpdates(Aggregation):
    """d = β Σ_all p_n h_n + Σ_S q_n (Δ_n − β h_n), then h_n ← Δ_n for n in S."""

    vectors_per_client = 1
    per_client = ()

    beta: float = 1.0

    def working_vectors(self, members: int, cohort: int) -> int:
        return cohort + 5

    def traits(self) -> dict[str, Any]:
        return {"memory": self.beta}

    def apply(self, state: StageState, step: Step) -> StageState:
        if step.updates:
            step.attribution = ClientVectors(**state).attribution(step, self.beta)
        return super().apply(state, step)

    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        memory = ClientVectors(**state)
        changes = (
            delta if (remembered := memory.row(n)) is None else delta.sub(remembered, alpha=self.beta)
            for n, delta in deltas.items()
        )
        direction = weighted_sum(weights, changes).add_(memory.mean(round), alpha=self.beta)
        return direction, memory.replaced(round, deltas)._asdict()

    def forget(self, state: StageState, client: int) -> StageState:
        return ClientVectors(**state).without(client)._asdict()
