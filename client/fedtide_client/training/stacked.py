"""Trains a block of clients at once: every tensor of a recording gains a first axis for the client.

A small model's time goes on the overhead of each call, which the block then pays only once.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from fedtide_client.training import operations
from fedtide_client.training.recording import Call, Recording, Unrecordable, Value, form_of
from fedtide_client.training.replica import Replica
from fedtide_client.training.rule import Descent
from fedtide_client.training.turn import Turn
from fedtide_proto.layout import Weights
from fedtide_proto.work import LocalWork, Update

BLOCK = {"cpu": 2**20, "cuda": 2**26}
"""How many parameters and activations a block may hold. On a CPU, about what stays in cache."""


def block_size(replica: Replica, recording: Recording) -> int:
    """How many clients to stack. Below 2, the model is better trained a client at a time."""
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in replica.parameters)
    if hooked or not all(call.name in operations.STACKABLE and call.reads() for call in recording.calls):
        return 0
    activations = sum(prod(call.shape) for call in recording.calls)
    return BLOCK[replica.device.type] // (replica.layout.size("parameters") + activations)


@torch.no_grad()
def train_block(
    replica: Replica, recording: Recording, weights: Weights, work: LocalWork, turns: Sequence[Turn]
) -> list[Update]:
    """The replica gives shapes, dtypes and the device, and is not changed."""
    assert work.batch_size != "full"
    count, layout = len(turns), replica.layout
    shifts = [turn.shift for turn in turns if turn.shift is not None]
    x = weights.parameters.to(replica.device)
    descent = Descent(layout, work, x, torch.stack(shifts) if shifts else None, stack=(count,))
    tensors = [
        tensor.new_empty(count, *tensor.shape).copy_(part)
        for tensor, part in zip(replica.tensors, replica.parts(weights), strict=True)
    ]
    parameters = [tensor.requires_grad_() for tensor in tensors[: len(replica.parameters)]]
    dropping = any(call.name in operations.DROPOUTS for call in recording.calls)
    draws = [torch.Generator().manual_seed(turn.model_seed) for turn in turns] if dropping else []
    losses: list[Tensor] = []
    for batches in zip(*(turn.minibatches(work.steps, work.batch_size) for turn in turns), strict=True):
        inputs, targets = (torch.stack(part) for part in zip(*batches, strict=True))
        values = [*tensors, *replica.place((inputs, targets))]
        if form_of(values[-2][0], values[-1][0]) != recording.form:
            raise Unrecordable("its batches differ in shape")
        if losses:
            descent.write(parameters)
        with torch.enable_grad():
            for call in recording.calls:
                values.append(_run(call, values, draws))
            total = values[-1].sum()  # No client's loss depends on another's parameters.
        descent.step(torch.autograd.grad(total, parameters, materialize_grads=True))
        losses.append(values[-1].detach().reshape(count))

    buffers = [tensor.view(count, -1).cpu() for tensor in tensors[len(parameters) :]]
    border = len(layout.having("statistics"))
    statistics = _join(buffers[:border], count, layout.dtype)
    counters = _join(buffers[border:], count, torch.int64)
    means = torch.stack(losses).mean(0).tolist()
    # Copies, or one remembered update would keep its whole block in memory.
    return [
        Update(delta.clone(), statistics[n].clone(), counters[n].clone(), turn.examples.count, means[n])
        for n, (turn, delta) in enumerate(zip(turns, descent.delta.cpu(), strict=True))
    ]


def _join(buffers: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    return torch.cat([torch.empty(count, 0, dtype=dtype), *(buffer.to(dtype) for buffer in buffers)], dim=1)


def _run(call: Call, values: list[Tensor], draws: list[torch.Generator]) -> Tensor:
    """One call for every client. vmap could do them all; the commonest are written out for speed."""
    args, kwargs = call.bind(values)
    subject, stacked = args[0], [isinstance(arg, Value) for arg in call.args]
    if call.name in operations.POINTWISE:
        return call.function(*args, **kwargs)
    if call.name in operations.RESHAPES:
        return torch.reshape(subject, (len(subject), *call.shape))
    if call.name in operations.DROPOUTS:
        masks = [operations.dropout_mask(call.name, subject[0], kwargs, generator) for generator in draws]
        return torch.mul(subject, torch.stack(masks) if masks[0].ndim else 1)
    if call.name == "linear" and len(args) == 3 and stacked == [True, True, args[2] is not None]:
        return _linear(*args).reshape(len(subject), *call.shape)
    if call.name == "cross_entropy" and stacked == [True, True] and _plain_mean(*args, **kwargs):
        losses = call.function(subject.mT, args[1], **kwargs | {"reduction": "none"})
        return losses.sum(1).div((args[1] != kwargs["ignore_index"]).sum(1))
    reads = call.reads()

    def for_one_client(*tensors: Tensor) -> Tensor:
        own = values.copy()
        for value, tensor in zip(reads, tensors, strict=True):
            own[value.number] = tensor
        args, kwargs = call.bind(own)
        return call.function(*args, **kwargs)

    result: Tensor = torch.vmap(for_one_client)(*(values[value.number] for value in reads))
    return result


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # W xᵀ and not x Wᵀ: the weight's gradient then comes out in the weight's own layout.
    columns = inputs.reshape(len(inputs), -1, inputs.shape[-1]).mT
    return (weight @ columns if bias is None else torch.baddbmm(bias[..., None], weight, columns)).mT


def _plain_mean(scores: Tensor, targets: Tensor, **options: Any) -> bool:
    unweighted = all(options[key] is None for key in ("weight", "size_average", "reduce"))
    return unweighted and options["reduction"] == "mean" and (scores.ndim, targets.ndim) == (3, 2)
