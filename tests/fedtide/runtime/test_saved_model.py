"""The saved models are those that were trained."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedtide
from fedtide.experiment.loading import load_experiment
from fedtide.runtime.saved_model import evaluate_models


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.temperature, self.offset = 1.0, torch.zeros(2)

    def forward(self, inputs):
        if self.training:
            self.temperature *= 0.9
            self.offset = self.offset + torch.tensor([0.1, 0.0])
        return super().forward(inputs) / self.temperature + self.offset


def make_task():
    inputs = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return fedtide.Task(
        model=Annealed, loss=F.cross_entropy, client_data=lambda id: rows, test_data=lambda: rows
    )


def make_recipe(log_to: str):
    return fedtide.Recipe()


EXPERIMENT = {"rounds": 2, "task": {"name": f"{__file__}:make_task"}, "clients": {"count": 2}}


def test_state_outside_the_state_dict_is_loaded_with_the_model(tmp_path):
    result = fedtide.simulate(EXPERIMENT, out=tmp_path / "first")
    inputs, targets = make_task().test_data().tensors
    assert list(result.state_dict()) == ["bias", "weight"]
    assert result.model().temperature == pytest.approx(0.9**20)
    assert F.cross_entropy(result.model()(inputs), targets).item() == pytest.approx(result.metrics["loss"])
    second = fedtide.simulate(EXPERIMENT | {"start_from": str(result.directory)}, out=tmp_path / "second")
    assert second.model().temperature == pytest.approx(0.9**40, rel=1e-5)


def test_a_saved_model_is_evaluated_with_the_runs_own_counts_of_examples(tmp_path):
    def rows(id):
        count = int(torch.randint(2, 200, ()))
        return TensorDataset(torch.ones(count, 1), torch.full((count, 1), float(id)))

    task = fedtide.Task(
        model=lambda: nn.Linear(1, 1), loss=F.mse_loss, client_data=rows, client_test_data=rows
    )
    experiment = {"rounds": 1, "seed": 1, "clients": {"count": 3, "target": "examples"}}
    result = fedtide.simulate(experiment, task=task, out=tmp_path)
    metrics = evaluate_models(tmp_path, load_experiment(tmp_path), task, dict.fromkeys("012"), "cpu")
    assert metrics["loss"] == pytest.approx(result.metrics["loss"])


def test_an_experiment_is_the_owners_alone_if_a_strategys_option_may_be_secret(tmp_path):
    strategy = {"name": f"{__file__}:make_recipe", "log_to": "postgres://user:password@host/db"}
    run = fedtide.simulate(EXPERIMENT | {"strategy": strategy}, out=tmp_path).directory
    assert (run / "experiment.toml").stat().st_mode & 0o077 == 0
