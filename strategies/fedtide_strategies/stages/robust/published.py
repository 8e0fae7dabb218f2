"""Published robust rules. Each looks at one round, and gives every reply the same weight."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Need, StageState, Step
from fedtide_strategies.stages.aggregation import WeightedSum, norm


@dataclass(frozen=True)
class TrimmedMean(WeightedSum):
    """For each coordinate, the mean without the f largest and the f smallest values (Yin et al., 2018)."""

    needs = Need.SINGLE_UPDATES

    attackers: int

    def working_vectors(self, members: int, cohort: int) -> int:
        return 2 * cohort + 1

    def traits(self) -> dict[str, Any]:
        return {"attackers": self.attackers} if self.attackers else {}

    def apply(self, state: StageState, step: Step) -> StageState:
        if not (updates := step.updates.values()):
            return state
        step.direction, floats, change = self.combine(
            torch.stack(list(step.deltas.values())),
            torch.stack([update.float_buffers for update in updates]).double(),
            (torch.stack([update.int_buffers for update in updates]) - step.model.int_buffers).double(),
        )
        integers = step.model.int_buffers + change.round().long()
        step.model = step.model._replace(float_buffers=floats, int_buffers=integers)
        step.weights, step.notes.update_norm = np.full(len(updates), 1 / len(updates)), norm(step.direction)
        return state

    def trimmed(self, replies: int) -> int:
        return min(self.attackers, (replies - 1) // 2)

    def combine(self, deltas: Tensor, *buffers: Tensor) -> list[Tensor]:
        """One row for each of these tables, which have a row for each reply."""
        kept = slice(self.trimmed(len(deltas)), len(deltas) - self.trimmed(len(deltas)))
        return [torch.from_numpy(np.sort(rows.numpy(), 0)[kept]).mean(0) for rows in (deltas, *buffers)]


class Median(TrimmedMean):
    """For each coordinate, the middle value or the mean of the middle two (Yin et al., 2018)."""

    def trimmed(self, replies: int) -> int:
        return (replies - 1) // 2


class Krum(TrimmedMean):
    """Of m updates, the one that is closest to its m − f − 2 nearest (Blanchard et al., 2017).

    The distance does not see buffers, so those take the trimmed mean.
    """

    def combine(self, deltas: Tensor, *buffers: Tensor) -> list[Tensor]:
        attackers = min(self.attackers, max(0, (len(deltas) - 3) // 2))
        distances = torch.cdist(deltas, deltas, compute_mode="donot_use_mm_for_euclid_dist").double()
        # The nearest of all is the update itself.
        scores = distances.sort(1).values[:, 1 : len(deltas) - attackers - 1].square().sum(1)
        return [deltas[scores.argmin()].clone(), *super().combine(*buffers)]
