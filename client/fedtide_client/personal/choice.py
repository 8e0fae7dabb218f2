"""Trains the models that a site could have in place of the shared one, and chooses among them.

The choice is by cross-validation on the training rows, so that the held-out rows can score it fairly. The
shared model has seen those rows, which only makes it harder to beat.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedtide_client.data.batches import Examples
from fedtide_client.data.datasets import Rows
from fedtide_client.errors import Attempt, describe
from fedtide_client.personal.rows import PARTS, deal, run_parts
from fedtide_client.training.trainer import Trainer
from fedtide_proto import intervals
from fedtide_proto.intervals import Floats
from fedtide_proto.messages.results import Choice
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState

log = logging.getLogger("fedtide")

FOLDS = 3
ENOUGH_ROWS = 250
"""No further fold is trained once so many rows have been left out."""
LEVEL = 0.05
"""A model is clearly better if a one-sided test of the mean loss at this level says so."""
RANK_SCORE = 2.33
"""Or if Wilcoxon's signed ranks reach this score, at the level of 1%. No odd row hides a gain there."""
LEAST_GAIN = 0.01
"""It must also lower the loss by this share, as must a longer training."""


class Fold(NamedTuple):
    trainer: Trainer
    """It has the other rows."""
    parts: list[Rows]


class Validation(NamedTuple):
    turns: int
    losses: Floats
    weights: Floats

    @property
    def loss(self) -> float:
        mean = float(self.losses @ self.weights / (self.weights.sum() or math.nan))
        return math.inf if math.isnan(mean) else mean

    def clearly_beats(self, other: "Validation") -> bool:
        gains = other.losses - self.losses
        if not (self.gains_on(other) and (interval := intervals.of_mean(gains, self.weights, LEVEL))):
            return False
        ranks = np.sign(gains) * (1 + np.abs(gains).argsort().argsort())
        return bool(interval[0] > 0 or ranks.sum() > RANK_SCORE * np.linalg.norm(ranks))

    def gains_on(self, other: "Validation") -> bool:
        return other.loss - self.loss > LEAST_GAIN * abs(other.loss)


