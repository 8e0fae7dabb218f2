"""Trains a block of clients at once: every tensor of a trace gains a first axis for the client.

A small model spends its time on the overhead of each torch call, which the block pays only once.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby, zip_longest
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedtide_client.data.batches import BatchSampler, stacked_minibatches
from fedtide_client.data.datasets import Batch
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import ROLES, LocalModel
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.mlp import Layer, find_mlp_layers, is_mean_cross_entropy, mlp_gradients
from fedtide_client.training.fast.products import fast_products, gains_from_products
from fedtide_client.training.fast.tracer import (
    Call,
    RecordedCalls,
    Signature,
    Untraceable,
    Value,
    trace_model,
)
from fedtide_client.training.optimizer import FactoredGradient, LocalOptimizer
from fedtide_client.training.reference import Assignment, Engine
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState, Role

BLOCK_VALUES = {"cpu": 2**21, "cuda": 2**26}
"""How many parameters and activations a block may hold. On a CPU, about what stays in cache."""


class StackedEngine(Engine):
    """Clients may differ in their steps. In each, neighbours with batches of one size go together.

    An MLP's smaller batches are padded. Other models get a trace for each size, as they may mix their rows.
    """

    name = "stacked"

    def __init__(self, model: LocalModel, signature: Signature, *, stack: bool) -> None:
        """It raises if the model cannot be traced. `block_size` is 0 if another engine would be faster."""
        self._signature, self._trace_for = signature, cache(partial(trace_model, model))
        self._products, self._layers = gains_from_products(model), self._find_layers(model)
        most = _max_block_size(model, self._trace_for(signature))
        if self._layers:
            # An MLP is faster even in a stack of one, whose bits cannot depend on any other client.
            self.block_size = max(1, most) if stack else 1
        else:
            self.block_size = most if stack and most > 1 else 0

    def _find_layers(self, model: LocalModel) -> list[Layer] | None:
        # The hand-written gradient raises on ignored labels. CUDA cannot recover from that.
        if model.device.type != "cpu":
            return None
        count = len(model.parameters)
        if layers := find_mlp_layers(self._trace_for(self._signature), count):
            with Attempt():
                one_row = tuple((torch.Size([1, *shape[1:]]), dtype) for shape, dtype in self._signature)
                return layers if find_mlp_layers(self._trace_for(one_row), count) == layers else None
        return None

    @torch.no_grad()
    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        count, layout, device = len(clients), model.layout, model.device

        def copies(role: Role) -> list[Tensor]:
            views = layout.views(getattr(state, role), role)
            return [torch.empty(count, *s.shape, dtype=s.dtype, device=device).copy_(v) for s, v in views]

        parameters, float_buffers, int_buffers = map(copies, ROLES)
        samplers = [sampler for sampler, _ in clients]
        shifts = [shift for _, shift in clients if shift is not None]
        x = state.parameters.to(device)
        optimizer = LocalOptimizer(layout, work, x, torch.stack(shifts) if shifts else None, stack=(count,))
        generators = [torch.Generator().manual_seed(sampler.seed_for("training")) for sampler in samplers]
        totals, steps = x.new_zeros(count), np.zeros(count, int)
        stacks = {range(count): (optimizer, parameters, [*float_buffers, *int_buffers])}
        for number, runs in enumerate(_runs(samplers, work, padded=bool(self._layers))):
            earlier, stacks = stacks, {}
            for run, batch, sizes in runs:
                rows = slice(run.start, run.stop)
                part, weights, buffers = stacks[run] = earlier.get(run) or (
                    optimizer.part(rows, number),
                    [parameter.detach()[rows] for parameter in parameters],
                    [buffer[rows] for buffer in (*float_buffers, *int_buffers)],
                )
                if number:
                    part.write(weights)
                with fast_products(self._products):
                    loss, gradients = self._step(
                        weights, buffers, model.to_device(batch), sizes, generators[rows]
                    )
                    part.step(gradients)
                totals[rows].add_(loss)
                steps[rows] += 1

        # Copies, or one remembered update would keep its whole block in memory.
        deltas = map(torch.clone, optimizer.delta.cpu())
        floats, ints = _flatten(float_buffers, count, layout.dtype), _flatten(int_buffers, count, torch.int64)
        reports = [
            (sampler.examples.count, total / taken, taken, dict[str, float](), sampler.epoch_steps(work))
            for sampler, total, taken in zip(samplers, totals.tolist(), steps.tolist(), strict=True)
        ]
        tensors = zip(deltas, floats, ints, strict=True)
        return [Update(*own, *report) for own, report in zip(tensors, reports, strict=True)]

    def _step(
        self,
        weights: list[Tensor],
        buffers: list[Tensor],
        batch: Batch,
        sizes: list[int] | None,
        generators: list[torch.Generator],
    ) -> tuple[Tensor, Sequence[Tensor | FactoredGradient | None]]:
        signature = tuple((part.shape[1:], part.dtype) for part in batch)
        if any(own[0][1:] != usual[0][1:] for own, usual in zip(signature, self._signature, strict=True)):
            raise Untraceable("the examples differ in shape")
        if self._layers:
            return mlp_gradients(self._layers, weights, *batch, sizes)
        return _autograd(self._trace_for(signature), weights, [*buffers, *batch], generators)


def _runs(
    samplers: Sequence[BatchSampler], work: LocalWork, *, padded: bool
) -> Iterator[list[tuple[range, Batch, list[int] | None]]]:
    """For each step, the runs of clients that go together, their stacked batches, and any unequal sizes."""
    if samplers[0].draws_rows(work):
        assert work.batch_size != "full"
        for batch in stacked_minibatches(samplers, work.steps, work.batch_size):
            yield [(range(len(samplers)), batch, None)]
        return
    for step in zip_longest(*((batch for [(_, batch)] in sampler.steps(work)) for sampler in samplers)):
        sizes, runs, end = [batch[0].shape[0] if batch else 0 for batch in step], [], 0
        for active, alike in groupby(sizes, bool if padded else int):
            own = list(alike)
            first, end = end, end + len(own)
            if active:
                equal, parts = min(own) == max(own), zip(*step[first:end], strict=True)
                inputs, targets = (
                    torch.stack(part) if equal else pad_sequence([*part], True) for part in parts
                )
                runs.append((range(first, end), (inputs, targets), None if equal else own))
        yield runs


def _max_block_size(model: LocalModel, trace: RecordedCalls) -> int:
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters)
    if hooked or not all(call.inputs() for call in trace.calls):
        raise Untraceable("it has gradient hooks, or a call on constants alone")
    activations = sum(prod(call.shape) for call in trace.calls)
    return BLOCK_VALUES.get(model.device.type, 0) // (model.layout.size("parameters") + activations)


def _flatten(buffers: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    rows = [buffer.view(count, -1).to("cpu", dtype) for buffer in buffers]
    return torch.cat([torch.empty(count, 0, dtype=dtype), *rows], dim=1)


@torch.enable_grad()
def _autograd(
    trace: RecordedCalls,
    parameters: list[Tensor],
    other_inputs: list[Tensor],
    generators: list[torch.Generator],
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Compute each client's loss and gradients by running the trace on the whole stack."""
    values = [parameter.requires_grad_() for parameter in parameters] + other_inputs
    for call in trace.calls:
        values.append(_run_call(call, values, generators))
    # No client's loss depends on another's parameters, so the sum has each one's gradient.
    gradients = torch.autograd.grad(values[-1].sum(), parameters, allow_unused=True)
    return values[-1].detach().flatten(), gradients


