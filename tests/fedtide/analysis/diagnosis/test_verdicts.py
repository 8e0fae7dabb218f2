"""The first finding of real runs: bad ones get the right one, and healthy ones get none."""

import contextlib
import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedtide
from fedtide.experiment.loading import parse_settings
from fedtide_proto import secret_randomness
from support import bowls
from support.ledgers import advised, diagnosed, printed, problems, read_ledger

ALWAYS = {"availability.kind": "always"}
UNEVEN = {"availability": {"kind": "bernoulli", "probability": [0.1, 0.1, 0.1, 0.9]}}
TWENTY = {"clients.count": 20, "rounds": 30}


def shifted_inputs():
    def data(client):
        inputs = torch.randn(64, 1) + 10 * int(client)
        return TensorDataset(inputs, torch.zeros(64, 1))

    return fedtide.Task(
        model=lambda: nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)), loss=F.mse_loss, client_data=data
    )


def four_values():
    """No test data, and losses that differ much between clients."""
    return fedtide.Task(
        model=lambda: bowls.Point([0.0]),
        loss=lambda x, centre: (x - centre).square().mean() / 2,
        client_data=lambda id: [(torch.zeros(1), torch.tensor([10.0 * (int(id) % 4)]).double())] * 4,
    )


def line(inputs=1.0, labels=1.0):
    """Client 7's inputs and labels are multiplied by these."""

    def data(client):
        x = torch.randn(100, 3)
        y = x @ torch.tensor([[1.0], [2.0], [3.0]]) + torch.randn(100, 1) / 10
        return TensorDataset(x * inputs, y * labels) if client == "7" else TensorDataset(x, y)

    return fedtide.Task(
        model=lambda: nn.Linear(3, 1, bias=False),
        loss=F.mse_loss,
        client_data=data,
        test_data=lambda: data(""),
    )


