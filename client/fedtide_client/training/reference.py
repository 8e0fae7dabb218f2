"""The reference loop, which trains any model by calling its own `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedtide_client.training.batches import BatchSampler, Step
from fedtide_client.training.model import LocalModel
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

Objective = Callable[[Any, Any], Tensor]
"""Maps a batch's input and target to its loss."""
Client = tuple[BatchSampler, Tensor | None]
"""What differs between the clients of a round: the batches, and SCAFFOLD's shift."""


class Engine:
    """Trains with the reference loop. The engines in fast/ are subclasses, equal to it up to rounding."""

    name = "single"
    block_size = 1
    """The most clients that one call of `train` takes."""

    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Client]
    ) -> list[Update]:
        [(sampler, shift)] = clients
        with seeded(sampler.seed_for("training"), model.device):
            return [train_client(model, model.objective, state, work, (sampler, shift))]


REFERENCE = Engine()


@torch.no_grad()
def train_client(
    model: LocalModel, objective: Objective, state: ModelState, work: LocalWork, client: Client
) -> Update:
    sampler, shift = client
    model.load(state, training=True)
    optimizer = LocalOptimizer(model.layout, work, state.parameters.to(model.device), shift)
    losses: list[Tensor] = []
    for step in sampler.steps(work):
        if losses:
            optimizer.write(model.parameters)
        loss, gradients = loss_and_gradients(model, objective, step)
        optimizer.step(gradients)
        losses.append(loss)
        del gradients  # They are as large as the model, and the next step makes its own.
    return Update(
        delta=optimizer.delta.cpu(),
        float_buffers=model.buffers("float_buffers", model.layout.dtype),
        int_buffers=model.buffers("int_buffers", torch.int64),
        examples=sampler.examples.count,
        loss=torch.stack(losses).mean().item(),
    )


def loss_and_gradients(model: LocalModel, objective: Objective, step: Step) -> tuple[Tensor, list[Tensor]]:
    """Compute a step's mean loss and its gradient for each parameter, in the precision of updates."""
    totals: list[Tensor] = []
    for share, batch in step:
        with torch.enable_grad():
            loss = objective(*model.to_device(batch))
        if not loss.requires_grad:
            raise InputError(
                "The task's loss does not depend on any trainable parameter. Look for detach(), item(), "
                "argmax() or torch.no_grad() in the model and the loss."
            )
        loss.backward()
        terms = [loss.detach().view(()), *map(_take_gradient, model.parameters)]
        terms = [term.to(model.layout.dtype) for term in terms]
        if totals:
            for total, term in zip(totals, terms, strict=True):
                total.add_(term, alpha=share)
        else:
            totals = terms if share == 1 else [term * share for term in terms]
    return totals[0], totals[1:]


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
