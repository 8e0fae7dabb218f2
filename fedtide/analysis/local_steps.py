"""What a ledger says about the clients' local steps: how many each took, and who took none."""

from collections.abc import Mapping

import numpy as np

from fedtide.analysis.updates import ClientValues
from fedtide_server.ledger.record import RoundRecord
from fedtide_strategies.round import Floats


class LocalSteps:
    def __init__(self, position: Mapping[str, int]) -> None:
        self.recorded_from: int | None = None
        """The first round with `influence`. Releases up to 0.2.0 recorded none."""
        self.taken = ClientValues(position)
        """In the rounds in which they differed."""
        self._spread, self._sums = 0.0, 0

    def add(self, record: RoundRecord) -> None:
        if not self.recorded_from and record.influence is not None:
            self.recorded_from = record.round
        if record.client_steps:
            self.taken.add(record.client_steps)
        if record.weights:
            self._spread += record.steps_spread or 0.0
            self._sums += 1

    @property
    def misplaced_within_sums(self) -> float:
        """The most weight that unequal steps can have moved between the clients of a secure or noisy sum."""
        return min(1.0, self._spread / (self._sums or 1) / 2)

    def misplaced(self, target: Floats) -> float:
        """The weight that is misplaced if each client weighs its target times its usual steps."""
        steps = self.taken.summary()["latest"]
        known = target * np.isfinite(steps)
        weights = known * np.nan_to_num(steps)
        moved = (weights * (known.sum() / weights.sum()) - known).clip(0).sum() if weights.any() else 0.0
        return max(float(moved), self.misplaced_within_sums)
