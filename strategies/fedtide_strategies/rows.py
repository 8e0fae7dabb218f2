"""A vector per client with the sum Σ p_n row_n kept up to date, so that a round costs O(cohort × model)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats, StageState
from fedtide_strategies.stages.aggregation import plus, weighted_sum


def empty(clients: int, size: int) -> StageState:
    """Every row is zero, and takes no memory until it is set."""
    return {"rows": {}, "total": torch.zeros(size, dtype=torch.float64), "target": np.zeros(clients)}


def row(table: StageState, client: int) -> Tensor | None:
    rows: Mapping[str, Tensor] = table["rows"]
    return rows.get(str(client))


def total(table: StageState, target: Floats) -> Tensor:
    """Σ p_n row_n. It is summed afresh only when the target has changed."""
    kept: Tensor = table["total"]
    if np.array_equal(table["target"], target):
        return kept
    fresh = torch.zeros_like(kept)
    for client in sorted(table["rows"], key=int):
        fresh.add_(table["rows"][client], alpha=target[int(client)])
    return fresh


def replaced(table: StageState, target: Floats, new: Mapping[int, Tensor]) -> StageState:
    if not new:
        return table
    differences = (v if (old := row(table, n)) is None else v - old for n, v in new.items())
    return {
        "rows": {**table["rows"], **{str(client): vector for client, vector in new.items()}},
        "total": plus(total(table, target), weighted_sum(target[list(new)], differences)),
        "target": target,
    }
