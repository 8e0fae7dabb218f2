"""Finds out whether DP-SGD would train a task as written, with each example independent of the others.

The refusals can describe the data, so they are for the site's own log alone.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from hashlib import sha256
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedtide_client.data.batches import BatchSampler
from fedtide_client.data.datasets import Batch, IterableRows, Rows
from fedtide_client.data.nested import leaves, tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.built import BuiltModel
from fedtide_client.model.inspection.finding import Finding
from fedtide_client.model.restoring import copied
from fedtide_client.model.task_state import Snapshot
from fedtide_client.seeding import CPU, seeded
from fedtide_proto.errors import InputError
from fedtide_proto.randomness import derive_seed

_COMPARED_ROWS = 32
_REPEATED_ROWS = 8
_COUNTED_ROWS = 4096
"""Random draws of so many rows repeat some of them, even among a million."""


def of_data_set(sampler: BatchSampler) -> Finding[None]:
    """Refuse a data set that is seen to give a row twice, or to let one row change another."""
    examples = sampler.examples
    source, rows = examples.source, examples.source_rows(np.arange(examples.count))
    is_plain = examples.bulk or type(source) is list
    if len(np.unique(rows)) < len(rows) or (not is_plain and _draws_with_replacement(source, rows)):
        return _refused(
            f"{examples.call} gives some rows more than once, and DP-SGD protects only a row that is given "
            "once. To weigh a row, multiply its loss. To change it at random, use the task's `augment`."
        )
    if is_plain or isinstance(source, IterableRows):
        return Finding(None)
    # A data set may have a random generator of its own, so "random" is no fault.
    if _find_state(lambda row: _digest(source[row]), rows, Snapshot([source]), operator.eq) == "state":
        return _refused(
            f"The data set of {examples.call} keeps state, so one row changes those that are read after it. "
            "Under DP-SGD each example must depend on its own row alone. Remove that state."
        )
    return Finding(None)


def of_gradients(
    model: BuiltModel, sampler: BatchSampler, snapshot: Snapshot, gradient_of: Callable[[Batch], list[Tensor]]
) -> Finding[None]:
    """Refuse code that relies on state between examples, which DP-SGD would reset or cannot reset."""
    reader, rows = _fixed_sample(sampler)
    snapshot.restore()

    def gradient_norm(row: int) -> float:
        gradient = gradient_of(copied(reader.read(np.array([row]), "trial")))
        return float(torch.cat([part.flatten() for part in gradient]).float().norm())

    def close(first: list[Any], second: list[Any]) -> bool:
        return np.allclose(
            np.array(first, float), np.array(second, float), 10 * model.tolerance, equal_nan=True
        )

    if found := _find_state(gradient_norm, rows, snapshot, close, model.device):
        fault = "keeps state" if found == "state" else "has a random generator or other state"
        return _refused(
            f"The task's loss, model, `collate` or `augment` {fault} that lasts from one example to the "
            "next. Under DP-SGD no example may change another's gradient. Remove that state, and take "
            "random numbers from the global generators of torch or NumPy."
        )
    return Finding(None)


@torch.no_grad()
def of_losses(model: BuiltModel, sampler: BatchSampler, snapshot: Snapshot) -> Finding[None]:
    """Refuse a task whose objective is not the mean of its examples' own losses. It needs eval mode."""
    if hasattr(getattr(sampler.examples.data, "sampler", None), "weights"):
        return _refused(
            "DP-SGD draws every example at the same rate, and would ignore the weights of the DataLoader's "
            "sampler. Remove the sampler, and multiply each example's loss by its weight."
        )
    reader, rows = _fixed_sample(replace(sampler, augment=None))

    def loss_of(rows: Rows, label: str = "trial") -> float:
        with Attempt(any_error=True):
            return float(model.objective(*model.to_device(reader.read(rows, label))))
        return math.nan

    with seeded(sampler.seed_for("trial"), model.device):
        whole, singles = loss_of(rows), np.array([loss_of(row) for row in rows[:, None]])
        if not (finite := np.isfinite(singles)).all():  # DP-SGD leaves the others out.
            rows, singles = rows[finite], singles[finite]
            whole = loss_of(rows)
        again = loss_of(rows, "again")
    targets = tensors_in(reader.read(rows, "trial")[1]) if math.isfinite(whole) else []
    snapshot.restore()
    if not len(rows) or whole != again:
        return Finding(
            None,
            untried="In eval mode, a batch's loss is random or cannot be computed, so it was not compared "
            "with its examples' own. DP-SGD trains on the mean of those, in which class weights cancel.",
        )
    slack = 10 * model.tolerance * np.abs(singles).max()
    is_mean_or_sum = any(abs(whole - expected) <= slack for expected in (singles.mean(), singles.sum()))
    # A mean over tokens becomes a mean over sequences, as usual for DP-SGD.
    has_tokens = any(target.numel() > len(rows) for target in targets)
    if is_mean_or_sum or (has_tokens and singles.min() <= whole <= singles.max()):
        return Finding(None)
    return _refused(
        "DP-SGD takes each example's loss on its own, and this loss is not the mean of those, as with "
        "class weights or a loss over pairs. To weigh classes, write "
        '(weights[target] * F.cross_entropy(output, target, reduction="none")).mean().'
    )


