"""Whether weights miss their targets for good, or only as any finite sample does.

The run is cut into parts. Chance favours different clients in each part, and bias favours the same ones.
"""

from dataclasses import dataclass

import numpy as np

from fedtide_strategies.round import Floats, Mask

PARTS = 16
FEWEST_PARTS = 12
"""With fewer, no pattern of signs is rare enough for the test."""
FALSE_ALARMS = 0.001
TOWERING = 320
"""Over 16 parts a ratio of 20, which chance reaches once in 1,000 runs of two clients, and less for more."""
MATERIAL = 0.01
"""A lasting imbalance below this, weights a tenth off their targets, is not worth a change."""


@dataclass(frozen=True)
class Bias:
    lasting: float
    """The imbalance that would remain in an endless run."""
    noise: float
    """The imbalance that chance adds in a run of this length."""
    found: bool | None
    """None when the run is too short to tell."""


class Parts:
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

    def bias(self, target: Floats, among: Mask) -> Bias:
        """Among some of the clients, as if they were the whole roster."""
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
        # Those who join or leave agree in too few parts for the test of signs, and a few cycles are too few
        # parts. But then the bias towers over the change from each part to the next.
        flutter = float(np.square(np.diff(deviations, axis=0)).sum()) / 2 * parts / (parts - 1)
        plain = lasting >= MATERIAL and lasting * parts >= TOWERING * flutter
        if parts >= FEWEST_PARTS:
            agree = lasting >= MATERIAL and _chance_of_agreeing(products) <= FALSE_ALARMS
            return Bias(lasting, noise, plain or agree)
        settled = self._cycle > 1 and (plain or lasting < max(MATERIAL, noise))
        return Bias(lasting, noise, plain if settled else None)


def _chance_of_agreeing(products: Floats) -> float:
    """How often the parts would agree this well if each were as likely to deviate the opposite way."""
    parts = len(products)
    signs = 1.0 - 2 * (np.arange(2 ** (parts - 1))[:, None] >> np.arange(parts) & 1)
    agreement = np.einsum("si,si->s", np.einsum("si,ij->sj", signs, products), signs)
    return float((agreement >= agreement[0] * (1 - 1e-9)).mean())
