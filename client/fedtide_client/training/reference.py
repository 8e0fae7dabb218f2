"""The reference loop, which trains any model by calling its own `forward`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler, StepBatches, move
from fedtide_client.model.built import Watching
from fedtide_client.model.inspection.watchers import DivisionByZero, Reductions
from fedtide_client.model.local_model import LocalModel
from fedtide_client.seeding import seeded
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.weights import SteppedWeights, Weights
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
        while True:
            with seeded(client.sampler.seed_for("training"), model.device):
                update = train_client(model, objective, state, work, client, may_write=True)
            if model.looks_at_losses or not math.isnan(update.loss):
                return [update]
            model.looks_at_losses = True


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
    (sampler, shift), state = client, model.on_device(state)
    model.load(state, training=True)
    optimizer = LocalOptimizer(model.layout, work, state.parameters, shift)
    # The proximal term needs all that `forward` has written, in every step.
    kind = SteppedWeights if model.is_uniform and not (work.mu and may_write) else Weights
    weights, steps = kind(model, optimizer, may_write=may_write), _Upcoming(sampler.steps(work))
    backward = Backward(model, FLOAT16_SCALE if work.precision == "float16" else 1.0, steps.read_ahead)
    losses: list[Tensor] = []
    # Nothing here waits for a GPU, which is therefore still at work while the next batch is read.
    for number, step in enumerate(steps):
        weights.before_step(number)
        loss, gradients = backward.of_step(objective, step)
        weights.step(gradients)
        losses.append(loss)
        del gradients  # They are as large as the model, and the next step makes its own.
    model.check_still_frozen()
    delta, mean = weights.delta().cpu(), torch.stack(losses).mean().item()
    if math.isnan(mean) and model.looks_at_losses and delta.isfinite().all():  # Some batch had no label.
        mean = torch.stack(losses).nanmean().nan_to_num(0.0, math.inf, -math.inf).item()
    floats, integers = model.layout.pack_buffers(model.read())
    report = sampler.examples.count, mean, len(losses)
    return Update(delta, floats, integers, *report, {}, sampler.epoch_steps(work))


class _Upcoming(Iterator[StepBatches]):
    """The steps, of which the next can be read before it is due."""

    def __init__(self, steps: Iterator[StepBatches]) -> None:
        self._steps = steps
        self._ready: list[StepBatches] = []

    def read_ahead(self) -> None:
        self._ready = self._ready or [*islice(self._steps, 1)]

    def __next__(self) -> StepBatches:
        return self._ready.pop() if self._ready else next(self._steps)


class Backward:
    """Computes gradients on the model's device, in the precision of updates."""

    def __init__(
        self, model: LocalModel, scale: float = 1.0, before_waiting: Callable[[], None] = lambda: None
    ) -> None:
        """With a `scale`, each batch waits for the device to say whether its gradients have overflowed."""
        self._model, self._scale, self._before_waiting = model, scale, before_waiting

    def of_step(self, objective: Objective, step: StepBatches) -> tuple[Tensor, Gradients]:
        """Compute the loss of a step's batches together, and its gradients.

        Where the loss is a mean over labels or class weights, a batch counts by its own denominator.
        """
        totals: dict[int, Tensor] = {}
        weights: list[Tensor] = []
        for share, batch in step:
            inputs, targets = self._model.to_device(batch)
            with torch.enable_grad():
                if share == 1:
                    return self._of_loss(objective(inputs, targets, None))
                watcher = Reductions()
                loss = objective(inputs, targets, watcher)
            denominator = watcher.denominator_of(loss) if loss.requires_grad else 0
            loss, gradients = self._of_loss(loss)
            weight = torch.zeros_like(loss).add_(share if denominator is None else denominator)
            if not (self._model.looks_at_losses and weight == 0):
                weights.append(weight)
                _accumulate(totals, [loss, *gradients], weight)
        if not weights:
            return loss, gradients
        torch._foreach_div_([*totals.values()], torch.stack(weights).sum())
        return totals[0], [totals.get(1 + number) for number in range(len(gradients))]

    def _of_loss(self, loss: Tensor) -> tuple[Tensor, Gradients]:
        model = self._model
        value = move(loss.detach().view(()), model.device, None).to(model.layout.dtype)
        if not loss.requires_grad:
            if not loss.abs() > 0:  # A loss returns 0 or NaN for a batch with no label.
                return value, [None] * len(model.parameters)
            raise InputError(
                "The task's loss does not depend on any trainable parameter. Look for detach(), item(), "
                "argmax() or torch.no_grad() in the model and the loss."
            )
        if loss.dtype == torch.float16:
            self._scale = min(self._scale, FLOAT16_SCALE / 2)  # The largest power of 2 that it can hold.
        # Unlike torch's GradScaler, this repeats a step that overflows. A short round cannot spare any.
        while self._scale > 1:
            loss.backward(torch.full_like(loss, self._scale), retain_graph=True)
            scaled = self._take_gradients()
            found = torch._foreach_div([value, *(g for g in scaled if g is not None)], self._scale)
            # No scale would fix a loss that is itself not finite.
            is_done = torch.stack(torch._foreach_norm(found, 1)).isfinite().all() | ~value.isfinite()
            self._before_waiting()
            if is_done:
                unscaled = iter(found[1:])
                return value, [None if gradient is None else next(unscaled) for gradient in scaled]
            self._scale /= 2
        loss.backward()
        return value, self._take_gradients()

    def _take_gradients(self) -> Gradients:
        model, gradients = self._model, Gradients()
        for parameter in model.parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and (not model.is_uniform or gradient.is_sparse):
                sparse = parameter.layout != torch.strided
                gradient = (
                    gradient.sparse_mask(parameter.detach()).values() if sparse else gradient.to_dense()
                )
                gradient = gradient.to(model.device, model.layout.dtype)
            gradients.append(gradient)
        return gradients


def _objective(model: LocalModel, precision: str, inputs: Any, targets: Any, watcher: Watching) -> Tensor:
    if precision != "float32":
        with torch.autocast(model.device.type, getattr(torch, precision)):
            return _objective(model, "float32", inputs, targets, watcher)
    outputs, loss = model.outputs_and_loss(inputs, targets, watcher)
    if model.looks_at_losses and not model.has_own_loss and math.isnan(loss.item()):
        with DivisionByZero() as division:
            model.loss(outputs, targets)
        if division.found:  # A mean over no labels, written by hand. Its gradient would be NaN.
            return loss.detach()
    return loss


def _accumulate(totals: dict[int, Tensor], terms: Gradients, weight: Tensor) -> None:
    present = {number: term for number, term in enumerate(terms) if term is not None}
    weighted = dict(zip(present, torch._foreach_mul([*present.values()], weight), strict=True))
    if both := weighted.keys() & totals.keys():
        torch._foreach_add_([weighted[number] for number in both], [totals[number] for number in both])
    totals |= weighted
