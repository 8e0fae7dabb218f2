"""Whether weights miss their targets because of bias, or only by chance, as any finite sample does.

The run is cut into parts. Chance favours different clients in each part, and bias favours the same ones.
"""

from dataclasses import dataclass

import numpy as np

from fedtide_strategies.round import Floats, Mask

PARTS = 16
FEWEST_PARTS = 12
"""With fewer, no pattern of signs is rare enough for the test."""
FALSE_ALARMS = 0.001
CLEAR_RATIO = 320
"""A ratio of 20 over 16 parts. Chance reaches it once in 1,000 runs of two clients, less often with more."""
NEGLIGIBLE = 0.01
"""A lasting imbalance below this, weights a tenth off their targets, is not worth a change."""


@dataclass(frozen=True)
class Bias:
    lasting: float
    """The imbalance that would remain in an endless run."""
    noise: float
    """The imbalance that chance adds in a run of this length."""
    found: bool | None
    """None when the run is too short to tell."""


class BiasTest:
    """Each client's weight in up to 16 equal parts of the run, each of whole cycles."""

    def __init__(self, steps: int, cycle: int | None, clients: int) -> None:
        self._cycle = cycle or 1
        self._cycles = steps // self._cycle
        self._steps = 0
        self._sums = np.zeros((min(PARTS, self._cycles), clients))

    def add(self, weights: Floats) -> None:
        cycles = (self._steps + np.arange(len(weights))) // self._cycle
        self._steps += len(weights)
        parts = cycles[cycles < self._cycles] * len(self._sums) // max(self._cycles, 1)
        for part in np.unique(parts).tolist():
            self._sums[part] += weights[: len(parts)][parts == part].sum(0)

    def latest(self) -> Floats:
        """Each client's share of the last quarter of the parts, or 0 if there are none."""
        parts = self._sums[self._sums.any(1)]
        sums: Floats = parts[len(parts) * 3 // 4 :].sum(0)
        return sums / float(sums.sum() or 1)

    def bias(self, target: Floats, among: Mask) -> Bias:
        """Test some of the clients, as if they were the whole roster."""
        among = among & (target > 0)
        sums, target = self._sums[:, among], target[among] / (target[among].sum() or 1)
        sums = sums[sums.any(1)]
        parts = len(sums)
        if parts < 2:
            return Bias(0.0, 0.0, None)
        deviations = (sums - sums.sum(1, keepdims=True) * target) / (sums.sum() * np.sqrt(target))
        products = np.einsum("in,jn->ij", deviations, deviations)
        # Products between different parts hold no noise on average, as a part's product with itself does.
        lasting = max(0.0, float(products.sum() - products.trace()) * parts / (parts - 1))
        noise = max(0.0, float(products.sum()) - lasting)
        # Clients that join or leave, or a run of few cycles, give too few agreeing parts for the sign test.
        # Such a bias shows by being far larger than the change from each part to the next.
        change = float(np.square(np.diff(deviations, axis=0)).sum()) / 2 * parts / (parts - 1)
        clear = lasting >= NEGLIGIBLE and lasting * parts >= CLEAR_RATIO * change
        if parts >= FEWEST_PARTS:
            agree = lasting >= NEGLIGIBLE and _chance_of_agreeing(products) <= FALSE_ALARMS
            return Bias(lasting, noise, clear or agree)
        settled = self._cycle > 1 and (clear or lasting < max(NEGLIGIBLE, noise))
        return Bias(lasting, noise, clear if settled else None)


def _chance_of_agreeing(products: Floats) -> float:
    """How often the parts would agree this well if each were as likely to deviate the opposite way."""
    parts = len(products)
    signs = 1.0 - 2 * (np.arange(2 ** (parts - 1))[:, None] >> np.arange(parts) & 1)
    agreement = np.einsum("si,si->s", np.einsum("si,ij->sj", signs, products), signs)
    return float((agreement >= agreement[0] * (1 - 1e-9)).mean())