class Chooser:
    def __init__(self, trainer: Trainer, client: str, work: LocalWork, batch_size: int) -> None:
        self._trainer = trainer.on(client, trainer.sampler(client, 0).examples.data)
        self._client, self._work, self._batch_size = client, work, batch_size

    def choose(
        self, shared: ModelState, tune: int, first: ModelState, alone: int
    ) -> tuple[Choice, dict[Choice, ModelState]]:
        """Fine-tune `shared` for up to `tune` turns, and train from `first` for up to `alone`."""
        plans: dict[Choice, tuple[ModelState, int]] = {"tuned": (shared, tune), "alone": (first, alone)}
        plans = {name: plan for name, plan in plans.items() if plan[1]}
        better: dict[Choice, float] = {}
        with Attempt(any_error=True) as validating:  # An own loop may take no part of its data.
            if plans and (folds := self._folds()):
                incumbent = self._validated(folds, [shared] * len(folds), 0)
                for name, (start, turns) in plans.items():
                    tried = self._tried(folds, start, turns)
                    found = _tuning(tried, incumbent) if name == "tuned" else _training_alone(tried, turns)
                    plans[name] = start, found.turns
                    better |= {name: found.loss} if found.clearly_beats(incumbent) else {}
        if error := validating.error:
            log.warning(
                "Client %s cannot compare models on part of its data: %s.", self._client, describe(error)
            )
        models: dict[Choice, ModelState] = {"shared": shared}
        for name, (start, turns) in plans.items():
            [last] = deque(self._stages(self._trainer, start, turns), 1)
            models |= {name: last} if last.parameters.isfinite().all() else {}
        for name in sorted(better.keys() & models.keys(), key=lambda n: (better[n], n)):
            # The training on all rows may have gone wrong where that of the folds did not.
            if self._validated(folds, [models[name]] * len(folds), 0).gains_on(incumbent):
                return name, models
        return "shared", models

    def _folds(self) -> list[Fold]:
        examples = self._trainer.sampler(self._client, 0).examples
        rows = np.arange(examples.count)
        left_out = deal(examples, rows, FOLDS)
        if len(left_out) < FOLDS:
            return []
        left_out = left_out[: math.ceil(ENOUGH_ROWS / len(left_out[0]))]
        return [
            Fold(
                self._trainer.on(self._client, _subset(examples, np.setdiff1d(rows, own))),
                deal(examples, own, 2 * PARTS // len(left_out)),
            )
            for own in left_out
        ]

    def _tried(self, folds: list[Fold], start: ModelState, turns: int) -> Iterator[Validation]:
        stages = (self._stages(fold.trainer, start, turns) for fold in folds)
        for done, *states in zip(_stops(turns), *stages, strict=True):
            yield self._validated(folds, states, done)

    def _validated(self, folds: list[Fold], states: list[ModelState], turns: int) -> Validation:
        model, sampler = self._trainer.model, replace(self._trainer.sampler(self._client, 0), augment=None)
        outcomes = [
            run_parts(model, state, sampler, fold.parts, self._batch_size)[:2]
            for fold, state in zip(folds, states, strict=True)
        ]
        return Validation(turns, *map(np.concatenate, zip(*outcomes, strict=True)))

    def _stages(self, trainer: Trainer, state: ModelState, turns: int) -> Iterator[ModelState]:
        """At each stop, the mean model since the one before. The shared model is an average too."""
        done = 0
        for stop in _stops(turns):
            mean = state.parameters
            for turn in range(1, stop - done + 1):
                [update] = trainer.train(state, replace(self._work, round=done + turn), [self._client])
                if isinstance(update, Exception):
                    raise update
                state = ModelState(state.parameters + update.delta, update.float_buffers, update.int_buffers)
                mean = mean.lerp(state.parameters, 1 / turn)
            done = stop
            yield state._replace(parameters=mean)


def _tuning(tried: Iterator[Validation], shared: Validation) -> Validation:
    """The longest fine-tuning that is clearly better, since the lowest loss on a few rows is luck."""
    first = next(tried)
    gaining = list(takewhile(lambda own: own.gains_on(shared), chain([first], tried)))
    return next((own for own in reversed(gaining) if own.clearly_beats(shared)), first)


def _training_alone(tried: Iterator[Validation], most: int) -> Validation:
    """It stops once a doubling of the training brings next to nothing, but a network may start slowly."""
    best = next(tried)
    for own in tried:
        best, stalls = min(best, own, key=lambda one: one.loss), not own.gains_on(best)
        if stalls and own.turns >= most / 8:
            break
    # With all rows it overfits later, and stopping too early costs more than stopping too late.
    return best._replace(turns=min(most, 2 * best.turns))


def _stops(turns: int) -> list[int]:
    """Each is twice the one before, and the last is `turns`."""
    return sorted({math.ceil(turns / 2**halvings) for halvings in range(7)})


def _subset(examples: Examples, rows: Rows) -> Any:
    """Of the same type as the data where that is possible, since an own loop may rely on it."""
    data = examples.data
    if isinstance(data, DataLoader):
        dataset = _rows_of(data.dataset, examples.source_rows(rows))
        size = data.batch_size or len(next(iter(data.batch_sampler or ())))
        return DataLoader(
            dataset, min(size, len(rows)), True, collate_fn=data.collate_fn, drop_last=data.drop_last
        )
    return _rows_of(data, rows)


def _rows_of(data: Any, rows: Rows) -> Any:
    if isinstance(data, TensorDataset) and type(data).__getitem__ is TensorDataset.__getitem__:
        return TensorDataset(*(tensor[rows] for tensor in data.tensors))
    return [data[row] for row in rows] if isinstance(data, list) else Subset(data, rows.tolist())
