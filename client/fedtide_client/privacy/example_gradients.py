"""Each example's own gradient, which depends on that example and the model, and on no other example.

Each goes through `collate`, `augment`, the model and the loss as a batch of its own. Opacus's hooks
would take the whole batch at once, and any of the four could then let one example change the others'
gradients, as mixup or a class-weighted mean does.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedtide_client.data.batches import CHUNK_SIZE, BatchSampler
from fedtide_client.data.datasets import Batch, IterableRows, Rows
from fedtide_client.errors import Attempt, describe
from fedtide_client.model.local_model import LocalModel
from fedtide_client.model.task_state import Snapshot, code_of, gradient_hooks
from fedtide_client.seeding import seeded
from fedtide_client.training.reference import Backward
from fedtide_proto.model_layout import ModelState

Gradients = list[Tensor]
"""For each parameter, with a first axis for the example."""
Form = tuple[tuple[torch.Size, torch.dtype], ...]

_VALUES_AT_ONCE = 2**24
"""The most values of per-example gradients that are computed at once. A GPU takes eight times as many."""


class ExampleGradients:
    """Computes them for one client, through one turn."""

    def __init__(
        self, model: LocalModel, sampler: BatchSampler, stacks: Callable[[Form, Snapshot], bool]
    ) -> None:
        """Examples of a form that `stacks` go through the model together."""
        self._model, self._sampler, self._stacks = model, sampler, stacks
        self.snapshot = Snapshot(code_of(model.task, sampler.examples.data), model.parts().values())
        self.errors: list[str] = []
        """One for each example that was left out because it raised."""

    def of_rows(self, state: ModelState, rows: Rows) -> Iterator[Gradients]:
        """Yield the gradients of some rows at a time, in any order. No row is read twice."""
        most = _VALUES_AT_ONCE * (1 if self._model.device.type == "cpu" else 8)
        at_once = max(1, min(CHUNK_SIZE, most // len(state.parameters)))
        waiting: dict[Form, list[Batch]] = defaultdict(list)
        for number, batch in enumerate(self.read(rows), 1):
            is_pair = all(type(part) is Tensor for part in batch)
            if is_pair and self._stacks(
                form := tuple((part.shape, part.dtype) for part in batch), self.snapshot
            ):
                waiting[form].append((batch[0].clone(), batch[1].clone()))  # A reader may reuse its memory.
            else:
                yield from self._alone(state, batch)
            while waiting and number % at_once == 0:
                yield from self._together(state, waiting.popitem()[1])
        for batches in waiting.values():
            yield from self._together(state, batches)

    def read(self, rows: Rows) -> Iterator[Batch]:
        """Read each row as a batch of its own."""
        sampler, examples = self._sampler, self._sampler.examples
        if not sampler.runs_user_code:
            for start in range(0, len(rows), CHUNK_SIZE):
                inputs, targets = sampler.read(rows[start : start + CHUNK_SIZE], "")
                yield from (
                    (x.detach(), y.detach()) for x, y in zip(inputs.split(1), targets.split(1), strict=True)
                )
            return
        streamed = examples.source.read_once(rows) if isinstance(examples.source, IterableRows) else None
        for row in rows.tolist():
            if streamed:
                examples = copy(examples)
                examples.source = {row: next(streamed)}
            batch = None
            with self._isolated():
                batch = replace(sampler, examples=examples, seed=secrets.randbits(63)).read(
                    np.array([row]), ""
                )
            if batch is not None:
                yield batch

    def _alone(self, state: ModelState, batch: Batch) -> list[Gradients]:
        # Under a known seed, one example would shift the dropout of those after it.
        with self._isolated(), seeded(secrets.randbits(63), self._model.device):
            return [[gradient[None] for gradient in single_gradient(self._model, state, batch)]]
        return []

    def _together(self, state: ModelState, batches: Sequence[Batch]) -> Iterator[Gradients]:
        """If one example raises, the others are still stacked, so their gradients are the same without it."""
        gradients = None
        with self._isolated(is_last_try=False), seeded(secrets.randbits(63), self._model.device):
            gradients = stacked_gradients(self._model, state, batches)
        if gradients:
            yield gradients
        elif half := len(batches) // 2:
            yield from self._together(state, batches[:half])
            yield from self._together(state, batches[half:])
        else:
            yield from self._alone(state, batches[0])

    @contextmanager
    def _isolated(self, *, is_last_try: bool = True) -> Iterator[None]:
        """An example that raises is left out, because an error would tell that it was in the batch."""
        try:
            with Attempt(any_error=True) as attempt:
                yield
            if attempt.error and is_last_try:
                self.errors.append(describe(attempt.error))
        finally:
            self.snapshot.restore()


def can_stack(model: LocalModel, state: ModelState, form: Form, snapshot: Snapshot) -> bool:
    """Whether vmap gives the model's own gradient for a made-up example, so that no real one decides that."""
    spread = len({parameter.device for parameter in model.parameters}) > 1
    if spread or not model.is_plain or any(any(gradient_hooks(parameter)) for parameter in model.parameters):
        return False

    def on_made_up(compute: Callable[[Batch], Gradients]) -> Tensor:
        try:
            with seeded(0, model.device):
                # A random number under 1 becomes the integer 0, which is most often a valid label or token.
                inputs, targets = (torch.rand(shape).to(dtype) for shape, dtype in form)
                return torch.cat(
                    [part.flatten().to(model.layout.dtype) for part in compute((inputs, targets))]
                )
        finally:
            snapshot.restore()

    with Attempt(any_error=True, made_up_on=model.device):
        stacked = on_made_up(lambda batch: stacked_gradients(model, state, [batch]))
        own = on_made_up(lambda batch: single_gradient(model, state, batch))
        return bool((stacked - own).norm() <= 10 * model.tolerance * own.norm())
    return False


def single_gradient(model: LocalModel, state: ModelState, batch: Batch) -> list[Tensor]:
    """The model is loaded anew, so that nothing that the last example left in it can act on this one."""
    model.load(state, training=True)
    _, gradients = Backward(model).of_step(model.objective, [(1.0, batch)])
    return [
        torch.zeros_like(weight, device=model.device) if gradient is None else gradient
        for weight, gradient in zip(model.weights(), gradients, strict=True)
    ]


class _Objective(nn.Module):
    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self.module, self._objective = model.module, model.objective

    def forward(self, inputs: Any, targets: Any) -> Tensor:
        return self._objective(inputs, targets).view(())


def stacked_gradients(model: LocalModel, state: ModelState, batches: Sequence[Batch]) -> Gradients:
    model.load(state, training=True)
    objective, specs = _Objective(model), model.layout.having("parameters")
    weights = {f"module.{spec.names[0]}": p.detach() for spec, p in zip(specs, model.parameters, strict=True)}
    inputs, targets = (torch.stack(parts) for parts in zip(*batches, strict=True))
    of_one = grad(lambda weights, *batch: functional_call(objective, weights, batch))
    gradients = vmap(of_one, (None, 0, 0), randomness="different")(
        weights, *model.to_device((inputs, targets))
    )
    return [gradients[name] for name in weights]
