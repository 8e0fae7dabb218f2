"""The curvature of a client's loss: Hessian-vector products, and the largest eigenvalue from them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtide_client.training.model import LocalModel

LANCZOS_STEPS = 12


def hessian_times(replica: LocalModel, batches: Iterable[tuple[float, Any]], direction: Tensor) -> Tensor:
    """The derivative of the gradient along `direction`. RuntimeError if a layer has no second derivative."""
    parts = [part.to(replica.device) for _, part in replica.layout.views(direction, "parameters")]
    total = torch.zeros_like(direction)
    with torch.enable_grad():
        for share, batch in batches:
            loss = replica.objective(*replica.place(batch))
            gradients = torch.autograd.grad(
                loss, replica.parameters, create_graph=True, materialize_grads=True
            )
            along = torch.stack([(g * part).sum() for g, part in zip(gradients, parts, strict=True)]).sum()
            bends = torch.autograd.grad(along, replica.parameters, materialize_grads=True)
            total.add_(torch.cat([bend.flatten() for bend in bends]).to(total), alpha=share)
    return total


def largest_eigenvalue(times: Callable[[Tensor], Tensor], start: Tensor) -> float:
    """In absolute value, of the symmetric map `times`, by Lanczos' method. It holds three vectors."""
    vector, before = unit(start), torch.zeros_like(start)
    matrix = np.zeros((LANCZOS_STEPS + 1, LANCZOS_STEPS + 1))
    largest = beside = 0.0
    for step in range(LANCZOS_STEPS):
        image = times(vector)
        matrix[step, step] = along = torch.dot(image, vector).item()
        if not math.isfinite(along):
            return math.inf
        values, vectors = np.linalg.eigh(matrix[: step + 1, : step + 1])
        top = np.abs(values).argmax()
        largest = abs(float(values[top]))
        image = image - along * vector - beside * before
        matrix[step + 1, step] = beside = norm(image)
        # An eigenvalue lies within this residual. In the first steps it may be one of the many small ones.
        if beside * abs(vectors[-1, top]) <= largest * (0.01 if step > 2 else 1e-6):
            break
        vector, before = image / beside, vector
    return largest


def norm(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def unit(vector: Tensor) -> Tensor:
    return vector / (norm(vector) or 1.0)
