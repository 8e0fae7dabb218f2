"""The reference loop, which trains any model by calling its own `forward`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler, StepBatches
from fedtide_client.model.built import Watching
from fedtide_client.model.inspection.watchers import Reductions
from fedtide_client.model.local_model import LocalModel
from fedtide_client.seeding import seeded
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

Objective = Callable[[Any, Any, Watching], Tensor]
"""Maps a batch's input and target to its loss, which it computes under the watcher."""
Gradients = list[Tensor | None]
"""An entry for each parameter, which is None if the loss does not depend on it."""

FLOAT16_SCALE = 2.0**16
"""What the loss is first multiplied by under float16, in which small gradients would become zero."""


class Assignment(NamedTuple):
    """What differs between the clients of a round."""

    sampler: BatchSampler
    shift: Tensor | None
    """SCAFFOLD's correction."""


class Engine:
    """Trains with the reference loop. The engines in fast/ are subclasses, equal to it up to rounding."""

    name = "single"
    block_size = 1
    """The most clients that one call of `train` takes."""

    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        [client] = clients
        objective = partial(_objective, model, work.precision)
        with seeded(client.sampler.seed_for("training"), model.device):
            return [train_client(model, objective, state, work, client, may_write=True)]


REFERENCE = Engine()


@torch.no_grad()
def train_client(
    model: LocalModel,
    objective: Objective,
    state: ModelState,
    work: LocalWork,
    client: Assignment,
    *,
    may_write: bool,
) -> Update:
    """Take one client's local steps. With `may_write`, keep what the objective writes to parameters."""
    sampler, shift = client
    model.load(state, training=True)
    optimizer = LocalOptimizer(model.layout, work, state.parameters.to(model.device), shift)
    backward = Backward(model, FLOAT16_SCALE if work.precision == "float16" else 1.0)
    losses: list[Tensor] = []
    for step in sampler.steps(work):
        if losses:
            optimizer.write(model.weights())
        loss, gradients = backward.of_step(objective, step)
        if may_write:
            optimizer.adopt(model.weights())
        optimizer.step(gradients)
        losses.append(loss)
        del gradients  # They are as large as the model, and the next step makes its own.
    model.check_still_frozen()
    mean = torch.stack(losses).mean().item()
    if math.isnan(mean) and optimizer.delta.isfinite().all():  # Some batch had no label.
        mean = torch.stack(losses).nanmean().nan_to_num(0.0, math.inf, -math.inf).item()
    floats, integers = model.layout.pack_buffers(model.read())
    report = sampler.examples.count, mean, len(losses)
    return Update(optimizer.delta.cpu(), floats, integers, *report, {}, sampler.epoch_steps(work))


class Backward:
    """Computes gradients, in the precision of updates."""

    def __init__(self, model: LocalModel, scale: float = 1.0) -> None:
        self._model, self._scale = model, scale

    def of_step(self, objective: Objective, step: StepBatches) -> tuple[Tensor, Gradients]:
        """Compute the loss of a step's batches together, and its gradients.

        Where the loss is a mean over labels or class weights, a batch counts by its own denominator.
        """
        totals: Gradients = [None] * (1 + len(self._model.parameters))
        first_density, even, weights = 0.0, True, 0.0
        for share, batch in step:
            inputs, targets = self._model.to_device(batch)
            with torch.enable_grad():
                if share == 1:
                    return self._of_loss(objective(inputs, targets, None))
                watcher = Reductions()
                loss = objective(inputs, targets, watcher)
            denominator = watcher.denominator_of(loss) if loss.requires_grad else 0
            density = 1.0 if denominator is None else denominator / share
            first_density = first_density or density
            weight = share
            if not density or not math.isclose(density, first_density, rel_tol=1e-12):
                weight, even = share * density / (first_density or 1), False
            loss, gradients = self._of_loss(loss)
            if weight:
                weights += weight
                totals = [
                    _add(total, term, weight) for total, term in zip(totals, [loss, *gradients], strict=True)
                ]
        if not weights:
            return loss, gradients
        pooled, *gradients = totals if even else [_add(None, total, 1 / weights) for total in totals]
        assert pooled is not None
        return pooled, gradients

    def _of_loss(self, loss: Tensor) -> tuple[Tensor, Gradients]:
        value = loss.detach().view(()).to(self._model.layout.dtype)
        if not loss.requires_grad:
            if value == 0 or value.isnan():  # What a loss returns for a batch with no label.
                return value, [None] * len(self._model.parameters)
            raise InputError(
                "The task's loss does not depend on any trainable parameter. Look for detach(), item(), "
                "argmax() or torch.no_grad() in the model and the loss."
            )
        # Unlike torch's GradScaler, this repeats a step that overflows. A short round cannot spare any.
        while self._scale > 1:
            loss.backward(torch.full_like(loss, self._scale), retain_graph=True)
            gradients = [_add(None, gradient, 1 / self._scale) for gradient in self._take_gradients()]
            if all(gradient is None or gradient.isfinite().all() for gradient in gradients):
                return value, gradients
            self._scale /= 2
        loss.backward()
        return value, self._take_gradients()

    def _take_gradients(self) -> Gradients:
        gradients: Gradients = []
        for parameter in self._model.parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                sparse = parameter.layout != torch.strided
                gradient = (
                    gradient.sparse_mask(parameter.detach()).values() if sparse else gradient.to_dense()
                )
                gradient = gradient.to(self._model.layout.dtype)
            gradients.append(gradient)
        return gradients


def _objective(model: LocalModel, precision: str, inputs: Any, targets: Any, watcher: Watching) -> Tensor:
    if precision != "float32":
        with torch.autocast(model.device.type, getattr(torch, precision)):
            return _objective(model, "float32", inputs, targets, watcher)
    outputs, loss = model.outputs_and_loss(inputs, targets, watcher)
    if loss.isnan() and not model.has_own_loss:
        with Reductions() as reductions:
            model.loss(outputs, targets)
        if reductions.divided_by_zero:  # A mean over no labels, written by hand. Its gradient would be NaN.
            return loss.detach()
    return loss


def _add(total: Tensor | None, term: Tensor | None, weight: float) -> Tensor | None:
    if term is None:
        return total
    return term * weight if total is None else total.add_(term, alpha=weight)
