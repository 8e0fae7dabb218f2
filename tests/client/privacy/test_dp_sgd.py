"""DP-SGD against Opacus's own optimiser, and the account that a site keeps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from fedtide_client.privacy import dp_sgd
from fedtide_client.privacy.account import Account, Turn, epsilon_of, noise_multiplier
from fedtide_proto import secret_randomness
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import RefusalError, Terms
from fedtide_proto.messages.training import LocalWork
from support.training import Net, mlp, points, start, task_of, train

TERMS = Terms("example", epsilon=4.0, delta=1e-5, clip=0.8, turns=10)
FULL = LocalWork(round=1, steps=1, batch_size="full", lr=1.0)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """Gives a client's update. The noise multiplier is set by hand, and no budget applies."""

    def update(task, work=FULL, noise=1e-9):
        monkeypatch.setattr(dp_sgd, "noise_multiplier", lambda *_: noise)
        engine = dp_sgd.DpSgd(TERMS, [], lambda client: Account(tmp_path, client))
        return train(task, work, ["a"], only=engine)[1][0]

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


@pytest.mark.parametrize("value", [1e6, float("nan")])
def test_one_example_moves_the_sum_by_at_most_the_clip_norm_even_if_the_model_mixes_a_batch(value, private):
    inputs, labels = points("a").tensors

    def total(inputs, labels):
        task = task_of(
            lambda: Net(lambda net, x: net.inner(x + x.mean(0)), inner=nn.Linear(6, 3)),
            client_data=lambda client: TensorDataset(inputs, labels),
        )
        return private(task).delta * len(inputs)

    planted = total(torch.cat([inputs, torch.full((1, 6), value)]), torch.cat([labels, labels[:1]]))
    assert (planted - total(inputs, labels)).norm() <= TERMS.clip + 1e-4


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
    assert Account(tmp_path, "a").epsilon(1e-5) == epsilon_of([Turn(2.0, 0.25, 3)], 1e-5) > 0


def test_the_planned_turns_spend_the_budget_and_a_tighter_accountant_finds_no_more(tmp_path):
    turn = Turn(noise_multiplier(4.0, 1e-5, 0.05, 50), 0.05, 5)
    for _ in range(10):
        Account(tmp_path, "a").charge(turn, [TERMS])
    with pytest.raises(RefusalError, match="ε = 4 is spent"):
        Account(tmp_path, "a").charge(turn, [replace(TERMS, epsilon=100.0), TERMS])
    assert 3.98 < Account(tmp_path, "a").epsilon(1e-5) <= 4
    assert Account(tmp_path, "A").epsilon(1e-5) == 0
    tighter = PRVAccountant()
    tighter.history = [(turn.noise_multiplier, 0.05, 50)]
    assert 3 < tighter.get_epsilon(1e-5, eps_error=0.05) < 4


def test_an_account_survives_a_line_that_was_cut_short_and_refuses_other_damage(tmp_path):
    account, turn = Account(tmp_path, "../oslo"), Turn(5.0, 1.0, 1)
    account.charge(turn, [TERMS])
    with account.path.open("a") as file:
        file.write('{"noise_mul')
    account.charge(turn, [TERMS])
    assert account.path.parent == tmp_path
    assert account.epsilon(1e-5) == epsilon_of([turn, turn], 1e-5)
    account.path.write_text("{}\n")
    with pytest.raises(InputError, match="is damaged"):
        account.charge(turn, [TERMS])
