from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector

from fedtide_client.data.batches import BatchSampler
from fedtide_client.model.built import build_model
from fedtide_proto.messages.training import LocalWork
from support.training import CLIENTS, Net, distance, mlp, points, start, task_of, train

ENGINES = pytest.mark.parametrize(
    "options", [{"engine": "single"}, {}, {"together": True}], ids=["single", "alone", "stacked"]
)


def drawn(count, work, client):
    sampler = BatchSampler(SimpleNamespace(count=count), None, 0, work.round, client)
    return sampler.draw_rows(work.steps, work.batch_size)


def test_minibatches_are_drawn_uniformly_and_with_replacement():
    rows = drawn(7, LocalWork(1, 24_500, 2, 0.1), "a")
    # Each of the 49 ordered pairs is expected 500 times, with a standard deviation of 22.
    assert np.abs(np.bincount(rows @ [7, 1], minlength=49) - 500).max() < 90


def by_torch_optim(task, work, client, shift):
    """The update and mean loss of an ordinary float64 training loop."""
    model = build_model(task, 0).double()
    parameters = list(model.parameters())
    x = parameters_to_vector(parameters).detach()
    if work.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, work.lr, weight_decay=work.weight_decay)
    else:
        optimizer = torch.optim.SGD(parameters, work.lr, work.momentum, weight_decay=work.weight_decay)
    inputs, targets = task.client_data(client).tensors
    losses = []
    for rows in drawn(len(inputs), work, client):
        optimizer.zero_grad()
        losses.append(task.loss(model(inputs[rows].double()), targets[rows]))
        losses[-1].backward()
        if work.clip:
            nn.utils.clip_grad_norm_(parameters, work.clip)
        y = parameters_to_vector(parameters)
        (work.mu / 2 * (y - x).square().sum() + y @ shift.double()).backward()
        optimizer.step()
    return parameters_to_vector(parameters).detach() - x, torch.stack(losses).mean().item()


def random_shifts(task):
    draws = torch.Generator().manual_seed(1)
    return list(0.1 * torch.randn(3, len(start(task).parameters), generator=draws))


@ENGINES
@given(
    work=st.builds(
        LocalWork,
        round=st.integers(1, 1000),
        steps=st.integers(1, 4),
        batch_size=st.sampled_from([1, 5, 100]),
        lr=st.just(0.05),
        mu=st.sampled_from([0.0, 2.0]),
        optimizer=st.sampled_from(["sgd", "adam"]),
        momentum=st.sampled_from([0.0, 0.9]),
        weight_decay=st.sampled_from([0.0, 0.3]),
        clip=st.sampled_from([0.0, 0.1, 100.0]),
    )
)
def test_updates_equal_those_of_torch_optim(options, work):
    task = task_of(lambda: mlp().double())
    shifts = random_shifts(task)
    _, updates = train(task, work, shifts=shifts, **options)
    delta, loss = by_torch_optim(task, work, "b", shifts[1])
    assert updates[1].delta.dtype == torch.float64
    # clip_grad_norm_ adds 1e-6 to the norm.
    assert distance(updates[1].delta, delta) < (1e-4 if work.clip else 1e-10)
    assert updates[1].loss == pytest.approx(loss, rel=1e-5)


@ENGINES
@pytest.mark.parametrize("lr", [1e-5, 1e-9])
def test_small_float32_steps_agree_with_float64(options, lr):
    task, work = task_of(), LocalWork(round=1, steps=30, batch_size=8, lr=lr, mu=1000.0)
    shifts = random_shifts(task)
    _, updates = train(task, work, shifts=shifts, **options)
    for client, shift, update in zip(CLIENTS, shifts, updates, strict=True):
        assert update.delta.dtype == torch.float32
        assert distance(update.delta, by_torch_optim(task, work, client, shift)[0]) < 1e-5


@ENGINES
def test_a_gradient_whose_square_overflows_is_clipped_to_the_bound(options):
    task = task_of(loss=lambda output, _: output.mean() * 1e30)
    _, updates = train(task, LocalWork(1, 1, 4, lr=1.0, clip=2.0), **options)
    assert updates[0].delta.norm() == pytest.approx(2.0)


@ENGINES
def test_a_full_batch_is_the_exact_mean_gradient_taken_in_chunks(options):
    task = task_of(client_data=lambda client: points(client, count=769))
    model = build_model(task, 0)
    inputs, targets = task.client_data("a").tensors
    loss = task.loss(model(inputs), targets)
    expected = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    _, (update,) = train(task, LocalWork(1, 1, "full", lr=0.5), ["a"], **options)
    assert distance(update.delta, -0.5 * expected) < 1e-5
    assert update.loss == pytest.approx(loss.item())


def test_steps_that_are_too_small_for_a_weight_still_add_up_in_it():
    """Each step of 2⁻²⁶ is lost on a weight of 1. The gradient shows how far that has moved."""
    seen = []

    def model():
        nn.init.ones_((layer := nn.Linear(1, 1, bias=False)).weight)
        return layer

    def loss(output, _):
        seen.append(output.mean().item())
        return output.mean()

    task = task_of(model, loss=loss, client_data=lambda _: [(torch.ones(1), 0)])
    [update] = train(task, LocalWork(1, 129, 1, 2**-26), ["a"], engine="single")[1]
    assert (update.delta.item(), seen[-1]) == (-129 * 2**-26, 1 - 128 * 2**-26)


@pytest.mark.parametrize(
    ("dtype", "mu"), [(torch.float32, 0.0), (torch.float32, 1e-9), (torch.bfloat16, 0.0)]
)
def test_a_write_to_a_weight_in_one_of_many_steps_is_part_of_the_update(dtype, mu):
    calls = []

    class Once(nn.Linear):
        def forward(self, x):
            calls.append(len(x))
            if calls.count(5) == 40:
                self.bias.data.fill_(8)
            return super().forward(x)

    task = task_of(lambda: Once(6, 1).to(dtype), loss=lambda output, _: output.float().mean())
    [update] = train(task, LocalWork(1, 71, 5, 1 / 16, mu=mu), ["a"], engine="single")[1]
    assert (start(task).parameters + update.delta)[-1].item() == pytest.approx(8 - 32 / 16, abs=0.01)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_parameter_that_only_some_steps_use_moves_as_under_torch_optim(optimizer):
    def model():
        def forward(net, x):
            return net.last(net.middle(hidden) if (hidden := net.first(x))[0, 0] > 0 else hidden)

        return Net(forward, first=nn.Linear(6, 6), middle=nn.Linear(6, 6), last=nn.Linear(6, 3)).double()

    task, momentum = task_of(model), 0.9 * (optimizer == "sgd")
    work = LocalWork(1, 12, 4, 0.01, optimizer=optimizer, momentum=momentum, weight_decay=0.3)
    net, (inputs, targets), skipped = build_model(task, 0), points("a").tensors, 0
    kind = partial(torch.optim.SGD, momentum=momentum) if momentum else torch.optim.AdamW
    plain, x = kind(net.parameters(), work.lr, weight_decay=0.3), start(task).parameters
    for rows in drawn(len(inputs), work, "a"):
        plain.zero_grad()
        task.loss(net(inputs[rows].double()), targets[rows]).backward()
        skipped += net.middle.weight.grad is None
        plain.step()
    assert 2 < skipped < 10
    [update] = train(task, work, ["a"], engine="single")[1]
    assert distance(update.delta, parameters_to_vector(net.parameters()).detach() - x) < 1e-9
