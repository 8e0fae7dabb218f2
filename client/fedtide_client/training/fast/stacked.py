"""Trains a block of clients at once: every tensor of a trace gains a first axis for the client.

A small model spends its time on the overhead of each torch call, which the block pays only once.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, zip_longest
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler, stacked_minibatches
from fedtide_client.data.datasets import Batch
from fedtide_client.model.local_model import ROLES, LocalModel
from fedtide_client.training.fast import operations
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

BLOCK_VALUES = {"cpu": 2**20, "cuda": 2**26}
"""How many parameters and activations a block may hold. On a CPU, about what stays in cache."""

# Each activation in place, and its derivative as a function of its result.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "relu": (torch.relu_, torch.sign),
    "tanh": (torch.tanh_, lambda y: 1 - y * y),
    "sigmoid": (torch.sigmoid_, lambda y: y * (1 - y)),
}


class Layer(NamedTuple):
    """A linear layer of an MLP. The weight and the bias are positions among the parameters."""

    weight: int
    bias: int
    activation: str | None = None


class Plan(NamedTuple):
    """How to take a step on batches of one signature."""

    trace: RecordedCalls
    layers: list[Layer] | None
    """If the model is an MLP, whose gradient is written by hand. Otherwise autograd runs the trace."""


def plan_step(model: LocalModel, signature: Signature) -> Plan:
    trace = trace_model(model, signature)
    # The hand-written gradient raises on ignored labels. CUDA cannot recover from that.
    return Plan(trace, find_mlp_layers(trace, len(model.parameters)) if model.device.type == "cpu" else None)


class StackedEngine(Engine):
    """Clients may differ in their steps. In each, neighbours with batches of one size go together."""

    name = "stacked"

    def __init__(
        self, model: LocalModel, signature: Signature, plan_for: Callable[[Signature], Plan], block_size: int
    ) -> None:
        self._signature, self._plan_for, self.block_size = signature, plan_for, block_size
        self._products = gains_from_products(model)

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
        for number, runs in enumerate(_runs(samplers, work)):
            earlier, stacks = stacks, {}
            for run, batch in runs:
                rows = slice(run.start, run.stop)
                part, weights, buffers = stacks[run] = earlier.get(run) or (
                    optimizer.part(rows, number),
                    [parameter.detach()[rows] for parameter in parameters],
                    [buffer[rows] for buffer in (*float_buffers, *int_buffers)],
                )
                if number:
                    part.write(weights)
                with fast_products(self._products):
                    loss, gradients = self._step(weights, buffers, model.to_device(batch), generators[rows])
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
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch, generators: list[torch.Generator]
    ) -> tuple[Tensor, Sequence[Tensor | FactoredGradient | None]]:
        signature = tuple((part.shape[1:], part.dtype) for part in batch)
        if any(own[0][1:] != usual[0][1:] for own, usual in zip(signature, self._signature, strict=True)):
            raise Untraceable("the examples differ in shape")
        trace, layers = self._plan_for(signature)
        if layers:
            return _mlp_gradients(layers, weights, *batch)
        return _autograd(trace, weights, [*buffers, *batch], generators)


def _runs(samplers: Sequence[BatchSampler], work: LocalWork) -> Iterator[list[tuple[range, Batch]]]:
    """For each step, the runs of neighbours that have batches of one size, and those batches stacked."""
    if samplers[0].draws_rows(work):
        assert work.batch_size != "full"
        for batch in stacked_minibatches(samplers, work.steps, work.batch_size):
            yield [(range(len(samplers)), batch)]
        return
    for step in zip_longest(*(sampler.steps(work) for sampler in samplers), fillvalue=()):
        runs, end = [], 0
        for _, alike in groupby(
            ([batch for _, batch in own] for own in step), lambda own: own and len(own[0][0])
        ):
            batches = list(alike)
            first, end = end, end + len(batches)
            if batches[0]:
                inputs, targets = map(torch.stack, zip(*(batch for [batch] in batches), strict=True))
                runs.append((range(first, end), (inputs, targets)))
        yield runs


def max_block_size(model: LocalModel, trace: RecordedCalls) -> int:
    """Return how many clients to stack. Below 2, the model is better trained one client at a time."""
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters)
    if hooked or not all(call.inputs() for call in trace.calls):
        return 0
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
    if _is_mean_cross_entropy(call) and stacked == [True, True] and (first.ndim, args[1].ndim) == (3, 2):
        losses = call.function(first.mT, args[1], **kwargs | {"reduction": "none"})
        return losses.sum(1).div((args[1] != kwargs["ignore_index"]).sum(1))
    numbers = [value.number for value in call.inputs()]

    def for_one_client(*tensors: Tensor) -> Tensor:
        args, kwargs = call.bind(dict(zip(numbers, tensors, strict=True)))
        return call.function(*args, **kwargs)

    mapped: Tensor = torch.vmap(for_one_client)(*(values[number] for number in numbers))
    return mapped


def _is_mean_cross_entropy(call: Call) -> bool:
    unweighted = all(call.kwargs.get(key) is None for key in ("weight", "size_average", "reduce"))
    return call.name == "cross_entropy" and unweighted and call.kwargs["reduction"] == "mean"


def find_mlp_layers(trace: RecordedCalls, parameter_count: int) -> list[Layer] | None:
    """Return the layers if the trace is an MLP with a plain cross-entropy that uses each parameter once."""
    *calls, loss = trace.calls
    hidden, targets = Value(trace.first_result - 2), Value(trace.first_result - 1)
    shape, layers = trace.signature[0][0], list[Layer]()
    rows = shape[0]
    for number, call in enumerate(calls, trace.first_result):
        first, *rest = call.args
        if first != hidden:
            return None
        if call.name == "linear" and len(shape) == 2 and list(map(type, rest)) == [Value, Value]:
            layers.append(Layer(rest[0].number, rest[1].number))
        elif call.name in _ACTIVATIONS and layers and not layers[-1].activation:
            layers[-1] = layers[-1]._replace(activation=call.name)
        elif call.name not in operations.RESHAPES:
            return None
        hidden, shape = Value(number), call.shape
        if len(shape) < 2 or shape[0] != rows:
            return None
    # With a negative `ignore_index`, an ignored label raises in `_mlp_gradients` and is not miscounted.
    if not _is_mean_cross_entropy(loss) or loss.kwargs["label_smoothing"] or loss.kwargs["ignore_index"] >= 0:
        return None
    used = sorted(number for layer in layers for number in (layer.weight, layer.bias))
    class_labels = len(shape) == 2 and trace.signature[1] == ((rows,), torch.int64)
    is_mlp = used == list(range(parameter_count)) and class_labels and loss.args == (hidden, targets)
    return layers if is_mlp else None


def _mlp_gradients(
    layers: list[Layer], parameters: list[Tensor], inputs: Tensor, targets: Tensor
) -> tuple[Tensor, list[Tensor | FactoredGradient]]:
    """Compute each client's loss and gradients by hand-written backpropagation."""
    # An example is a column, which suits the products best: (clients, features, examples).
    outputs = [inputs.flatten(2).mT]
    for weight, bias, activation in layers:
        outputs.append(torch.baddbmm(parameters[bias].unsqueeze(2), parameters[weight], outputs[-1]))
        if activation:
            _ACTIVATIONS[activation][0](outputs[-1])
    log_probabilities, labels = outputs[-1].log_softmax(1), targets.unsqueeze(1)
    log_likelihoods = log_probabilities.gather(1, labels)
    error = log_probabilities.exp_().scatter_(1, labels, log_likelihoods.expm1()).div_(targets.shape[1])

    gradients: dict[int, Tensor | FactoredGradient] = {}
    for weight, bias, activation in reversed(layers):
        output = outputs.pop()
        if activation:
            error *= _ACTIVATIONS[activation][1](output)
        gradients[weight], gradients[bias] = FactoredGradient(error, outputs[-1].mT), error.sum(2)
        if len(outputs) > 1:
            error = parameters[weight].mT.bmm(error)
    return log_likelihoods.mean((1, 2)).neg_(), [gradients[number] for number in range(len(gradients))]