def _run_call(call: Call, values: list[Tensor], generators: list[torch.Generator]) -> Tensor:
    """Run one call for every client. The most common calls are written out, which is faster than vmap."""
    args, kwargs = call.bind(values)
    first, stacked = args[0], [isinstance(arg, Value) for arg in call.args]
    if call.name in operations.POINTWISE:
        return call.function(*args, **kwargs)
    if call.name in operations.RESHAPES:
        return torch.reshape(first, (len(first), *call.shape))
    if call.name in operations.DROPOUTS:
        masks = [operations.dropout_mask(call.name, first[0], kwargs, generator) for generator in generators]
        return torch.mul(first, torch.stack(masks) if masks[0].ndim else 1)
    if call.name == "linear" and len(args) == 3 and stacked == [True, True, args[2] is not None]:
        # W xᵀ and not x Wᵀ: the weight's gradient then comes out in the weight's own layout.
        columns, weight, bias = first.reshape(len(first), -1, first.shape[-1]).mT, args[1], args[2]
        result = weight @ columns if bias is None else torch.baddbmm(bias[..., None], weight, columns)
        return torch.reshape(result.mT, (len(first), *call.shape))
    if is_mean_cross_entropy(call) and stacked == [True, True] and (first.ndim, args[1].ndim) == (3, 2):
        losses = call.function(first.mT, args[1], **kwargs | {"reduction": "none"})
        return losses.sum(1).div((args[1] != kwargs["ignore_index"]).sum(1))
    numbers = [value.number for value in call.inputs()]

    def for_one_client(*tensors: Tensor) -> Tensor:
        args, kwargs = call.bind(dict(zip(numbers, tensors, strict=True)))
        return call.function(*args, **kwargs)

    mapped: Tensor = torch.vmap(for_one_client)(*(values[number] for number in numbers))
    return mapped
