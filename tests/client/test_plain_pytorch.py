"""With one client, every engine gives what a plain PyTorch loop with a new optimiser each round gives."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from fedtide.runtime.initial_model import initial_model
from fedtide_client.model.built import build_model
from fedtide_client.model.local_model import restore_model
from fedtide_client.model.module_state import dense_tensors
from fedtide_client.task import Task
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import derive_seed
from support.layers import LAYERS, TRACEABLE, WIDTH
from support.losses import LOSSES
from support.training import evaluator_of, trainer_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:`torch.jit.script`")

ROUNDS = 3
ENGINES = {"engine": "single"}, {}, {"together": True}
WORK = LocalWork(0, 4, 8, 0.02)


def sorted_by_label(count, seed):
    inputs = torch.randn(count, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    labels = (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0).long()
    return TensorDataset(inputs[labels.argsort()], labels.sort().values)


def task_of(layers, loss, count):
    def model():
        return nn.Sequential(
            nn.Linear(WIDTH, WIDTH), *(LAYERS[name]() for name in layers), nn.Linear(WIDTH, 3)
        ).double()

    return Task(
        model=model,
        loss=LOSSES[loss],
        client_data=lambda _: sorted_by_label(count, 0),
        test_data=lambda: sorted_by_label(300, 1),
    )


def plain_loop(task, work, start, trainer):
    """Only the initial values, the rows of each batch and the seed of the dropout come from Fedtide."""
    model = restore_model(task, 0, start) if start.keys() - built_names(task) else build_model(task, 0)
    whole = task.client_data("a").tensors
    for round in range(1, ROUNDS + 1):
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if work.optimizer == "sgd":
            optimizer = torch.optim.SGD(parameters, work.lr, work.momentum, weight_decay=work.weight_decay)
        else:
            kind = torch.optim.Adam if work.optimizer == "adam" else torch.optim.AdamW
            optimizer = kind(parameters, work.lr, weight_decay=work.weight_decay)
        batches = [whole] * (work.steps or work.epochs)
        if work.batch_size != "full":
            batches = [batch for [(_, batch)] in trainer.sampler("a", round).steps(work)]
        torch.manual_seed(derive_seed(0, "training", round, "a"))
        for inputs, targets in batches:
            optimizer.zero_grad()
            task.loss(model(inputs), targets).backward()
            if work.clip:
                nn.utils.clip_grad_norm_(parameters, work.clip)
            optimizer.step()
    return model


def built_names(task):
    state = dense_tensors(build_model(task, 0).state_dict())
    return {name for name, tensor in state.items() if not nn.parameter.is_lazy(tensor)}


def federated(trainer, state, work):
    for round in range(1, ROUNDS + 1):
        trainer.train(state, replace(work, round=round), ["b"])  # It must leave nothing behind.
        [update] = trainer.train(state, replace(work, round=round), ["a"])
        if isinstance(update, Exception):
            raise update
        state = ModelState(state.parameters + update.delta, update.float_buffers, update.int_buffers)
    return state


def assert_plain(layers, loss, work):
    """Compare the saved model and the test loss, and return the engines that were used."""
    # A full batch of 300 may be split, and dropout would then draw its masks in another order.
    drops = any("Dropout" in str(LAYERS[name]()) for name in layers)
    task = task_of(layers, loss, count=300 if work.batch_size == "full" and not drops else 28)
    layout, start, frozen = initial_model(task, 0, None, clients=["a"])
    options = {"frozen": frozen, "layout": layout}
    trainers = [trainer_of(task, **options, **engine) for engine in ENGINES]
    model = plain_loop(task, work, layout.unpack(start, frozen), trainers[0])
    expected = {name: tensor.clone() for name, tensor in dense_tensors(model.state_dict()).items()}
    # clip_grad_norm_ adds 1e-6 to the norm, and Adam magnifies the rounding of a gradient that is zero.
    tolerance = 1e-5 if work.clip or work.optimizer != "sgd" else 1e-9
    engines = set()
    for trainer in trainers:
        trainer.prepare("a", work)
        if trainer.engine not in engines:
            engines.add(trainer.engine)
            state = federated(trainer, start, work)
            saved = restore_model(task, 0, layout.unpack(state, frozen)).state_dict()
            torch.testing.assert_close(dense_tensors(saved), expected, rtol=tolerance, atol=tolerance)
    inputs, targets = task.test_data().tensors
    with torch.no_grad():
        test_loss = task.loss(model.eval()(inputs), targets).item()
    assert evaluator_of(task, **options).evaluate(state).metrics["loss"] == pytest.approx(test_loss, rel=1e-4)
    return engines


@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer(layer):
    engines = assert_plain([layer], "cross-entropy", WORK)
    assert len(engines) > 1 or layer not in TRACEABLE or layer == "convolution"


@pytest.mark.parametrize("loss", LOSSES)
def test_each_kind_of_loss_in_a_full_batch_of_sorted_rows(loss):
    assert_plain(["tanh"], loss, replace(WORK, steps=2, batch_size="full", lr=0.002))


@st.composite
def local_work(draw):
    optimizer = draw(st.sampled_from(["sgd", "adam", "adamw"]))
    steps, epochs = draw(st.sampled_from([(1, 0), (3, 0), (0, 1), (0, 2)]))
    return LocalWork(
        round=0,
        steps=steps,
        epochs=epochs,
        batch_size=draw(st.sampled_from([8, 12, "full"])),
        lr=0.002,
        optimizer=optimizer,
        momentum=draw(st.sampled_from([0.0, 0.9])) if optimizer == "sgd" else 0.0,
        # Adam with coupled decay turns the rounding of a parameter with no gradient into whole steps.
        weight_decay=draw(st.sampled_from([0.0, 0.5])) if optimizer != "adam" else 0.0,
        clip=draw(st.sampled_from([0.0, 0.5])),
    )


def some_of(kinds):
    return st.lists(st.sampled_from(list(kinds)), min_size=1, max_size=4)


def test_random_models_losses_and_optimisers():
    used = Counter()

    @settings(max_examples=60)
    @given(some_of(LAYERS) | some_of(TRACEABLE), st.sampled_from(list(LOSSES)), local_work())
    def check(layers, loss, work):
        used.update(assert_plain(layers, loss, work))

    check()
    assert min(used[engine] for engine in ("single", "stacked")) >= 3
