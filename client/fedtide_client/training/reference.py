"""Trains one client. With the model's own forward as the objective, it works for any model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedtide_client.training.model import LocalModel
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.sampler import BatchSampler, Step
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

Objective = Callable[[Any, Any], Tensor]
"""A batch's (input, target) to its loss under a replica's present weights."""


@torch.no_grad()
def train_client(
    replica: LocalModel, objective: Objective, weights: ModelState, work: LocalWork, turn: BatchSampler
) -> Update:
    replica.load(weights, training=True)
    descent = LocalOptimizer(replica.layout, work, weights.parameters.to(replica.device), turn.shift)
    losses: list[Tensor] = []
    for step in turn.steps(work):
        if losses:
            descent.write(replica.parameters)
        loss, gradients = differentiate(replica, objective, step)
        descent.step(gradients)
        losses.append(loss)
        del gradients  # As large as the model, and the next step makes its own.
    return Update(
        delta=descent.delta.cpu(),
        float_buffers=replica.buffers("float_buffers", replica.layout.dtype),
        int_buffers=replica.buffers("int_buffers", torch.int64),
        examples=turn.examples.count,
        loss=torch.stack(losses).mean().item(),
    )


def differentiate(replica: LocalModel, objective: Objective, step: Step) -> tuple[Tensor, list[Tensor]]:
    """A step's mean loss and its gradient for each parameter, in travelling precision."""
    totals: list[Tensor] = []
    for share, batch in step:
        with torch.enable_grad():
            loss = objective(*replica.place(batch))
        if not loss.requires_grad:
            raise InputError(
                "The task's loss does not depend on any trainable parameter. Look for detach(), item(), "
                "argmax() or torch.no_grad() in the model and the loss."
            )
        loss.backward()
        found = [loss.detach().view(()), *map(_take_gradient, replica.parameters)]
        found = [tensor.to(replica.layout.dtype) for tensor in found]
        if totals:
            for total, tensor in zip(totals, found, strict=True):
                total.add_(tensor, alpha=share)
        else:
            totals = found if share == 1 else [tensor * share for tensor in found]
    return totals[0], totals[1:]


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient
