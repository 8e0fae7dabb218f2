"""DP-SGD (Abadi et al., 2016): Poisson batches, a clipped gradient for each example, and noise on their sum.

Each example goes through `collate`, `augment`, the model and the loss as a batch of its own. Opacus's hooks
would take the whole batch at once, and any of the four could then let one example change the others'
gradients, as mixup or a class-weighted mean does.
"""

import logging
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedtide_client.privacy.account import Account, Turn, noise_multiplier
from fedtide_client.training.batches import CHUNK_SIZE, BatchSampler
from fedtide_client.training.datasets import Batch, Rows
from fedtide_client.training.local_model import LocalModel
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.reference import Backward, Client, Engine
from fedtide_client.training.seeding import seeded
from fedtide_proto import secret_randomness
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

log = logging.getLogger("fedtide")

_VALUES_AT_ONCE = 2**24
"""The most values of per-example gradients that are computed at once."""


class DpSgd(Engine):
    """Trains with DP-SGD. The update depends on noisy gradients alone: no loss, and unchanged buffers."""

    name = "dp-sgd"

    def __init__(self, terms: Terms, budgets: Sequence[Terms], account_of: Callable[[str], Account]) -> None:
        """The server's `terms` decide the noise, and a turn must fit within each of `budgets`."""
        self._terms = terms
        self._budgets = budgets
        self._account_of = account_of
        self._vectorised = True

    @torch.no_grad()
    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Client]
    ) -> list[Update]:
        [(sampler, shift)] = clients
        count, turn = sampler.examples.count, self.turn_for(work, sampler.examples.count)
        self._account_of(sampler.client).charge(turn, self._budgets)
        x = state.parameters.to(model.device)
        optimizer = LocalOptimizer(model.layout, work, x, shift)
        for _ in range(turn.steps):
            rows = np.flatnonzero(secret_randomness.uniform(count).numpy() < turn.sample_rate)
            total = secret_randomness.normal(len(x), turn.noise_multiplier * self._terms.clip)
            here = state._replace(parameters=x + optimizer.delta)
            # Under a known seed, one example would shift the dropout and augmentation of those after it.
            with seeded(secrets.randbits(63), model.device):
                for gradients in self._gradients(model, here, sampler, rows):
                    total += _clipped_sum(gradients, self._terms.clip).cpu()
            mean = total.div_(turn.sample_rate * count).to(x)
            optimizer.step([part for _, part in model.layout.views(mean, "parameters")])
        return [Update(optimizer.delta.cpu(), state.float_buffers, state.int_buffers, count, 0.0, turn.steps)]

    def turn_for(self, work: LocalWork, count: int) -> Turn:
        size = count if work.batch_size == "full" else min(count, work.batch_size * work.accumulate)
        steps = math.ceil(work.epochs * count / size) if work.epochs else work.steps
        terms = self._terms
        noise = noise_multiplier(terms.epsilon, terms.delta, size / count, steps * terms.turns)
        return Turn(noise, size / count, steps)

    def _gradients(
        self, model: LocalModel, state: ModelState, sampler: BatchSampler, rows: Rows
    ) -> Iterator[list[Tensor]]:
        """For some examples at a time, each parameter's gradients with a first axis for the example.

        An example that raises is left out, because an error would tell that it was in the batch.
        """
        at_once = max(1, min(CHUNK_SIZE, _VALUES_AT_ONCE // len(state.parameters)))
        for start in range(0, len(rows), at_once):
            batches = _read_singly(sampler, rows[start : start + at_once])
            if batches and self._vectorised and model.is_plain:
                try:
                    together = _vectorised_gradients(model, state, batches)
                except Exception:
                    log.debug("vmap failed, so DP-SGD takes one example at a time", exc_info=True)
                    self._vectorised = False
                else:
                    yield together
                    continue
            for batch in batches:
                try:
                    yield [gradient[None] for gradient in single_gradient(model, state, batch)]
                except Exception as error:
                    _warn_of_skipping(type(error).__name__)


def single_gradient(model: LocalModel, state: ModelState, batch: Batch) -> list[Tensor]:
    """The model is loaded anew, so that nothing that the last example left in it can act on this one."""
    model.load(state, training=True)
    _, gradients = Backward(model).of_step(model.objective, [(1.0, batch)])
    return [
        torch.zeros_like(weight) if gradient is None else gradient
        for weight, gradient in zip(model.weights(), gradients, strict=True)
    ]


class _Objective(nn.Module):
    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self.module, self._objective = model.module, model.objective

    def forward(self, inputs: Any, targets: Any) -> Tensor:
        return self._objective(inputs, targets).view(())


def _vectorised_gradients(model: LocalModel, state: ModelState, batches: Sequence[Batch]) -> list[Tensor]:
    model.load(state, training=True)
    objective, specs = _Objective(model), model.layout.having("parameters")
    weights = {f"module.{spec.names[0]}": p.detach() for spec, p in zip(specs, model.parameters, strict=True)}
    inputs, targets = (torch.stack(parts) for parts in zip(*batches, strict=True))
    of_one = grad(lambda weights, *batch: functional_call(objective, weights, batch))
    gradients = vmap(of_one, (None, 0, 0), randomness="different")(
        weights, *model.to_device((inputs, targets))
    )
    return [gradients[name] for name in weights]


def _clipped_sum(gradients: Sequence[Tensor], clip: float) -> Tensor:
    """An example whose gradient is not finite counts as zero."""
    rows = [
        part.reshape(len(part), -1).to(torch.promote_types(part.dtype, torch.float32)) for part in gradients
    ]
    norms = torch.stack([part.square().sum(1) for part in rows]).sum(0).sqrt()
    if not (finite := norms.isfinite()).all():
        rows, norms = [part[finite] for part in rows], norms[finite]
    # The first constant is for rounding, and the second for values whose squares are too small to hold.
    scales = (clip / (norms * (1 + 1e-5) + 1e-12)).clamp(max=1)
    return torch.cat([scales.to(part.dtype) @ part for part in rows])


def _read_singly(sampler: BatchSampler, rows: Rows) -> list[Batch]:
    try:
        return list(replace(sampler, seed=secrets.randbits(63)).read_all(list(rows[:, None]), ""))
    except Exception as error:
        if len(rows) > 1:
            return [batch for row in rows[:, None] for batch in _read_singly(sampler, row)]
        _warn_of_skipping(type(error).__name__)
        return []


@cache
def _warn_of_skipping(error: str) -> None:
    log.warning("DP-SGD leaves out examples that raise %s. Run without [privacy] to see where.", error)
