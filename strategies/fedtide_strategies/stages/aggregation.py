"""From the clients' updates to one direction, one set of buffers and one set of metrics.

Sums are always taken in roster order, so the order of arrival changes no bit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats, Need, Round, Stage, StageState, Step
from fedtide_strategies.stages.robust.bounds import winsorised


class Aggregation(Stage, ABC):
    """Combines the weighted updates into the round's direction d.

    >>> class Median(Aggregation):
    ...     def direction(self, state, round, weights, deltas):
    ...         return torch.stack(list(deltas.values())).median(0).values, state
    >>> fedtide.simulate("demo", overrides={"rounds": 2}, recipe=fedtide.Recipe(aggregation=Median())).rounds
    2
    """

    needs = Need.SINGLE_UPDATES

    @abstractmethod
    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        """d and the next state, from each counted client's weight q and change Δ. Never called with none."""

    def apply(self, state: StageState, step: Step) -> StageState:
        # With no replies the model stays, because stepping on remembered updates alone diverges.
        if step.updates:
            step.direction, state = self.direction(state, step.round, step.weights, step.deltas)
            step.notes.update_norm = norm(step.direction)
        return state


class WeightedSum(Aggregation):
    """d = Σ_S q_n Δ_n."""

    needs = Need.NOTHING

    def direction(
        self, state: StageState, round: Round, weights: Floats, deltas: Mapping[int, Tensor]
    ) -> tuple[Tensor, StageState]:
        return weighted_sum(weights, deltas.values()), state


class BufferMean(Stage):
    """Buffers take the replies' mean under the target, so a variance stays positive under any weights."""

    def apply(self, state: StageState, step: Step) -> StageState:
        _, floats, integers = step.model
        if not step.updates or not floats.numel() + integers.numel():
            return state
        target, updates = step.round.target[step.counted], step.updates.values()
        shares = target / target.sum() if target.any() else np.full(len(target), 1 / len(target))
        change = weighted_sum(shares, ((update.int_buffers - integers).double() for update in updates))
        step.model = step.model._replace(
            float_buffers=convex_sum(shares.tolist(), [update.float_buffers.double() for update in updates]),
            int_buffers=integers + change.round().long(),
        )
        return state


def mean_metrics(
    metrics: Iterable[Mapping[str, Any]], weights: Iterable[float], attackers: int = 0
) -> dict[str, Any]:
    """Each metric's weighted mean over the clients that gave a finite value. A value may be a list.

    With `attackers`, values are winsorised, and a metric whose givers do not outvote them is left out.
    """
    given: dict[str, list[tuple[float, Any]]] = {}
    for own, weight in zip(metrics, weights, strict=True):
        for name, value in own.items():
            if weight and (np.isfinite(value).all() if isinstance(value, list) else math.isfinite(value)):
                given.setdefault(name, []).append((weight, value))
    means = {}
    for name, pairs in given.items():
        shares, values = zip(*pairs, strict=True)
        with suppress(ValueError):  # Lists of different lengths have no mean.
            if len(values) > 2 * attackers:
                bounded = winsorised(np.array(values, np.float64), attackers)
                means[name] = (np.array(shares) @ bounded / sum(shares)).tolist()
    return means


def convex_sum(shares: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """A weighted mean that leaves constants exactly as they are, such as a mask that holds −∞."""
    constant = torch.stack([vector == vectors[0] for vector in vectors]).all(0)
    return torch.where(constant, vectors[0], weighted_sum(shares, vectors))


def weighted_sum(weights: Iterable[float], vectors: Iterable[Tensor]) -> Tensor:
    """A new vector Σ weight × vector, of at least one term, in the precision of the first."""
    (first, *rest), terms = weights, iter(vectors)
    total = next(terms) * float(first)
    for weight in rest:  # No name holds a term, so only one at a time need be in memory.
        total.add_(next(terms), alpha=float(weight))
    return total


def plus(wide: Tensor, step: Tensor, *, in_place: bool = False) -> Tensor:
    """The float64 vector `wide + step`, made without a temporary of its size."""
    if not in_place:
        return step.to(torch.float64, copy=True).add_(wide)
    for part, change in zip(wide.split(2**16), step.split(2**16), strict=True):
        part.add_(change)
    return wide


def dot(first: Tensor, second: Tensor) -> float:
    """Not through BLAS, whose last bits can depend on where in memory the vectors lie."""
    return float(np.einsum("i,i", first.numpy(), second.numpy()))


def norm(vector: Tensor) -> float:
    """The Euclidean norm, which is not finite if any element is not."""
    return float(torch.dot(vector, vector).item() ** 0.5)