def _refused(reason: str) -> Finding[None]:
    return Finding(None, InputError(reason))


def _fixed_sample(sampler: BatchSampler) -> tuple[BatchSampler, Rows]:
    """Some rows, and a sampler that gives the same examples for them although the data set is random."""
    examples, rows = copy(sampler.examples), sampler.examples.some_rows(_COMPARED_ROWS)
    if not examples.bulk:
        wanted = np.sort(examples.source_rows(rows))
        examples.source = dict(
            zip(wanted.tolist(), map(copied, _read(examples.source, wanted, 0)), strict=True)
        )
    return replace(sampler, examples=examples), rows


def _find_state(
    result_of: Callable[[int], Any],
    rows: Rows,
    snapshot: Snapshot,
    agree: Callable[[list[Any], list[Any]], bool],
    device: torch.device = CPU,
) -> Literal["state", "random"] | None:
    """Whether results under a fixed seed depend on `snapshot` being restored, or differ even if it is."""

    def results(rows: list[int], *, restoring: bool) -> list[Any]:
        found = []
        for row in rows:
            found.append(_or_none(result_of, row, row, device))
            if restoring:
                snapshot.restore()
        snapshot.restore()
        return found

    def fault_in(rows: list[int]) -> Literal["state", "random"] | None:
        first = results(rows, restoring=True)
        if not agree(first, results(rows, restoring=True)):
            return "random"
        return None if agree(first, results(rows, restoring=False)) else "state"

    usable = (row for row in rows[:_COMPARED_ROWS].tolist() if results([row], restoring=True) != [None])
    tried = list(islice(usable, _REPEATED_ROWS))  # A row that raises shows nothing.
    return fault_in(tried[::2]) and fault_in(tried[1::2])  # No single row can cause a refusal.


def _draws_with_replacement(source: Any, rows: Rows) -> bool:
    """Rows that are merely equal are as many in each pass. Rows that are drawn twice are not."""
    size = len(rows)
    if not isinstance(source, IterableRows):
        rows, few = rows[:_COUNTED_ROWS], rows[:_REPEATED_ROWS]
        if [*map(_digest, _read(source, few, 0))] == [*map(_digest, _read(source, few, 1))]:
            return False
    first, second = (Counter(map(_digest, _read(source, rows, seed))) for seed in (0, 1))
    repeats = sum(times - 1 for digest, times in first.items() if second[digest] != times)
    if_drawn = len(rows) - size * (1 - (1 - 1 / size) ** len(rows))
    return repeats > if_drawn / 4 > 0


def _read(source: Any, rows: Rows, seed: int) -> Iterator[Any]:
    if isinstance(source, IterableRows):
        return source.read_once(rows)
    return (_or_none(source.__getitem__, row, 2 * row + seed) for row in rows.tolist())


def _or_none(result_of: Callable[[int], Any], row: int, seed: int, device: torch.device = CPU) -> Any:
    with Attempt(any_error=True), seeded(derive_seed(seed, "trial"), device):
        return result_of(row)
    return None


def _digest(example: Any) -> bytes:
    digest = sha256()
    for leaf in leaves(example):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().double().numpy()
        if isinstance(leaf, int | float | str | bytes) or hasattr(leaf, "__array_interface__"):
            digest.update(np.asarray(leaf).tobytes())
    return digest.digest()
