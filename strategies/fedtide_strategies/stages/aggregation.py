"""Sums of model-sized vectors, always in the order given."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def weighted_sum(weights: Iterable[float], vectors: Iterable[Tensor]) -> Tensor:
    """A new vector Σ weight × vector, of at least one term, in the precision of the first."""
    terms = zip(weights, vectors, strict=True)
    weight, vector = next(terms)
    total = vector * float(weight)
    for weight, vector in terms:
        total.add_(vector, alpha=float(weight))
    return total


def plus(wide: Tensor, step: Tensor) -> Tensor:
    """A new float64 vector `wide + step`, made without a second temporary."""
    return step.to(torch.float64, copy=True).add_(wide)


def dot(first: Tensor, second: Tensor) -> float:
    """Not through BLAS, whose last bits can depend on where in memory the vectors lie."""
    return float(np.einsum("i,i", first.numpy(), second.numpy()))


def norm(vector: Tensor) -> float:
    """The Euclidean norm, which is not finite if any element is not."""
    return float(torch.dot(vector, vector).item() ** 0.5)
