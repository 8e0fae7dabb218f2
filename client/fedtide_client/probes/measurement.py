"""Measures one client's gradient, its noise, its curvature and its local steps, at the server's model."""

import time
from dataclasses import replace

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedtide_client.probes.curvature import largest_eigenvalue, norm, unit
from fedtide_client.training.trainer import Trainer
from fedtide_proto.errors import FedtideError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.probe import FEWEST_EXAMPLES, Figures, Reading, Request, Sketcher, Sketches
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed, generator

SMALLEST_LOCAL_BATCH = 8
"""With smaller batches, a short turn's direction would give away one example's gradient."""
STANDSTILL = 2.0**-60
"""A step size that moves no weight, while the update still sums the gradients."""


def answer_probe(
    trainer: Trainer, read_weights: training.ModelReader, client: str, order: RecordDict
) -> RecordDict:
    """An empty order only asks whether the process is free, and an empty reply declines."""
    try:
        if not order or trainer.examples(client) < FEWEST_EXAMPLES:
            return RecordDict()
        measurement = Measurement(trainer, client, read_weights(order), probe.read_request(order))
        return probe.write_reading(measurement.reading(training.read_work(order)))
    except FedtideError as error:
        # Never an InputError, which would end a simulation.
        raise FedtideError(f"Its probe failed. {error}") from error


class Measurement:
    """Every draw comes from the request's seed, and so none is shared with training."""

    def __init__(self, trainer: Trainer, client: str, weights: ModelState, request: Request) -> None:
        self._trainer, self._client, self._weights, self._request = trainer, client, weights, request
        self._count = trainer.examples(client)
        self._random = generator(request.seed, "rows", client=client)
        self._sketch = Sketcher(request.seed, len(weights.parameters))
        self._give_up_at = time.monotonic() + request.seconds
        self._evaluations = 0

    def reading(self, work: LocalWork) -> Reading:
        x = self._weights.parameters
        size = min(self._count, max(self._request.examples, FEWEST_EXAMPLES))
        rows, others = (self._random.choice(self._count, size, replace=False).tolist() for _ in range(2))
        here = self._gradient(x, rows, "first")
        # Two independent gradients tell their own error, be it from the rows, dropout or augmentation.
        first, second = self._sketch(here), self._sketch(self._gradient(x, others, "second"))
        gradient = (first + second) / 2 + work.weight_decay * self._sketch(x)

        smoothness = self._smoothness(rows, here, work.weight_decay)
        variance = self._variance(work)
        local, still, loss = self._local_directions(work)
        figures = Figures(
            loss=loss + work.weight_decay * norm(x) ** 2 / 2,
            variance=variance,
            gradient_noise=norm(first - second) ** 2 / 4,
            smoothness=smoothness,
            evaluations=self._evaluations,
        )
        return Reading(Sketches(gradient, local, still), figures)

    def _smoothness(self, rows: list[int], here: Tensor, decay: float) -> float:
        x, draw = self._weights.parameters, derive_seed(self._request.seed, "first")
        coarsest = max(torch.finfo(slot.dtype).eps for slot in self._trainer.layout.having("parameters"))
        radius = max(1e-2, 16 * coarsest * norm(x))

        def exact(direction: Tensor) -> Tensor:
            self._spend(len(rows))
            bend = self._trainer.hessian_times(self._weights, self._client, rows, draw, direction)
            return bend.add_(direction, alpha=decay)

        def by_difference(direction: Tensor) -> Tensor:
            moved = self._gradient(x.add(direction, alpha=radius), rows, "first")
            return ((moved - here) / radius).add_(direction, alpha=decay)

        # The gradient usually leans toward the sharpest direction, and the random part misses none.
        chance = torch.from_numpy(self._random.standard_normal(len(x), np.float32)).to(x.dtype)
        start = unit(chance) + unit(here) / 2
        try:
            return largest_eigenvalue(exact, start)
        except RuntimeError:
            # Fused attention and some other layers have no second derivative. Differences are the second
            # choice because they take a ReLU's kinks for curvature, and can read several times too high.
            return largest_eigenvalue(by_difference, start)

    def _variance(self, work: LocalWork) -> float:
        """b times the variance of minibatches of b. With BatchNorm, one sample alone has no gradient."""
        size = 32 if work.batch_size == "full" else min(work.batch_size, 32)
        batches = self._random.integers(
            self._count, size=(max(8, min(32, self._request.examples // size)), size)
        )
        x = self._weights.parameters
        sketches = [
            self._sketch(self._gradient(x, rows, f"noise {n}")) for n, rows in enumerate(batches.tolist())
        ]
        return size * torch.stack(sketches).var(0).sum().item()

    def _local_directions(self, work: LocalWork) -> tuple[Tensor, Tensor, float]:
        """A turn's direction with and without moving, on the same minibatches; and the loss at x."""
        size = work.batch_size if work.batch_size == "full" else max(work.batch_size, SMALLEST_LOCAL_BATCH)
        work = replace(work, round=derive_seed(self._request.seed, "local"), batch_size=size)
        plain = LocalWork(work.round, work.steps, size, STANDSTILL, weight_decay=work.weight_decay)
        still, loss = self._direction(plain)
        return self._direction(work)[0], still, loss

    def _direction(self, work: LocalWork) -> tuple[Tensor, float]:
        self._spend(work.steps * (self._count if work.batch_size == "full" else work.batch_size))
        [update] = self._trainer.train(self._weights, work, [self._client])
        if isinstance(update, Exception):
            raise update
        return self._sketch(update.delta) / (-work.lr * work.steps), update.loss

    def _gradient(self, x: Tensor, rows: list[int], draw: str) -> Tensor:
        """The same `draw` gives the same dropout and augmentation."""
        self._spend(len(rows))
        weights = self._weights._replace(parameters=x)
        return self._trainer.gradient(weights, self._client, rows, derive_seed(self._request.seed, draw))

    def _spend(self, examples: int) -> None:
        if time.monotonic() > self._give_up_at:
            raise FedtideError("It ran out of time. Lower probes.examples, or raise probes.deadline.")
        self._evaluations += examples
