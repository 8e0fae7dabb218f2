"""Trains one client through autograd. It works for any model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedtide_client.training.examples import Rows
from fedtide_client.training.replica import Replica
from fedtide_client.training.rule import Descent
from fedtide_client.training.turn import Turn
from fedtide_proto.errors import InputError
from fedtide_proto.layout import Weights
from fedtide_proto.work import LocalWork, Update

Forward = Callable[[Any], Any]


@torch.no_grad()
def train_client(replica: Replica, forward: Forward, weights: Weights, work: LocalWork, turn: Turn) -> Update:
    replica.load(weights, training=True)
    x = weights.parameters.to(replica.device)
    descent = Descent(work, x, None if turn.shift is None else turn.shift.to(x))
    gradient = torch.empty_like(x)
    gradients = replica.parts(gradient)
    moves = list(zip(replica.parameters, replica.parts(x), replica.parts(descent.delta), strict=True))
    losses = []
    for step, pieces in enumerate(turn.steps(work)):
        if step:
            for parameter, start, moved in moves:
                torch.add(start, moved, out=parameter)
        losses.append(backpropagate(replica, forward, turn, pieces, gradients))
        descent.step(gradient)
    return Update(
        delta=descent.delta.cpu(),
        statistics=replica.buffers("statistics", x.dtype),
        counters=replica.buffers("counters", torch.int64),
        examples=turn.examples.count,
        loss=torch.stack(losses).mean().item(),
    )


def backpropagate(
    replica: Replica, forward: Forward, turn: Turn, pieces: list[Rows], gradients: list[Tensor]
) -> Tensor:
    """Write the mean gradient over all the pieces' rows into `gradients`, and return the mean loss."""
    count = sum(map(len, pieces))
    mean = gradients[0].new_zeros(())
    for gradient in gradients:
        gradient.zero_()
    for rows in pieces:
        inputs, targets = replica.place(turn.batch(rows))
        with torch.enable_grad():
            loss = checked_loss(turn.task.loss(forward(inputs), targets))
            if not loss.requires_grad:
                raise InputError(
                    "The task's loss does not depend on any trainable parameter. Look for detach(), "
                    "item(), argmax() or torch.no_grad() in the model and the loss."
                )
            loss.backward()
        share = len(rows) / count
        mean.add_(loss.detach().view(()), alpha=share)
        for gradient, parameter in zip(gradients, replica.parameters, strict=True):
            if parameter.grad is not None:
                gradient.add_(parameter.grad.to(gradient.dtype), alpha=share)
                parameter.grad = None
    return mean


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(
            f"The task's loss returned {found}. Return the batch's mean as a tensor of one value."
        )
    return loss
