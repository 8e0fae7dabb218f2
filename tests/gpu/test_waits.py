"""What a step costs a GPU, apart from the model's own work: waits for the device, and torch calls."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fedtide_client.model.inspection.layout import layout_of
from fedtide_client.training.optimizer import LocalOptimizer
from fedtide_proto.messages.training import LocalWork
from support.gpu import GPU, simulate, waits_in
from support.training import mlp, points, start, task_of, trainer_of

WORK = LocalWork(1, 0, 4, 1e-3, optimizer="adamw", weight_decay=0.01, clip=1.0)
WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


def transformer():
    layer = nn.TransformerEncoderLayer(2, 1, 4, 0.1, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 3))


def waits_for_each_step(run):
    run(2)
    few, many = (Counter(waits_in(partial(run, steps))) for steps in (2, 5))
    assert few  # The update itself is waited for.
    return {place: count / 3 for place, count in (many - few).items()}


@pytest.mark.parametrize(
    ("fields", "work", "most"),
    [
        ({}, WORK, 0),
        ({"model": mlp}, WORK, 0),
        ({"model": lambda: mlp(nn.Dropout())}, WORK, 0),
        ({}, replace(WORK, optimizer="sgd", momentum=0.9, mu=0.1), 0),
        ({"model": lambda: mlp().bfloat16()}, WORK, 0),
        (
            {"loss": lambda output, target: F.cross_entropy(output, target, WEIGHTS)},
            replace(WORK, accumulate=3),
            0,
        ),
        ({"client_data": lambda client: list(points(client))}, replace(WORK, precision="bfloat16"), 0),
        ({"loss": lambda output, _: output.float().mean() / 1e4}, replace(WORK, precision="float16"), 1),
    ],
    ids=["AdamW", "stacked", "dropout", "FedProx", "bfloat16 weights", "accumulate", "autocast", "float16"],
)
def test_a_step_waits_only_to_see_whether_float16_has_overflowed(fields, work, most):
    task = task_of(**{"model": transformer} | fields)
    trainer, state = trainer_of(task, "auto", together=True), start(task)

    def run(steps):
        assert trainer.train(state, replace(work, steps=steps), ["a"])[0].steps == steps

    waits = waits_for_each_step(run)
    assert sum(waits.values()) == most, waits


@pytest.mark.parametrize("engine", ["auto", "single"])
def test_a_step_of_dp_sgd_does_not_wait(engine):
    def run(steps):
        privacy = {"unit": "example", "epsilon": 4, "delta": 1e-5, "clip": 1.0}
        local = {"steps": steps, "batch_size": "full", "engine": engine}
        task = task_of(client_data=lambda client: points(client, count=4))
        simulate(task, {"rounds": 1, "clients.count": 1, "privacy": privacy, "local": local})

    assert waits_for_each_step(run) == {}


def test_under_float16_the_next_batch_is_read_before_the_wait():
    events = []

    def model():
        (net := mlp())[-1].register_full_backward_hook(lambda *_: events.append("backward"))
        return net

    def collate(examples):
        events.append("read")
        return torch.utils.data.default_collate(examples)

    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            events.extend(["wait"] * (function.__name__.startswith("_local_scalar") and not args[0].is_cpu))
            return function(*args, **kwargs or {})

    task = task_of(model, loss=lambda output, _: output.float().mean() / 1e4, collate=collate)
    trainer, work = trainer_of(task, "auto"), replace(WORK, steps=3, precision="float16")
    state = start(task)
    trainer.train(state, work, ["a"])
    events.clear()
    with Waits():
        trainer.train(state, work, ["a"])
    assert events[:7] == ["read", "backward", "read", "wait", "backward", "read", "wait"]


@pytest.mark.parametrize(
    "work", [WORK, LocalWork(1, 1, 4, 0.1), LocalWork(1, 1, 4, 0.1, momentum=0.9, mu=1.0)]
)
def test_the_optimisers_calls_do_not_grow_with_the_models_tensors(work):
    def calls(layers):
        model, made = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))).to(GPU), []
        weights = [parameter.detach() for parameter in model.parameters()]
        optimizer = LocalOptimizer(layout_of(model), work, torch.zeros(6 * layers, device=GPU), None)

        class Calls(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                made.append(function)
                return function(*args, **kwargs or {})

        gradients = list(map(torch.ones_like, weights))
        with Calls():
            optimizer.step(gradients, weights)
        return made

    assert calls(1) == calls(20) != []
