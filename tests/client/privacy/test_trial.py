"""Example-level privacy trains the task's own objective, or refuses it before round 1."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fedtide
from support.private import EXAMPLE

WEIGHTS = torch.tensor([1.0, 1.0, 10.0])
INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(INPUTS, torch.arange(60) % 3)
TOKENS = TensorDataset(INPUTS, torch.where(INPUTS[:, :2] > 0.5, -100, 1))


def over_pairs(output, target):
    return (output[:, 0].logcumsumexp(0) - output[:, 0]).mean()


def over_tokens(output, target):
    return F.cross_entropy(output[:, :, None].expand(-1, -1, 2), target)


def train(folder, loss, data):
    task = fedtide.Task(
        model=lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3)), loss=loss, client_data=lambda id: data
    )
    experiment = {"rounds": 1, "clients": {"count": 1}, "local": {"steps": 1}, "privacy": EXAMPLE}
    return fedtide.simulate(experiment, task=task, out=folder, workers=1)


@pytest.mark.parametrize(
    ("loss", "data", "cause"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), ROWS, "class weights"),
        (lambda output, target: F.cross_entropy(output, target, WEIGHTS), ROWS, "class weights"),
        (over_pairs, ROWS, "over pairs"),
        (over_pairs, TOKENS, "over pairs"),
        (F.cross_entropy, DataLoader(ROWS, 8, sampler=WeightedRandomSampler(range(60), 60)), "sampler"),
    ],
)
def test_an_objective_that_single_examples_would_change_is_refused(tmp_path, loss, data, cause):
    with pytest.raises(fedtide.InputError, match=cause):
        train(tmp_path, loss, data)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (
            lambda output, target: (
                WEIGHTS[target] * F.cross_entropy(output, target, reduction="none")
            ).mean(),
            ROWS,
        ),
        (nn.CrossEntropyLoss(ignore_index=0), ROWS),
        (nn.CrossEntropyLoss(reduction="sum"), ROWS),
        (over_tokens, TOKENS),
    ],
)
def test_a_mean_over_examples_or_tokens_trains_and_its_account_is_the_owners_alone(tmp_path, loss, data):
    assert train(tmp_path, loss, data).verdict == "complete"
    assert (tmp_path / "privacy-accounts").stat().st_mode & 0o077 == 0
