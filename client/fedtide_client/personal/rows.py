"""Runs a model on parts of a data set that are independent of each other, from which its error follows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler, Examples, chunks
from fedtide_client.data.datasets import Rows
from fedtide_client.model.arguments import scores
from fedtide_client.model.inspection.pooling import BatchValue, measure
from fedtide_client.model.inspection.runner import BatchRunner
from fedtide_client.model.local_model import LocalModel
from fedtide_proto.intervals import Floats
from fedtide_proto.model_layout import ModelState

PARTS = 50
"""With more parts, an interval would be only 2% narrower."""
_MOST_SCORES = 2**24


class Outcome(NamedTuple):
    losses: Floats
    weights: Floats
    """For each part: its rows, or whatever else its loss is a mean over."""
    scores: tuple[Tensor, Tensor] | None
    """The outputs and targets of all parts in turn, if they are a few numbers for each row."""


def groups_of(examples: Examples) -> Rows:
    """Numbers from 0 that are equal for rows which belong together, as those of one patient do."""
    rows, groups = np.arange(examples.count), getattr(examples.source, "groups", None)
    if not isinstance(groups, np.ndarray) or groups.shape != (len(examples.source),):
        return rows
    return np.unique(groups[examples.source_rows(rows)], return_inverse=True)[1]


def deal(examples: Examples, rows: Rows, most: int) -> list[Rows]:
    """Deal rows into parts at random, the same each time. A group stays whole."""
    groups = np.unique(groups_of(examples)[rows], return_inverse=True)[1]
    parts = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % most
    return np.split(rows[np.argsort(parts, kind="stable")], np.bincount(parts).cumsum()[:-1])


@torch.no_grad()
def run_parts(
    model: LocalModel, state: ModelState, sampler: BatchSampler, parts: list[Rows], size: int
) -> Outcome:
    """At most `size` rows go through the model at once."""
    model.load(state, training=False)
    runner, rows = BatchRunner(model, sampler), np.concatenate(parts)
    kept = _scores(runner, rows, size)
    if kept and not model.has_own_loss and isinstance(kept[2], Tensor):
        pairs = zip(*(tensor.split(list(map(len, parts))) for tensor in kept[:2]), strict=True)
        values = [[measure(model.loss, outputs, targets, len(targets))] for outputs, targets in pairs]
    else:
        values = [[output.loss for output in runner.run(chunks(part, size))] for part in parts]
    losses, weights = np.array(list(map(_pooled, values))).T
    return Outcome(losses, weights, kept[:2] if kept else None)


def _scores(runner: BatchRunner, rows: Rows, size: int) -> tuple[Tensor, Tensor, Any] | None:
    """The last item is what the model itself returned for one batch."""
    batches: list[tuple[Tensor, Tensor]] = []
    for outputs, targets, loss in runner.run(chunks(rows, size)):
        batch = scores(outputs), targets
        for own, first in zip(batch, batches[0] if batches else batch, strict=True):
            if not (isinstance(own, Tensor) and own.ndim in (1, 2) and len(own) == loss.rows):
                return None
            if own.shape[1:] != first.shape[1:] or own[0].numel() * len(rows) > _MOST_SCORES:
                return None
        batches.append((batch[0].clone(), targets))  # A view would keep a larger tensor alive.
    return torch.cat([own for own, _ in batches]), torch.cat([own for _, own in batches]), outputs


def _pooled(batches: list[BatchValue]) -> tuple[float, float]:
    weights = [batch.rows if batch.denominator is None else batch.denominator for batch in batches]
    total = sum(batch.value * weight for batch, weight in zip(batches, weights, strict=True) if weight)
    return total / (sum(weights) or 1), sum(weights)
