"""Trains a block of clients at once: every tensor of a trace gains a first axis for the client.

A small model spends its time on the overhead of each torch call, which the block pays only once.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import repeat
from math import prod
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from fedtide_client.data.batches import move
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import ROLES, LocalModel
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.mlp import find_mlp_layers, is_mean_cross_entropy, mlp_gradients
from fedtide_client.training.fast.products import fast_products, gains_from_products
from fedtide_client.training.fast.tracer import (
    Call,
    RecordedCalls,
    Signature,
    Untraceable,
    Value,
    trace_model,
)
from fedtide_client.training.fast.uneven import Run, can_pad, runs
from fedtide_client.training.optimizer import FactoredGradient, LocalOptimizer
from fedtide_client.training.reference import Assignment, Engine
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState, Role

BLOCK_VALUES = {"cpu": 2**21, "cuda": 2**26}
"""How many parameters and activations a block may hold. On a CPU, about what stays in cache."""

Draws = list[tuple[torch.Generator, int | None]]
"""For each client, the source of its dropout, and its real rows if it has padding."""


class StackedEngine(Engine):
    """Clients may differ in their number of steps. It is fastest if those with most come first."""

    name = "stacked"

    def __init__(self, model: LocalModel, signature: Signature, *, stack: bool) -> None:
        """It raises if the model cannot be traced. `block_size` is 0 if another engine would be faster."""
        self._signature, self._trace_for = signature, cache(partial(trace_model, model))
        trace = self._trace_for(signature)
        self._draws = not operations.DROPOUTS.isdisjoint(call.name for call in trace.calls)
        most, self._pads = _max_block_size(model, trace), False
        with Attempt():  # The model may treat a smaller batch in another way.
            one_row = tuple((torch.Size([1, *shape[1:]]), dtype) for shape, dtype in signature)
            self._pads = (
                can_pad(trace) and self._trace_for(one_row).but_for_shapes() == trace.but_for_shapes()
            )
        # The hand-written gradient raises on ignored labels. CUDA cannot recover from that.
        by_hand = self._pads and model.device.type == "cpu"
        self._layers = find_mlp_layers(trace, len(model.parameters)) if by_hand else None
        if self._layers:
            # An MLP is faster even in a stack of one, whose bits cannot depend on any other client.
            self.block_size = max(1, most) if stack else 1
        else:
            self.block_size = most if stack and most > 1 else 0
        self._gains = cache(partial(gains_from_products, model))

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
        generators = [
            torch.Generator().manual_seed(sampler.seed_for("training")) for sampler in samplers if self._draws
        ]
        totals, steps = x.new_zeros(count), np.zeros(count, int)
        stacks = {range(count): (optimizer, parameters, [*float_buffers, *int_buffers])}
        for number, step in enumerate(runs(samplers, work, padded=self._pads)):
            earlier, stacks = stacks, {}
            for run in step:
                rows = slice(run.clients.start, run.clients.stop)
                part, weights, buffers = stacks[run.clients] = earlier.get(run.clients) or (
                    optimizer.part(rows, number),
                    [parameter.detach()[rows] for parameter in parameters],
                    [buffer[rows] for buffer in (*float_buffers, *int_buffers)],
                )
                if number:
                    part.write(weights)
                with fast_products(self._gains(run.batch[0].shape[:2].numel())):
                    loss, gradients = self._step(model, weights, buffers, run, generators[rows])
                    part.step(gradients)
                totals[rows].add_(loss)
                steps[rows] += 1

        # Copies, or one remembered update would keep its whole block in memory.
        deltas = [delta.clone() for delta in optimizer.delta.cpu()]
        floats, ints = _flatten(float_buffers, count, layout.dtype), _flatten(int_buffers, count, torch.int64)
        updates = []
        for n, (sampler, total, taken) in enumerate(
            zip(samplers, totals.tolist(), steps.tolist(), strict=True)
        ):
            report = sampler.examples.count, float(total) / int(taken), int(taken)
            updates.append(
                Update(deltas[n], floats[n], ints[n], *report, {}, work.epochs and sampler.epoch_steps(work))
            )
        return updates

    def _step(
        self,
        model: LocalModel,
        weights: list[Tensor],
        buffers: list[Tensor],
        run: Run,
        generators: list[torch.Generator],
    ) -> tuple[Tensor, Sequence[Tensor | FactoredGradient | None]]:
        inputs, targets = model.to_device(run.batch)
        signature = tuple((part.shape[1:], part.dtype) for part in (inputs, targets))
        if any(own[0][1:] != usual[0][1:] for own, usual in zip(signature, self._signature, strict=True)):
            raise Untraceable("the examples differ in shape")
        if self._layers:
            return mlp_gradients(self._layers, weights, inputs, targets, run.sizes)
        trace = self._trace_for(signature)
        if run.sizes:
            padding = torch.arange(targets.shape[1]) >= torch.tensor(run.sizes)[:, None]
            targets = targets.masked_fill(
                move(padding, model.device, None), trace.calls[-1].kwargs["ignore_index"]
            )
        draws = list(zip(generators, run.sizes or repeat(None), strict=False))
        return _autograd(trace, weights, [*buffers, inputs, targets], draws)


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
    draws: Draws,
) -> tuple[Tensor, Sequence[Tensor | FactoredGradient | None]]:
    """Compute each client's loss and gradients by running the trace on the whole stack."""
    values = [parameter.requires_grad_() for parameter in parameters] + other_inputs
    # A linear layer's weight gets its gradient as two factors, for which autograd stops at the result.
    ends: list[Any] = list(parameters)
    rights: dict[int, Tensor] = {}
    for call in trace.calls:
        if call.name == "linear" and _takes_own_weight(call):
            rows, weight, bias = call.bind(values)[0]
            rows = rows.reshape(len(rows), -1, rows.shape[-1])
            # W xᵀ and not x Wᵀ: the weight's gradient then comes out in the weight's own layout.
            result = weight @ rows.mT if bias is None else torch.baddbmm(bias[..., None], weight, rows.mT)
            if (number := call.args[1].number) < len(parameters) and trace.uses[number] == 1:
                ends[number], rights[number] = get_gradient_edge(result), rows.detach()
            values.append(torch.reshape(result.mT, (len(rows), *call.shape)))
        else:
            values.append(_run_call(call, values, draws))
    # No client's loss depends on another's parameters, so the sum has each one's gradient.
    gradients: list[Any] = [*torch.autograd.grad(values[-1].sum(), ends, allow_unused=True)]
    for number, right in rights.items():
        gradients[number] = None if gradients[number] is None else FactoredGradient(gradients[number], right)
    return values[-1].detach().flatten(), gradients


