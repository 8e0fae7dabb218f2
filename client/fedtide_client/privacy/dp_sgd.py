"""DP-SGD (Abadi et al., 2016): Poisson batches, each example's gradient clipped, and noise on their sum."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler
from fedtide_client.errors import DeviceError, describe, is_machine_failure, stopping_if_lost
from fedtide_client.model.inspection import independence
from fedtide_client.model.inspection.finding import warn_once
from fedtide_client.model.local_model import LocalModel
from fedtide_client.model.task_state import Snapshot
from fedtide_client.privacy.account import Account, Turn
from fedtide_client.privacy.accountant import noise_multiplier
from fedtide_client.privacy.buffers import check_buffers
from fedtide_client.privacy.example_gradients import (
    ExampleGradients,
    Form,
    Gradients,
    can_stack,
    single_gradient,
)
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.reference import Assignment, Engine
from fedtide_proto import secret_randomness
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

log = logging.getLogger("fedtide")

_CHECKED_ROWS = 128


@contextmanager
def _stopping_if_the_machine_fails() -> Iterator[None]:
    """Such a failure is not an example's, and each new try would spend a turn."""
    outer = sys.exception()
    try:
        yield
    except Exception as error:
        if isinstance(error, DeviceError) or not is_machine_failure(error, outer):
            raise
        raise InputError(
            f"DP-SGD ran out of memory or its device failed, so this site stops. {describe(error)}. With "
            'local.engine = "single" it needs less memory.'
        ) from error


class DpSgd(Engine):
    """Trains with DP-SGD. The update depends on noisy gradients alone: no loss, and unchanged buffers."""

    name = "dp-sgd"

    def __init__(
        self,
        terms: Terms,
        budgets: Sequence[Terms],
        account_of: Callable[[str], Account],
        *,
        may_stack: bool = True,
    ) -> None:
        """The server's `terms` decide the noise, and a turn must fit within each of `budgets`."""
        self._terms = terms
        self._budgets = budgets
        self._account_of = account_of
        self._may_stack = may_stack
        self._stacks: dict[Form, bool] = {}
        self._built: ModelState | None = None

    @_stopping_if_the_machine_fails()
    def check(self, model: LocalModel, sampler: BatchSampler) -> None:
        """Refuse a client that DP-SGD cannot train, or cannot protect."""
        with stopping_if_lost(model.device, f"Trying DP-SGD on client {sampler.client}"):
            self._check(model, sampler)

    def _check(self, model: LocalModel, sampler: BatchSampler) -> None:
        state, examples = self._built_state(model), self._gradients_for(model, sampler)
        independence.of_data_set(sampler).accept()
        _check_rows(examples, state, sampler)
        independence.of_gradients(
            model, sampler, examples.snapshot, partial(single_gradient, model, state)
        ).accept()
        check_buffers(model.layout, state, model.state())
        model.load(state, training=False)
        independence.of_losses(model, sampler, examples.snapshot).accept()
        examples.snapshot.check()

    @_stopping_if_the_machine_fails()
    @torch.no_grad()
    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        [(sampler, shift)] = clients
        count, account = sampler.examples.count, self._account_of(sampler.client)
        turn = self._turn_for(work, count, renyi=account.uses_renyi())
        account.charge(turn, self._budgets, self._terms.run, work.round)
        sent, deviation = model.on_device(state), turn.noise_multiplier * self._terms.clip
        optimizer = LocalOptimizer(model.layout, work, x := sent.parameters, shift)
        examples, drawn, finite = self._gradients_for(model, sampler), 0, sent.int_buffers.new_zeros(())
        for _ in range(turn.steps):
            rows = np.flatnonzero(secret_randomness.uniform(count).numpy() < turn.sample_rate)
            with nullcontext() if x.is_cpu or x.is_mps else x.device:  # Apple's GPU has no float64.
                total = secret_randomness.normal(len(x), deviation)
            for gradients in examples.of_rows(sent._replace(parameters=x + optimizer.delta), rows):
                clipped, in_sum = _clipped_sum(gradients, self._terms.clip)
                total += clipped.to(total.device)
                finite += in_sum
            drawn += len(rows)
            mean = secret_randomness.rounded(total, deviation).div_(turn.sample_rate * count).to(x)
            optimizer.step(optimizer.split(mean))
        used = int(finite)
        examples.snapshot.check()
        if used < drawn:
            cause = examples.errors[0].partition(":")[0] if examples.errors else "NaN or infinity"
            warn_once(f"DP-SGD leaves out examples that give {cause}. Run without [privacy] to see where.")
        if used < drawn / 2:  # The data may have gone, and the site would then train on noise alone.
            _check_rows(self._gradients_for(model, sampler), self._built_state(model), sampler)
        return [Update(optimizer.delta.cpu(), state.float_buffers, state.int_buffers, count, 0.0, turn.steps)]

    def _turn_for(self, work: LocalWork, count: int, *, renyi: bool) -> Turn:
        size = count if work.batch_size == "full" else min(count, work.batch_size * work.accumulate)
        steps = work.steps or math.ceil(work.epochs * count / size)
        terms = self._terms
        noise = noise_multiplier(terms.epsilon, terms.delta, size / count, steps * terms.turns, renyi=renyi)
        return Turn(noise, size / count, steps)

    def _built_state(self, model: LocalModel) -> ModelState:
        """The model as the site built it. Trials use this, since a server's could make them fail."""
        self._built = self._built or model.state()
        return self._built

    def _gradients_for(self, model: LocalModel, sampler: BatchSampler) -> ExampleGradients:
        state = self._built_state(model)

        def stacks(form: Form, snapshot: Snapshot) -> bool:
            if form not in self._stacks:
                self._stacks[form] = self._may_stack and can_stack(model, state, form, snapshot)
            return self._stacks[form]

        return ExampleGradients(model, sampler, stacks)