def pixels(scale=1.0):
    """Client 3's pixels are multiplied by this."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16

    def part(n):
        return TensorDataset(images[n::5] * (scale if n == 3 else 1), labels[n::5])

    return fedtide.Task(
        model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        loss=F.cross_entropy,
        client_data=lambda id: part(int(id)),
        test_data=lambda: part(4),
    )


def train(folder, task, settings):
    """FedAvg on this task, or on the demo."""
    source = {"task": {"name": "digits"}, "clients": {"count": 4}} if task else "demo"
    overrides = {"rounds": 50, "strategy.name": "fedavg"} | settings
    with contextlib.suppress(fedtide.DivergenceError):
        fedtide.simulate(source, overrides=overrides, task=task and task(), out=folder, workers=1)
    return diagnosed(folder)


BAD = {
    # Name: the task, its settings, the first problem, the clients that it names, and the first advice.
    "uneven-batchnorm": (shifted_inputs, UNEVEN | {"rounds": 100}, "biased", [], "strategy.name=auto"),
    "unscaled-pixels": (lambda: pixels(255), {}, "outlier", ["3"], "strategy.screen=true"),
    "large-labels": (lambda: line(labels=100), TWENTY, "outlier", ["7"], "strategy.screen=true"),
    "large-labels-leave": (
        lambda: line(labels=100),
        TWENTY | {"availability.leave": {"7": 6}},
        *("outlier", ["7"], "strategy.screen=true"),
    ),
    "large-inputs": (
        lambda: line(inputs=10),
        TWENTY | {"evaluation.every": 2},
        "outlier",
        ["7"],
        "strategy.screen=true",
    ),
    "set-aside": (lambda: line(labels=100), TWENTY | {"strategy.name": "auto"}, "incomplete", ["7"], None),
    "huge-step": (None, {"local.lr": 3000}, "not-learnt", [], "local.lr=0.1"),
    "large-step": (None, {"local.lr": 3}, "not-learnt", [], "local.lr=0.1"),
    "huge-step-own-task": (pixels, {"local.lr": 30}, "not-learnt", [], "local.lr=0.1"),
    "diverging-step": (line, {"local.lr": 1.2}, "diverged", [], "local.lr=0.1"),
    "huge-server-step": (
        pixels,
        {"strategy": {"name": "fedadam", "server_lr": 10}},
        *("worse", [], "strategy.server_lr=1.0"),
    ),
    "tiny-step": (None, {"local.lr": 1e-6}, "not-learnt", [], "local.lr=0.01"),
    "tiny-step-regression": (line, {"local.lr": 1e-7}, "not-learnt", [], "local.lr=0.01"),
    "tiny-step-no-test-data": (
        four_values,
        {"local.lr": 1e-7, "clients.per_round": 1},
        *("not-learnt", [], "local.lr=0.01"),
    ),
    "small-step": (None, ALWAYS | {"local.lr": 2e-3}, "slow", [], "local.lr=0.01"),
    "drowned-in-noise": (
        None,
        ALWAYS | {"privacy": {"unit": "client", "epsilon": 8, "delta": 1e-5, "clip": 0.3}},
        *("worse", [], "privacy.clip=0.03"),
    ),
    "drowned-under-an-adaptive-clip": (
        None,
        ALWAYS | {"privacy": {"unit": "client", "epsilon": 8, "delta": 1e-5}},
        *("worse", [], "local.lr=0.003"),
    ),
    "half-a-cycle": (None, {"rounds": 20}, "cycle", [], "strategy.name=auto"),
    "one-cycle": (None, {"rounds": 40}, "cycle", [], "strategy.name=auto"),
    "one-cycle-memory": (None, {"rounds": 40, "strategy.name": "mifa"}, "biased", [], "strategy.name=auto"),
    "few-uneven-rounds": (four_values, UNEVEN | {"rounds": 11}, "biased", [], "strategy.name=auto"),
    "three-rounds": (pixels, {"rounds": 3}, "too-short", [], None),
}
HEALTHY = {
    "demo": (None, {"rounds": 200, "strategy.name": "auto"}),
    "always-online": (None, ALWAYS | {"rounds": 100}),
    "adamw-cosine": (pixels, {"local": {"optimizer": "adamw", "schedule": "cosine", "lr": 0.003}}),
    "fedadam": (pixels, {"strategy.name": "fedadam"}),
    "classifier": (pixels, {}),
    "regression": (line, TWENTY),
    "settled-before-any-evaluation": (line, {"evaluation.every": 20, "rounds": 60}),
    "batchnorm": (shifted_inputs, {}),
    "uneven-batchnorm-auto": (shifted_inputs, UNEVEN | {"rounds": 200, "strategy.name": "auto"}),
    "large-roster-auto": (
        four_values,
        {"rounds": 120, "clients": {"count": 2_000, "per_round": 5}, "strategy.name": "auto"},
    ),
    "large-roster": (
        four_values,
        {"rounds": 100, "clients": {"count": 10_000, "per_round": 10}, "local.steps": 2},
    ),
    "buffered": (pixels, {"strategy.name": "auto", "server.buffer": 2, "availability.seconds": [1, 4]}),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_run_gets_the_right_first_finding(tmp_path, name, monkeypatch):
    monkeypatch.setattr(secret_randomness, "os", SimpleNamespace(urandom=random.Random(0).randbytes))
    task, settings, kind, clients, advice = BAD[name]
    diagnosis = train(tmp_path, task, settings)
    first = diagnosis["problems"][0]
    assert (first["kind"], list(first["clients"]), [*advised(diagnosis), None][0]) == (kind, clients, advice)
    text = printed(tmp_path)
    assert f"Verdict {first['text']}" in text
    assert "Nothing to change" not in text
    for id in diagnosis["starved"]:
        assert diagnosis["clients"][id]["realised"] < 1.1 * diagnosis["clients"][id]["target"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_alarm(tmp_path, name):
    diagnosis = train(tmp_path, *HEALTHY[name])
    assert (diagnosis["learning"], problems(diagnosis), advised(diagnosis)) == ("learnt", [], [])


@pytest.mark.parametrize("name", ["unscaled-pixels", "huge-step-own-task", "tiny-step-regression"])
def test_the_model_learns_once_the_advice_is_followed(tmp_path, name):
    task, settings, *_ = BAD[name]
    advice = parse_settings(advised(train(tmp_path / "before", task, settings)))
    assert train(tmp_path / "after", task, settings | advice)["learning"] == "learnt"


def test_batchnorm_statistics_are_biased_although_memory_corrects_the_parameters(tmp_path):
    diagnosis = train(tmp_path, shifted_inputs, UNEVEN | {"rounds": 200, "strategy.name": "mifa"})
    assert problems(diagnosis)[0] == "statistics"
    # The same weights are no fault if the statistics never change, as in a frozen backbone.
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "averaged.safetensors")
    assert "statistics" not in problems(diagnosed(tmp_path))


@pytest.mark.parametrize(("name", "kind"), [("unscaled-pixels", "not-learnt"), ("large-labels", "worse")])
def test_without_norms_a_spoilt_model_is_found_and_screening_advised(tmp_path, name, kind):
    train(tmp_path, *BAD[name][:2])
    lines = [{key: own[key] for key in own.keys() - {"norms", "losses"}} for own in read_ledger(tmp_path)]
    (tmp_path / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    diagnosis = diagnosed(tmp_path)
    assert (problems(diagnosis), advised(diagnosis)[0]) == ([kind], "strategy.screen=true")


def test_secure_sums_that_are_mostly_void_are_blamed_on_the_smallest_cohort(tmp_path):
    rare = {"kind": "bernoulli", "probability": 0.3}
    train(tmp_path, pixels, {"privacy.secure_aggregation": True, "availability": rare})
    assert "Get more clients online together, or lower privacy.min_cohort." in printed(tmp_path)
