"""Trains one client. With the model's own forward as the objective, it works for any model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedtide_client.training.replica import Replica
from fedtide_client.training.rule import Descent
from fedtide_client.training.turn import Step, Turn
from fedtide_proto.errors import InputError
from fedtide_proto.layout import Weights
from fedtide_proto.work import LocalWork, Update

Objective = Callable[[Any, Any], Tensor]
"""A batch's (input, target) to its loss under a replica's present weights."""


@torch.no_grad()
def train_client(
    replica: Replica, objective: Objective, weights: Weights, work: LocalWork, turn: Turn
) -> Update:
    replica.load(weights, training=True)
    descent = Descent(replica.layout, work, weights.parameters.to(replica.device), turn.shift)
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
        statistics=replica.buffers("statistics", replica.layout.dtype),
        counters=replica.buffers("counters", torch.int64),
        examples=turn.examples.count,
        loss=torch.stack(losses).mean().item(),
    )


def differentiate(replica: Replica, objective: Objective, step: Step) -> tuple[Tensor, list[Tensor]]:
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