def _check_rows(examples: ExampleGradients, state: ModelState, sampler: BatchSampler) -> None:
    """Refuse data of which DP-SGD would leave out most. A few bad rows must not show by a refusal."""
    rows, call, usable = np.sort(sampler.examples.some_rows(_CHECKED_ROWS)), sampler.examples.call, 0
    for gradients in examples.of_rows(state, rows):
        finite = [part.reshape(len(part), -1).isfinite().all(1) for part in gradients]
        usable += int(torch.stack(finite).all(0).sum())
    found = f"{len(rows) - usable} of the {len(rows)} examples of {call} that were tried"
    cause = f"raise, as with {examples.errors[0]}" if examples.errors else "give NaN or infinity"
    if usable < len(rows) / 2:
        remedy = (
            "The model and the loss must take a batch of one example" if examples.errors else "Check the data"
        )
        raise InputError(f"{found} {cause}, so DP-SGD would learn little but noise. {remedy}.")
    if usable < len(rows):
        log.warning("DP-SGD leaves out bad examples: %s %s.", found, cause)


def _clipped_sum(gradients: Gradients, clip: float) -> tuple[Tensor, Tensor]:
    """Return the sum and the number of examples in it. One whose gradient is not finite is left out."""
    rows, on_cpu = [part.reshape(len(part), -1) for part in gradients], gradients[0].is_cpu
    # A CPU pays for each pass over the values, and a GPU for each call.
    rows = rows if on_cpu else [torch.cat(rows, 1)]
    rows = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in rows]
    norms = torch.stack([part.square().sum(1) for part in rows]).sum(0).sqrt()
    finite = norms.isfinite()
    if not (on_cpu and finite.all()):
        rows = [part.nan_to_num(0, 0, 0) for part in rows]
    # The first constant is for rounding, and the second for values whose squares are too small to hold.
    scales = (clip / (norms * (1 + 1e-5) + 1e-12)).clamp(max=1).where(finite, 0)
    # Not a product of matrices, which a GPU may round to TF32, beyond that margin.
    return torch.cat([torch.mv(part.T, scales.to(part.dtype)) for part in rows]), finite.sum()
