"""DP-SGD against Opacus's own optimiser."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from fedtide_client.privacy import dp_sgd
from fedtide_client.privacy.account import Account
from fedtide_client.privacy.accountant import Mechanism, tight_epsilon
from fedtide_proto import secret_randomness
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.training import LocalWork
from support.training import Net, mlp, points, start, task_of, train

TERMS = Terms("example", epsilon=4.0, delta=1e-5, clip=0.8, turns=10)
FULL = LocalWork(round=1, steps=1, batch_size="full", lr=1.0)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """Gives a client's update. The noise multiplier is set by hand, and no budget applies."""

    def update(task, work=FULL, noise=1e-9):
        monkeypatch.setattr(dp_sgd, "noise_multiplier", lambda *_, **__: noise)
        engine = dp_sgd.DpSgd(TERMS, [], lambda client: Account(tmp_path, client))
        return train(task, work, ["a"], engine=engine)[1][0]

    return update


def branching():
    """vmap cannot run it."""
    return Net(lambda net, x: net.inner(x) if x.sum() < 1e9 else x, inner=mlp())


@pytest.mark.parametrize("model", [mlp, branching])
def test_without_noise_its_steps_are_those_of_opacus(model, private):
    task, module = task_of(model), mlp()
    first, (inputs, labels) = start(task).parameters, points("a").tensors
    vector_to_parameters(first.clone(), module.parameters())
    wrapped = GradSampleModule(module)
    optimizer = DPOptimizer(
        torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9),
        noise_multiplier=0,
        max_grad_norm=TERMS.clip,
        expected_batch_size=len(inputs),
    )
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs.requires_grad_()), labels).backward()
        optimizer.step()
    update = private(task, replace(FULL, steps=3, lr=0.5, momentum=0.9))
    expected = parameters_to_vector(module.parameters()).detach() - first
    torch.testing.assert_close(update.delta, expected, rtol=1e-3, atol=1e-5)
    assert update.loss == 0


def test_each_step_adds_noise_of_the_stated_size(private):
    task = task_of(lambda: nn.Linear(6, 3000), loss=lambda output, target: 0 * output.sum())
    update = private(task, replace(FULL, steps=4, batch_size=5), noise=3.0)
    assert update.delta.std() == pytest.approx(3.0 * TERMS.clip * 4**0.5 / 5, rel=0.03)


def test_batches_are_poisson_samples_that_the_seed_does_not_decide(private):
    """Example n has the gradient 0.5 in weight n alone."""
    task = task_of(
        lambda: nn.Linear(400, 1, bias=False),
        loss=lambda output, target: output.sum() / 2,
        client_data=lambda client: TensorDataset(torch.eye(400), torch.zeros(400)),
    )
    batches = [(-200 * private(task, replace(FULL, batch_size=100)).delta).round() for _ in range(8)]
    sizes = [int(batch.sum()) for batch in batches]
    assert set(torch.cat(batches).tolist()) == {0, 1}
    assert len(set(sizes)) > 1
    assert np.mean(sizes) == pytest.approx(100, abs=20)


def test_a_turn_is_charged_before_any_example_is_drawn(private, tmp_path, monkeypatch):
    def crash(count):
        raise KeyboardInterrupt

    monkeypatch.setattr(secret_randomness, "uniform", crash)
    with pytest.raises(KeyboardInterrupt):
        private(task_of(), replace(FULL, steps=3, batch_size=5), noise=2.0)
    assert Account(tmp_path, "a").epsilon(1e-5) == tight_epsilon({Mechanism(2.0, 0.25): 3}, 1e-5) > 0


def test_the_last_bits_of_a_float64_update_do_not_show_whether_a_gradient_was_added(private):
    """Half of the weights get a gradient far smaller than the noise, and the others none."""
    inputs = torch.cat([torch.full((1, 5000), 1e-7 / 3), torch.zeros(1, 5000)], 1).double()
    task = task_of(
        lambda: nn.Linear(10_000, 1, bias=False).double(),
        loss=lambda output, target: output.sum(),
        client_data=lambda client: TensorDataset(inputs, torch.zeros(1)),
    )
    noisy = private(task, noise=1.0).delta
    assert ((noisy * 2**30) % 1 == 0).all()
    assert ((noisy * 2**29) % 1 == 0).view(2, -1).double().mean(1).tolist() == pytest.approx(
        [0.5] * 2, abs=0.05
    )
