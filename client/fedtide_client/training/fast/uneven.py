"""Lines up the steps of clients that differ in their number of steps and in the size of their last batch."""

from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler, stacked_minibatches
from fedtide_client.data.datasets import Batch
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.tracer import RecordedCalls, Value
from fedtide_proto.messages.training import LocalWork

_BY_ROW = operations.POINTWISE | operations.RESHAPES | operations.DROPOUTS | {"linear", "layer_norm"}


class Run(NamedTuple):
    """Neighbours in a stack that take a step together."""

    clients: range
    batch: Batch
    sizes: list[int] | None = None
    """If any batch is padded, how many rows of each are real."""


def runs(samplers: Sequence[BatchSampler], work: LocalWork, *, padded: bool) -> Iterator[list[Run]]:
    """The runs of each step. Unless batches may be `padded`, those of a run are of one size."""
    assert work.batch_size != "full"
    if samplers[0].draws_rows(work):
        for batch in stacked_minibatches(samplers, work.steps, work.batch_size):
            yield [Run(range(len(samplers)), batch)]
        return
    for step in zip_longest(*((batch for [(_, batch)] in sampler.steps(work)) for sampler in samplers)):
        found, end = [], 0
        for active, alike in groupby(
            (batch[0].shape[0] if batch else 0 for batch in step), bool if padded else int
        ):
            sizes = list(alike)
            first, end = end, end + len(sizes)
            if active:
                # Each width takes a trace, so there are few of them.
                width = min(work.batch_size, 1 << (max(sizes) - 1).bit_length()) if padded else sizes[0]
                parts = zip(*step[first:end], strict=True)
                inputs, targets = (torch.stack([_pad(own, width) for own in part]) for part in parts)
                found.append(Run(range(first, end), (inputs, targets), sizes if min(sizes) < width else None))
        yield found


def _pad(rows: Tensor, width: int) -> Tensor:
    """Repeat a real row, since a made-up one might give NaN."""
    count, *shape = rows.shape
    return rows if count == width else torch.cat([rows, rows[:1].expand(width - count, *shape)])


def can_pad(trace: RecordedCalls) -> bool:
    """Whether each row's scores depend on that row alone, and the loss can be told to ignore a row."""
    *calls, loss = trace.calls
    inputs, targets = Value(trace.first_result - 2), Value(trace.first_result - 1)
    shapes, count = {inputs: trace.signature[0][0]}, trace.signature[0][0][0]
    for number, call in enumerate(calls, trace.first_result):
        first, *others = call.args
        if (
            not isinstance(first, Value)
            or first not in shapes
            or len(call.shape) < 2
            or call.shape[0] != count
        ):
            return False
        if call.name == "add":
            apart = all(isinstance(other, Value) and shapes.get(other) == shapes[first] for other in others)
        elif call.name == "log_softmax":
            apart = call.kwargs.get("dim") in (1, -1)
        else:
            whole = call.name == "layer_norm" and len(others[0]) == len(call.shape)
            of_the_model = all(value.number < inputs.number for value in call.inputs()[1:])
            apart = call.name in _BY_ROW and of_the_model and not whole
        if not apart:
            return False
        shapes[Value(number)] = call.shape
    by_label = loss.name in ("cross_entropy", "nll_loss") and trace.signature[1] == ((count,), torch.int64)
    return by_label and loss.args[1] == targets and loss.args[0] in shapes
