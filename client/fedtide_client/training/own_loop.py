"""Trains with the task's own `train`."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedtide_client.data.batches import BatchSampler
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import LocalModel
from fedtide_client.seeding import seeded
from fedtide_client.task import TrainContext
from fedtide_client.training.reference import Assignment, Engine
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import MOST_METRICS, LocalWork, Update
from fedtide_proto.model_layout import ModelState


class OwnLoop(Engine):
    """Loads the server's model, hands it to the task, and returns what changed."""

    name = "own"

    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        [(sampler, _)] = clients
        assert model.task.train
        examples, seed = sampler.examples, sampler.seed_for("training")
        context = TrainContext(
            round=work.round,
            client=sampler.client,
            lr=work.lr,
            steps=work.steps or None,
            epochs=work.epochs or None,
            batch_size=examples.count if work.batch_size == "full" else work.batch_size,
            device=model.device,
            generator=torch.Generator().manual_seed(sampler.seed_for("own loop")),
        )
        model.load(state, training=True)
        # Not the server's vector itself, which a model in half precision has rounded.
        start = torch.cat(
            [weight.detach().flatten().to("cpu", model.layout.dtype) for weight in model.weights()]
        )
        with _counting_steps(model) as count_steps, seeded(seed, model.device), torch.enable_grad():
            metrics = _numbers(model.task.train(model.module, examples.data, context))
        trained = model.state()
        loss = metrics.pop("loss" if "loss" in metrics else "train_loss", math.nan)
        if math.isnan(loss):
            loss = _loss_of_one_batch(model, state, sampler, context.batch_size)
        taken = metrics.pop("steps", count_steps())
        delta = trained.parameters.sub_(start)
        epoch_steps = int(work.epoch_steps(examples.count))
        return [Update(delta, *trained[1:], examples.count, loss, int(taken), metrics, epoch_steps)]


@contextmanager
def _counting_steps(model: LocalModel) -> Iterator[Callable[[], int]]:
    """Count this thread's steps of torch.optim or, for a loop that takes none, its backward passes."""
    steps: list[int] = []
    passes: Counter[int] = Counter()
    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_post_hook(lambda *_: steps.append(threading.get_ident())))
        for number, parameter in enumerate(model.parameters):
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(lambda _, n=number: passes.update([n])))
        yield lambda: steps.count(threading.get_ident()) or max(passes.values(), default=0)


def _numbers(returned: Any) -> dict[str, float]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping) or len(returned) > MOST_METRICS:
        raise InputError(
            f"The task's `train` returned {type(returned).__name__}. Train the model in place, and return "
            f"nothing or a dict of at most {MOST_METRICS} metrics."
        )
    numbers = {}
    for name, value in returned.items():
        try:
            numbers[str(name)] = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The metric {name!r} that the task's `train` returned is not a number."
            ) from None
    return numbers


@torch.no_grad()
def _loss_of_one_batch(model: LocalModel, state: ModelState, sampler: BatchSampler, size: int) -> float:
    """Measure the loss at the server's model, for the ledger. It is 0 if only `train` can compute it."""
    with Attempt(any_error=True, made_up_on=model.device), seeded(sampler.seed_for("loss"), model.device):
        model.load(state, training=False)
        rows = sampler.draw_rows(1, min(size, sampler.chunk_size))[0]
        loss = model.objective(*model.to_device(sampler.read(rows, "loss"))).item()
        return 0.0 if math.isnan(loss) else loss
    return 0.0
