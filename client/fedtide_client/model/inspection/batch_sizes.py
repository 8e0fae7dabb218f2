"""Decides how many examples go through the model at once, where that must not change the result."""

import math
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter

import torch
from torch.utils.data import DataLoader

from fedtide_client.data.batches import CHUNK_SIZE
from fedtide_client.data.nested import map_tensors, tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.inspection import memory, pooling
from fedtide_client.model.inspection.finding import Finding
from fedtide_client.model.inspection.joining import close, shapes
from fedtide_client.model.inspection.runner import Batching, BatchRunner
from fedtide_client.model.inspection.trial import nudge
from fedtide_client.model.inspection.watchers import Reductions
from fedtide_client.model.inspection.whole_set import LOSS, SMALL_BYTES, TooLargeError, WholeSet
from fedtide_client.model.restoring import same
from fedtide_client.seeding import seeded
from fedtide_proto.model_layout import ModelState

BATCH_BYTES = 2**24
"""The size that the largest tensor of an evaluation's batch should stay within."""


def for_evaluation(runner: BatchRunner, chosen: int | None, of_training: int) -> Finding[Batching]:
    """Try a model in eval mode. `chosen` is the user's batch size, if there is one."""
    model, data, largest = runner.model, runner.sampler.examples.data, max(runner.example_bytes())
    size = CHUNK_SIZE // 4 if model.is_convolutional else CHUNK_SIZE
    if size * largest > BATCH_BYTES:
        size = min(max(2, int(BATCH_BYTES / largest)) if model.device.type == "cpu" else size, of_training)
    size = chosen or (data.batch_size if isinstance(data, DataLoader) else None) or size
    if runner.has_separate_loss:
        return Finding(Batching(min(size, chosen or of_training), averaged=True))
    batching = runner.try_splitting(size, largest) if runner.count > size else Batching(size)
    mixes_examples = batching.joinable and not batching.equal and not batching.random
    return Finding(
        Batching(runner.count) if mixes_examples and runner.count * largest <= SMALL_BYTES else batching
    )


@torch.no_grad()
def for_full_batch(runner: BatchRunner, read_state: Callable[[], ModelState]) -> Finding[int]:
    """Try a model in train mode. The size is CHUNK_SIZE only if chunks give the step of one batch."""
    model = runner.model
    with seeded(0, model.device):
        nudge(model.module)  # At weights of zero, all examples have one loss, and any loss looks like a mean.
    before, example_bytes = read_state(), runner.example_bytes()
    if not same(before, read_state()):
        cause = "the model keeps state, as BatchNorm does"
    elif _mixes_examples(runner):
        cause = "the model's output for one example depends on the others"
    else:
        model.set_mode(training=not model.has_own_loss)  # Dropout would hide how it depends on the batch.
        if _loss_is_a_mean(runner, max(example_bytes)) and _gradient_is_a_mean(runner):
            return Finding(CHUNK_SIZE)
        cause = "the loss is not a mean over examples"
    needed = memory.bytes_needed(
        lambda size: runner.run_one(runner.spread(size)), CHUNK_SIZE // 2, runner.count
    )
    if max(needed, sum(example_bytes) * runner.count) <= memory.MOST_BYTES:
        return Finding(runner.count)
    refusal = TooLargeError(
        f"A full batch needs all {runner.count:,} examples of {runner.sampler.examples.call} at once, "
        f"because {cause}. That would take over {memory.MOST_BYTES / 1e9:g} GB. Set local.batch_size to a "
        "number."
    )
    return Finding(runner.count, refusal)


def _mixes_examples(runner: BatchRunner) -> bool:
    """Change the other examples of a batch, and compare the outputs for the first and the last."""

    def run(places: list[int]) -> tuple[list[torch.Size], list[torch.Tensor]]:
        rows = runner.spread(3)[places]
        return shapes(runner.sampler.read(rows, "evaluation")), tensors_in(runner.run_one(rows).outputs)

    form, first = run([0, 1, 2, 2, 2])
    # The same three examples are padded to the same length, but hide a maximum over the batch.
    for places, kept in ([0, 1, 1, 1, 2], [0, 4]), ([0] * 5, [0]), ([2] * 5, [4]):
        other_form, second = run(places)
        pairs = ((a, b) for a, b in zip(first, second, strict=False) if a.shape[:1] == (5,))
        if other_form == form and not all(a.shape == b.shape and close(a[kept], b[kept]) for a, b in pairs):
            return True
    return False


def _loss_is_a_mean(runner: BatchRunner, example_bytes: float) -> bool:
    """Check that the chunks' losses, weighted as training weighs them, give the loss of all examples."""
    with suppress(TooLargeError):
        whole = WholeSet(runner, runner.try_splitting(CHUNK_SIZE, example_bytes), {})
        batches, tolerance = whole.batches[LOSS], runner.model.tolerance / 4
        alike = len({batch.denominator is None for batch in batches}) == 1
        return alike and math.isclose(pooling.mean(batches), whole.value(LOSS), rel_tol=tolerance)
    return False


def _gradient_is_a_mean(runner: BatchRunner) -> bool:
    """Check the same for the gradient by a sample's outputs, which differs even where those are all alike."""
    rows, (first, _) = runner.sample(CHUNK_SIZE)
    outputs, targets, _ = runner.run_one(rows)
    if runner.model.has_own_loss or any(shape[:1] != rows.shape for shape in shapes((outputs, targets))):
        return True  # These outputs cannot be divided by example, so the loss's value alone decides.
    with Attempt(made_up_on=runner.model.device), torch.enable_grad():
        outputs = map_tensors(lambda t: t.clone().requires_grad_(t.is_floating_point()), outputs)
        losses, weights = [], []
        for part in slice(len(first)), slice(len(first), None), slice(None):
            with Reductions() as watcher:
                losses.append(runner.model.loss(*map_tensors(itemgetter(part), (outputs, targets))))
            denominator = watcher.denominator_of(losses[-1])
            weights.append(len(rows[part]) if denominator is None else denominator)
        pooled = (weights[0] * losses[0] + weights[1] * losses[1]) / (weights[0] + weights[1])
        variables = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
        gradients = (
            torch.autograd.grad(loss, variables, materialize_grads=True) for loss in (pooled, losses[2])
        )
        return all(map(close, *gradients))
    return False
