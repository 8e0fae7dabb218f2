"""Measures the curvature of a client's loss: Hessian-vector products and their largest eigenvalue."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedtide_client.data.batches import StepBatches
from fedtide_client.model.local_model import LocalModel

LANCZOS_STEPS = 12


@torch.enable_grad()
def hessian_times(model: LocalModel, step: StepBatches, direction: Tensor) -> Tensor:
    """Multiply the Hessian by `direction`. Raises RuntimeError if a layer has no second derivative."""
    parts = [part for _, part in model.layout.views(direction.to(model.device), "parameters")]
    total = torch.zeros_like(direction)
    for share, batch in step:
        loss = model.objective(*model.to_device(batch))
        gradients = torch.autograd.grad(loss, model.parameters, create_graph=True, materialize_grads=True)
        slope = torch.stack([(g.to(v.device) * v).sum() for g, v in zip(gradients, parts, strict=True)]).sum()
        products = torch.autograd.grad(slope, model.parameters, materialize_grads=True)
        total.add_(
            torch.cat([product.flatten().to(model.device) for product in products]).to(total), alpha=share
        )
    return total


def largest_eigenvalue(times: Callable[[Tensor], Tensor], start: Tensor) -> float:
    """Estimate the largest absolute eigenvalue of the symmetric map `times`, by Lanczos' method."""
    vector, previous = unit(start), torch.zeros_like(start)
    matrix = np.zeros((LANCZOS_STEPS + 1, LANCZOS_STEPS + 1))
    largest = beta = 0.0
    for step in range(LANCZOS_STEPS):
        product = times(vector)
        matrix[step, step] = alpha = torch.dot(product, vector).item()
        if not math.isfinite(alpha):
            return math.inf
        values, vectors = np.linalg.eigh(matrix[: step + 1, : step + 1])
        top = np.abs(values).argmax()
        largest = abs(float(values[top]))
        product = product - alpha * vector - beta * previous
        matrix[step + 1, step] = beta = norm(product)
        # An eigenvalue lies within this residual. In the first steps it may be one of the many small ones.
        if beta * abs(vectors[-1, top]) <= largest * (0.01 if step > 2 else 1e-6):
            break
        vector, previous = product / beta, vector
    return largest


def norm(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def unit(vector: Tensor) -> Tensor:
    return vector / (norm(vector) or 1.0)
