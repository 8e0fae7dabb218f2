"""Before a site joins: whether DP-SGD would train its task as written, and bound each example's effect.

The errors and warnings here can describe the data, so they are for the site's own log alone.
"""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from hashlib import sha256
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedtide_client.failures import raise_if_device_failed
from fedtide_client.model.local_model import LocalModel
from fedtide_client.model.module_state import copied
from fedtide_client.model.seeding import CPU, seeded
from fedtide_client.privacy.example_gradients import ExampleGradients, one_pass, single_gradient
from fedtide_client.privacy.task_state import Snapshot
from fedtide_client.training.batches import BatchSampler
from fedtide_client.training.datasets import IterableRows, Rows
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState, leaves
from fedtide_proto.randomness import derive_seed

log = logging.getLogger("fedtide")

_CHECKED_ROWS = 128
_COMPARED_ROWS = 32
_REPEATED_ROWS = 8
_COUNTED_ROWS = 4096
"""Random draws of so many rows repeat some of them, even among a million."""


def check_rows(examples: ExampleGradients, state: ModelState, sampler: BatchSampler) -> None:
    """Refuse data of which DP-SGD would leave out most. A few bad rows must not show by a refusal."""
    rows, call, usable = _some_rows(sampler, _CHECKED_ROWS), sampler.examples.call, 0
    for gradients in examples.of_rows(state, rows):
        finite = [part.reshape(len(part), -1).isfinite().all(1) for part in gradients]
        usable += int(torch.stack(finite).all(0).sum())
    found = f"{len(rows) - usable} of the {len(rows)} examples of {call} that were tried"
    cause = f"raise, as with {examples.errors[0]}" if examples.errors else "give NaN or infinity"
    if usable < len(rows) / 2:
        remedy = (
            "The model and the loss must take a batch of one example" if examples.errors else "Check the data"
        )
        raise InputError(f"{found} {cause.rstrip('.')}, so DP-SGD would learn little but noise. {remedy}.")
    if usable < len(rows):
        log.warning("DP-SGD leaves out bad examples: %s %s.", found, cause.rstrip("."))


def check_data_set(sampler: BatchSampler) -> None:
    """Refuse a data set that is seen to give a row twice, or to let one row change another."""
    examples = sampler.examples
    source, rows = examples.source, examples.source_rows(np.arange(examples.count))
    is_plain = examples.bulk or type(source) is list
    repeats = len(np.unique(rows)) < len(rows) or (not is_plain and _draws_with_replacement(source, rows))
    if repeats:
        raise InputError(
            f"{examples.call} gives some rows more than once, and DP-SGD protects only a row that is given "
            "once. To weigh a row, multiply its loss. To change it at random, use the task's `augment`."
        )
    if is_plain or isinstance(source, IterableRows):
        return
    # A data set may have a random generator of its own, so "random" is no fault.
    if (
        _find_state(lambda row: _digest(source[row]), rows[:_REPEATED_ROWS], Snapshot([source]), operator.eq)
        == "state"
    ):
        raise InputError(
            f"The data set of {examples.call} keeps state, so one row changes those that are read after it. "
            "Under DP-SGD each example must depend on its own row alone. Remove that state."
        )


def check_no_state(model: LocalModel, state: ModelState, sampler: BatchSampler, snapshot: Snapshot) -> None:
    """Refuse code that relies on state between examples, which DP-SGD would reset or cannot reset."""
    # Each row is read once, since a data set may change it at random.
    examples, rows = copy(sampler.examples), _some_rows(sampler, _REPEATED_ROWS)
    if not examples.bulk:
        wanted = examples.source_rows(rows)
        examples.source = dict(zip(wanted.tolist(), _read(examples.source, wanted, 0), strict=True))
        snapshot.restore()

    def gradient_norm(row: int) -> float:
        batch = copied(replace(sampler, examples=examples).read(np.array([row]), "trial"))
        return float(
            torch.cat([part.flatten() for part in single_gradient(model, state, batch)]).float().norm()
        )

    def close(first: list[Any], second: list[Any]) -> bool:
        return np.allclose(
            np.array(first, float), np.array(second, float), 10 * model.tolerance, equal_nan=True
        )

    if found := _find_state(gradient_norm, rows, snapshot, close, model.device):
        fault = "keeps state" if found == "state" else "has a random generator or other state"
        raise InputError(
            f"The task's loss, model, `collate` or `augment` {fault} that lasts from one example to the "
            "next. Under DP-SGD no example may change another's gradient. Remove that state, and take "
            "random numbers from the global generators of torch or NumPy."
        )


