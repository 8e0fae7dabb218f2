"""Decides whether a full batch may go through the model in chunks, which needs less memory."""

import math
from contextlib import suppress

import torch

from fedtide_client.metrics import memory, pooling
from fedtide_client.metrics.batching import BatchRunner, Footprint
from fedtide_client.metrics.joining import close, map_tensors
from fedtide_client.metrics.whole_set import LOSS, TooLargeError, WholeSet
from fedtide_client.model.arguments import tensors_in
from fedtide_client.model.local_model import LocalModel
from fedtide_client.model.module_state import copied, same
from fedtide_client.training.batches import CHUNK_SIZE, BatchSampler
from fedtide_client.training.datasets import Rows
from fedtide_client.training.reductions import Reductions
from fedtide_proto.model_layout import ModelState


@torch.no_grad()
def chunk_size(model: LocalModel, state: ModelState, sampler: BatchSampler) -> int:
    """Return CHUNK_SIZE if chunks give the same step as one batch, and otherwise the number of examples."""
    runner = BatchRunner(model, sampler)
    # At weights of zero, every example has the same loss and every loss looks like a mean.
    noise = torch.randn(len(state.parameters), generator=torch.Generator().manual_seed(0))
    state = state._replace(parameters=state.parameters + 0.01 * noise)
    model.load(state, training=True)
    before = copied(model.layout.pack(model.read()))
    footprint = runner.footprint()
    if not same(before, model.layout.pack(model.read())):
        cause = "the model keeps state, as BatchNorm does"
    elif _mixes_examples(runner):
        cause = "the model's output for one example depends on the others"
    else:
        # Dropout would hide how a model's own loss depends on the batch.
        model.load(state, training=not model.has_own_loss)
        if _loss_is_a_mean(runner, footprint) and _gradient_is_a_mean(runner):
            return CHUNK_SIZE
        cause = "the loss is not a mean over examples"
    if _bytes_for_one_batch(runner, footprint) > memory.MOST_BYTES:
        raise TooLargeError(
            f"A full batch needs all {runner.count:,} examples of {sampler.examples.call} at once, because "
            f"{cause}. That would take over {memory.MOST_BYTES / 1e9:g} GB. Set local.batch_size to a number."
        )
    return runner.count


def _mixes_examples(runner: BatchRunner) -> bool:
    """Change the other examples of a batch, and compare the outputs for the first and the last."""
    rows = runner.spread(3)
    first = tensors_in(runner.run_one(rows[[0, 1, 2, 2, 2]]).outputs)
    # The same three examples are padded to the same length, but hide a maximum over the batch.
    for others, kept in ([0, 1, 1, 1, 2], [0, 4]), ([0] * 5, [0]), ([2] * 5, [4]):
        second = tensors_in(runner.run_one(rows[others]).outputs)
        if _shapes(runner, rows[others]) == _shapes(runner, rows[[0, 1, 2, 2, 2]]):
            for name, tensor in first.items():
                other = second[name]
                if tensor.shape[:1] == (5,) and not (
                    tensor.shape == other.shape and close(tensor[kept], other[kept])
                ):
                    return True
    return False


def _shapes(runner: BatchRunner, rows: Rows) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(runner.sampler.read(rows, "evaluation")).values()]


def _loss_is_a_mean(runner: BatchRunner, footprint: Footprint) -> bool:
    """Check that the chunks' losses, weighted as training weighs them, give the loss of all examples."""
    with suppress(TooLargeError):
        whole = WholeSet(runner, CHUNK_SIZE, footprint, runner.splitting(CHUNK_SIZE), {})
        batches = whole.batches[LOSS]
        plain = all(batch.denominator is None for batch in batches)
        if plain or all(batch.denominator is not None for batch in batches):
            pooled = pooling.by_rows(batches) if plain else pooling.by_denominators(batches)
            tolerance = runner.model.tolerance / 4
            return pooled is not None and math.isclose(pooled, whole.value(LOSS), rel_tol=tolerance)
    return False


@torch.enable_grad()
def _gradient_is_a_mean(runner: BatchRunner) -> bool:
    """Check the same for the gradient by a sample's outputs, which differs even where those are all alike."""
    rows, (first, _) = runner.sample(CHUNK_SIZE)
    with torch.no_grad():
        batch = runner.run_one(rows)[:2]
    if runner.model.has_own_loss or any(t.shape[:1] != rows.shape for t in tensors_in(batch).values()):
        return True
    outputs = map_tensors(lambda t: t.clone().requires_grad_(t.is_floating_point()), batch[0])
    variables = [tensor for tensor in tensors_in(outputs).values() if tensor.requires_grad]
    with suppress(Exception):  # The loss may need more of a batch than its tensors.
        losses, weights = [], []
        for part in slice(len(first)), slice(len(first), None), slice(None):
            with Reductions() as watcher:
                losses.append(
                    runner.model.loss(*map_tensors(lambda t, part=part: t[part], (outputs, batch[1])))
                )
            denominator = watcher.denominator_of(losses[-1])
            weights.append(len(rows[part]) if denominator is None else denominator)
        pooled = (weights[0] * losses[0] + weights[1] * losses[1]) / (weights[0] + weights[1])
        gradients = (
            torch.autograd.grad(loss, variables, materialize_grads=True) for loss in (pooled, losses[2])
        )
        return all(map(close, *gradients))
    return True


def _bytes_for_one_batch(runner: BatchRunner, footprint: Footprint) -> float:
    """Extrapolate from two sizes of batch, since a loss over all pairs grows with their square."""
    totals = []
    for size in CHUNK_SIZE // 4, CHUNK_SIZE // 2:
        with memory.Allocations() as made:
            runner.run_one(runner.spread(size))
        totals.append(sum(made.sizes))
    estimate = memory.extrapolate(totals[0], totals[1], runner.count / (CHUNK_SIZE // 2))
    return max(footprint.total * runner.count, estimate)
