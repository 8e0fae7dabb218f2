"""Trains a block of clients at once: every tensor of a recording gains a first axis for the client.

A small model's time goes on the overhead of each call, which the block then pays only once.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from fedtide_client.training.fast import operations
from fedtide_client.training.fast.perceptron import Perceptron
from fedtide_client.training.fast.tracer import Call, Recording, Unrecordable, Value
from fedtide_client.training.model import LocalModel
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_client.training.sampler import BatchSampler, stacked_minibatches
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

BLOCK = {"cpu": 2**20, "cuda": 2**26}
"""How many parameters and activations a block may hold. On a CPU, about what stays in cache."""


def block_size(replica: LocalModel, recording: Recording) -> int:
    """How many clients to stack. Below 2, the model is better trained a client at a time."""
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in replica.parameters)
    if hooked or not all(call.name in operations.STACKABLE and call.reads() for call in recording.calls):
        return 0
    activations = sum(prod(call.shape) for call in recording.calls)
    return BLOCK[replica.device.type] // (replica.layout.size("parameters") + activations)


@torch.no_grad()
def train_block(
    replica: LocalModel,
    recording: Recording,
    perceptron: Perceptron | None,
    weights: ModelState,
    work: LocalWork,
    turns: Sequence[BatchSampler],
) -> list[Update]:
    """The replica gives shapes, dtypes and the device, and is not changed."""
    assert work.batch_size != "full"
    count, layout = len(turns), replica.layout
    shifts = [turn.shift for turn in turns if turn.shift is not None]
    x = weights.parameters.to(replica.device)
    descent = LocalOptimizer(layout, work, x, torch.stack(shifts) if shifts else None, stack=(count,))
    tensors = [
        tensor.new_empty(count, *tensor.shape).copy_(part)
        for tensor, part in zip(replica.tensors, replica.parts(weights), strict=True)
    ]
    parameters = tensors[: len(replica.parameters)]
    dropping = any(call.name in operations.DROPOUTS for call in recording.calls)
    draws = [torch.Generator().manual_seed(turn.model_seed) for turn in turns] if dropping else []
    losses: list[Tensor] = []
    for batch in stacked_minibatches(turns, work.steps, work.batch_size):
        values = [*tensors, *replica.place(batch)]
        if tuple((part.shape[1:], part.dtype) for part in values[-2:]) != recording.form:
            raise Unrecordable("its batches differ in shape")
        if losses:
            descent.write(parameters)
        loss, gradients = (
            perceptron.differentiate(values)
            if perceptron
            else _differentiate(recording, values, parameters, draws)
        )
        descent.step(gradients)
        losses.append(loss)

    buffers = [tensor.view(count, -1).cpu() for tensor in tensors[len(parameters) :]]
    border = len(layout.having("float_buffers"))
    float_buffers = _join(buffers[:border], count, layout.dtype)
    int_buffers = _join(buffers[border:], count, torch.int64)
    # Copies, or one remembered update would keep its whole block in memory.
    deltas = map(torch.clone, descent.delta.cpu())
    sizes, means = [turn.examples.count for turn in turns], torch.stack(losses).mean(0).tolist()
    return list(map(Update, deltas, float_buffers, int_buffers, sizes, means))


def _join(buffers: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    return torch.cat([torch.empty(count, 0, dtype=dtype), *(buffer.to(dtype) for buffer in buffers)], dim=1)


@torch.enable_grad()
def _differentiate(
    recording: Recording, values: list[Tensor], parameters: list[Tensor], draws: list[torch.Generator]
) -> tuple[Tensor, Sequence[Tensor]]:
    for parameter in parameters:
        parameter.requires_grad_()
    for call in recording.calls:
        values.append(_run(call, values, draws))
    # No client's loss depends on another's parameters, so the sum has each one's gradient.
    gradients = torch.autograd.grad(values[-1].sum(), parameters, materialize_grads=True)
    return values[-1].detach().flatten(), gradients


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
    labelled = stacked == [True, True] and (subject.ndim, args[1].ndim) == (3, 2)
    if call.name == "cross_entropy" and labelled and operations.unweighted_mean(kwargs):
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