@torch.no_grad()
def check_objective(model: LocalModel, state: ModelState, sampler: BatchSampler) -> None:
    """Refuse a task whose objective is not the mean of its examples' own losses."""
    if hasattr(getattr(sampler.examples.data, "sampler", None), "weights"):
        raise InputError(
            "DP-SGD draws every example at the same rate, and would ignore the weights of the DataLoader's "
            "sampler. Remove the sampler, and multiply each example's loss by its weight."
        )
    rows = _some_rows(sampler, _COMPARED_ROWS)
    model.load(state, training=False)
    try:
        with seeded(sampler.seed_for("trial"), model.device):
            reader = replace(sampler, augment=None)
            batches = [model.to_device(batch) for batch in reader.read_all([rows, *rows[:, None]], "trial")]
            losses = np.array([float(model.objective(*batch)) for batch in batches])
            again = float(model.objective(*model.to_device(reader.read(rows, "again"))))
    except Exception as error:
        raise_if_device_failed(error)
        return  # DP-SGD skips an example that raises, and a model need not work in eval mode.
    whole, singles = losses[0], losses[1:][np.isfinite(losses[1:])]
    if not len(singles) or whole != again:  # A loss that is random in eval mode too cannot be compared.
        return
    slack = 10 * model.tolerance * np.abs(singles).max()
    if any(abs(whole - expected) <= slack for expected in (singles.mean(), singles.sum())):
        return
    # A mean over tokens becomes a mean over sequences, as usual for DP-SGD.
    has_tokens = any(isinstance(t, Tensor) and t.numel() > len(rows) for _, t in leaves(batches[0][1]))
    if not (has_tokens and singles.min() <= whole <= singles.max()):
        raise InputError(
            "DP-SGD takes each example's loss on its own, and this loss is not the mean of those, as with "
            "class weights or a loss over pairs. To weigh classes, write "
            '(weights[target] * F.cross_entropy(output, target, reduction="none")).mean().'
        )


def _some_rows(sampler: BatchSampler, most: int) -> Rows:
    count = sampler.examples.count
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _find_state(
    result_of: Callable[[int], Any],
    rows: Rows,
    snapshot: Snapshot,
    agree: Callable[[list[Any], list[Any]], bool],
    device: torch.device = CPU,
) -> Literal["state", "random"] | None:
    """Whether results under a fixed seed depend on `snapshot` being restored, or differ even if it is."""

    def results(rows: Rows, *, restoring: bool) -> list[Any]:
        found = []
        for row in rows.tolist():
            found.append(_or_none(result_of, row, row, device))
            if restoring:
                snapshot.restore()
        snapshot.restore()
        return found

    def fault_in(rows: Rows) -> Literal["state", "random"] | None:
        first = results(rows, restoring=True)
        if not agree(first, results(rows, restoring=True)):
            return "random"
        return None if agree(first, results(rows, restoring=False)) else "state"

    return fault_in(rows[::2]) and fault_in(rows[1::2])  # No single row can cause a refusal.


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
        return one_pass(source, rows)
    return (_or_none(source.__getitem__, row, 2 * row + seed) for row in rows.tolist())


def _or_none(result_of: Callable[[int], Any], row: int, seed: int, device: torch.device = CPU) -> Any:
    try:
        with seeded(derive_seed(seed, "trial"), device):
            return result_of(row)
    except Exception as error:
        raise_if_device_failed(error)
        return None


def _digest(example: Any) -> bytes:
    digest = sha256()
    for _, leaf in leaves(example):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().double().numpy()
        if isinstance(leaf, int | float | str | bytes) or hasattr(leaf, "__array_interface__"):
            digest.update(np.asarray(leaf).tobytes())
    return digest.digest()
