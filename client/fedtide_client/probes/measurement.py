"""Measures one client's gradient, its noise, its curvature and its local steps, at the server's model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedtide_client.data.batches import StepBatches
from fedtide_client.errors import DeviceError, stopping_if_lost
from fedtide_client.probes.curvature import hessian_times, largest_eigenvalue, norm, unit
from fedtide_client.seeding import seeded
from fedtide_client.training.reference import Backward
from fedtide_client.training.trainer import Trainer
from fedtide_proto.errors import FedtideError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.probe import FEWEST_EXAMPLES, ProbeMetrics, Reading, Request, Sketcher, Sketches
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed, generator

SMALLEST_LOCAL_BATCH = 8
"""With smaller batches, the direction of a few steps would reveal one example's gradient."""
NEGLIGIBLE_LR = 2.0**-60
"""A step size that moves no weight, while the update still sums the gradients."""


def answer_probe(
    trainer: Trainer, format: training.NativeFormat, client: str, content: RecordDict
) -> RecordDict:
    """Answer a probe. An empty request only asks whether the process is free; an empty reply declines."""
    try:
        if not content or trainer.examples(client) < FEWEST_EXAMPLES:
            return RecordDict()
        measurement = Measurement(
            trainer, client, format.read_model(content.get("arrays")), probe.read_request(content)
        )
        with stopping_if_lost(trainer.model.device, f"Probing client {client}"):
            return probe.write_reading(measurement.run(training.read_work(content)))
    except DeviceError:
        raise
    except FedtideError as error:
        # No other InputError, which would end a simulation.
        raise FedtideError(f"Its probe failed. {error}") from error


class Measurement:
    """Measures one client. Every draw comes from the request's seed, so none is shared with training."""

    def __init__(self, trainer: Trainer, client: str, state: ModelState, request: Request) -> None:
        self._trainer, self._client, self._state, self._request = trainer, client, state, request
        self._count = trainer.examples(client)
        self._random = generator(request.seed, "rows", client=client)
        self._sketch = Sketcher(request.seed, len(state.parameters))
        self._deadline = time.monotonic() + request.seconds
        self._evaluations = 0

    def run(self, work: LocalWork) -> Reading:
        x = self._state.parameters
        size = min(self._count, max(self._request.examples, FEWEST_EXAMPLES))
        rows, others = (self._random.choice(self._count, size, replace=False).tolist() for _ in range(2))
        gradient_at_x = self._gradient(x, rows, "first")
        # Two independent gradients show their own error, whether from the rows, dropout or augmentation.
        first, second = self._sketch(gradient_at_x), self._sketch(self._gradient(x, others, "second"))
        gradient = (first + second) / 2 + work.weight_decay * self._sketch(x)

        smoothness = self._smoothness(rows, gradient_at_x, work.weight_decay)
        variance = self._variance(work)
        local, still, loss = self._local_directions(work)
        metrics = ProbeMetrics(
            loss=loss + work.weight_decay * norm(x) ** 2 / 2,
            variance=variance,
            gradient_noise=norm(first - second) ** 2 / 4,
            smoothness=smoothness,
            evaluations=self._evaluations,
        )
        return Reading(Sketches(gradient, local, still), metrics)

    def _smoothness(self, rows: list[int], gradient_at_x: Tensor, decay: float) -> float:
        x, model = self._state.parameters, self._trainer.model
        coarsest = max(torch.finfo(spec.dtype).eps for spec in model.layout.having("parameters"))
        radius = max(1e-2, 16 * coarsest * norm(x))

        def exact(direction: Tensor) -> Tensor:
            with self._model_at(x, rows, "first") as step:
                return hessian_times(model, step, direction).add_(direction, alpha=decay)

        def by_difference(direction: Tensor) -> Tensor:
            moved = self._gradient(x.add(direction, alpha=radius), rows, "first")
            return ((moved - gradient_at_x) / radius).add_(direction, alpha=decay)

        # The gradient usually points toward the sharpest direction. The noise covers all other directions.
        noise = torch.from_numpy(self._random.standard_normal(len(x), np.float32)).to(x.dtype)
        start = unit(noise) + unit(gradient_at_x) / 2
        try:
            return largest_eigenvalue(exact, start)
        except RuntimeError:
            # Fused attention and some other layers have no second derivative. Differences are the second
            # choice because they take a ReLU's kinks for curvature, and can be several times too high.
            return largest_eigenvalue(by_difference, start)

    def _variance(self, work: LocalWork) -> float:
        """Return b times the variance of minibatches of b. With BatchNorm, one example has no gradient."""
        size = 32 if work.batch_size == "full" else min(work.batch_size, 32)
        batches = self._random.integers(
            self._count, size=(max(8, min(32, self._request.examples // size)), size)
        )
        x = self._state.parameters
        sketches = [
            self._sketch(self._gradient(x, rows, f"noise {n}")) for n, rows in enumerate(batches.tolist())
        ]
        return size * torch.stack(sketches).var(0).sum().item()

    def _local_directions(self, work: LocalWork) -> tuple[Tensor, Tensor, float]:
        """Return the direction of the local steps with and without moving, and the loss at x."""
        size = work.batch_size if work.batch_size == "full" else max(work.batch_size, SMALLEST_LOCAL_BATCH)
        work = replace(work, round=derive_seed(self._request.seed, "local"), batch_size=size)
        plain = replace(work, lr=NEGLIGIBLE_LR, mu=0.0, optimizer="sgd", momentum=0.0, clip=0.0)
        still, loss = self._direction(plain)
        return self._direction(work)[0], still, loss

    def _direction(self, work: LocalWork) -> tuple[Tensor, float]:
        self._count_examples(work.steps * (self._count if work.batch_size == "full" else work.batch_size))
        [update] = self._trainer.train(self._state, work, [self._client])
        if isinstance(update, Exception):
            raise update
        return self._sketch(update.delta) / (-work.lr * work.steps), update.loss

    def _gradient(self, x: Tensor, rows: list[int], label: str) -> Tensor:
        with self._model_at(x, rows, label) as step:
            model = self._trainer.model
            _, gradients = Backward(model).of_step(model.objective, step)
        flat = torch.zeros_like(x, dtype=model.layout.dtype)
        for (_, part), gradient in zip(model.layout.views(flat, "parameters"), gradients, strict=True):
            if gradient is not None:
                part.copy_(gradient)
        return flat

    @contextmanager
    def _model_at(self, x: Tensor, rows: list[int], label: str) -> Iterator[StepBatches]:
        """Load x, and yield the rows' batches. The same label gives the same dropout and augmentation."""
        self._count_examples(len(rows))
        sampler = self._trainer.sampler(self._client, derive_seed(self._request.seed, label))
        with seeded(sampler.seed_for("training"), self._trainer.model.device):
            self._trainer.model.load(self._state._replace(parameters=x), training=True)
            yield sampler.chunked(np.array(rows, dtype=np.int64))

    def _count_examples(self, examples: int) -> None:
        if time.monotonic() > self._deadline:
            raise FedtideError("It ran out of time. Lower probes.examples, or raise probes.deadline.")
        self._evaluations += examples
