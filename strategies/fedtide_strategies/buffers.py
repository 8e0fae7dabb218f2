"""Buffers take a plain convex average, so a variance stays positive however much parameters are amplified."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats
from fedtide_strategies.stages.aggregation import weighted_sum


def blend(old: Tensor, replies: Sequence[Tensor], target: Floats) -> Tensor:
    """The replies' mean under `target`, normalised. Integers stay integers."""
    if not old.numel():
        return old
    shares = target / target.sum() if target.any() else np.full(len(target), 1 / len(target))
    if not old.is_floating_point():
        return old + weighted_sum(shares, ((reply - old).double() for reply in replies)).round().long()
    return mix(shares.tolist(), [reply.double() for reply in replies])


def mix(shares: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """A convex sum that leaves constants exactly as they are, such as a mask that holds −∞."""
    constant = torch.stack([vector == vectors[0] for vector in vectors]).all(0)
    return torch.where(constant, vectors[0], weighted_sum(shares, vectors))