def _takes_own_weight(call: Call) -> bool:
    return [type(arg) for arg in call.args] in ([Value, Value, Value], [Value, Value, NoneType])


def _run_call(call: Call, values: list[Tensor], draws: Draws) -> Tensor:
    """Run one call for every client. The most common calls are written out, which is faster than vmap."""
    args, kwargs = call.bind(values)
    first, stacked = args[0], [isinstance(arg, Value) for arg in call.args]
    if call.name in operations.POINTWISE:
        return call.function(*args, **kwargs)
    if call.name in operations.RESHAPES:
        return torch.reshape(first, (len(first), *call.shape))
    if call.name in operations.DROPOUTS:
        if not kwargs["training"] or not kwargs["p"]:
            return torch.clone(first)
        # Each client's factors are those that torch's own dropout would draw.
        kept, shape = 1 - kwargs["p"], first.shape if call.name == "dropout" else (*first.shape[:3], 1, 1)
        masks = first.new_zeros(shape)
        for mask, (generator, size) in zip(masks, draws, strict=True):
            mask[:size].bernoulli_(kept, generator=generator)
        return torch.mul(first, masks.div_(kept))
    if call.name == "layer_norm" and (len(args[1]), len(call.shape), len(call.inputs())) == (1, 2, 3):
        normal = F.layer_norm(first, args[1], eps=kwargs["eps"])
        return torch.addcmul(kwargs["bias"][:, None], normal, kwargs["weight"][:, None])
    if is_mean_cross_entropy(call) and stacked == [True, True] and (first.ndim, args[1].ndim) == (3, 2):
        losses = call.function(first.mT, args[1], **kwargs | {"reduction": "none"})
        return losses.sum(1).div((args[1] != kwargs["ignore_index"]).sum(1))
    numbers = [value.number for value in call.inputs()]

    def for_one_client(*tensors: Tensor) -> Tensor:
        args, kwargs = call.bind(dict(zip(numbers, tensors, strict=True)))
        return call.function(*args, **kwargs)

    mapped: Tensor = torch.vmap(for_one_client)(*(values[number] for number in numbers))
    return mapped
