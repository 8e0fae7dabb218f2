"""A GPU gives what the CPU gives, in every engine, in evaluation, in probes and under DP-SGD."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fedtide.runtime.initial_model import initial_model
from fedtide_client.model.built import build_model
from fedtide_client.model.inspection import whole_set
from fedtide_client.model.inspection.layout import layout_of
from fedtide_client.probes.measurement import answer_probe
from fedtide_proto import secret_randomness
from fedtide_proto.errors import InputError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.training import LocalWork
from support.gpu import GPU, IS_FAKE, relabelled, simulate
from support.layers import LAYERS
from support.losses import LOSSES
from support.training import Net, distance, mlp, points, start, task_of, train, trainer_of

WORK = LocalWork(1, 3, 8, 0.05)
PRIVATE = {
    "privacy": {"unit": "example", "epsilon": 4, "delta": 1e-5, "clip": 0.5},
    "local.batch_size": "full",
}
WEIGHTS = torch.tensor([1.0, 2.0, 3.0])
LACKED_BY_THE_FAKE = ("sparse", "lazy", "recurrent")
RANDOM = ("dropout", "frozen", "scripted", "compiled", "attention")


def assert_as_on_the_cpu(task, overrides=()):
    found, expected = (simulate(task, overrides, device) for device in ("auto", "cpu"))
    assert found.verdict == expected.verdict == "complete"
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-3)
    return json.loads((found.directory / "run.json").read_text())


def evaluated(*model, **fields):
    return task_of(*model, **{"test_data": lambda: points("test", count=300)} | fields)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(secret_randomness, "normal", lambda count, _: torch.zeros(count, dtype=torch.float64))


def own_loop(model, data, context):
    inputs, targets = (tensor.to(context.device) for tensor in data.tensors)
    F.cross_entropy(model(inputs), targets).backward()
    torch.optim.SGD(model.parameters(), context.lr).step()


@pytest.mark.parametrize(
    ("engine", "fields", "overrides"),
    [
        ("stacked", {}, {}),
        ("stacked", {}, {"strategy.name": "scaffold"}),
        ("single", {}, {"local.engine": "single", "strategy.name": "fedprox", "strategy.mu": 0.1}),
        (
            "single",
            {},
            {"local.engine": "single", "local.accumulate": 2, "local.momentum": 0.9, "local.clip": 0.1},
        ),
        ("own", {"train": own_loop}, {}),
    ],
)
def test_each_engine_and_the_device_that_the_run_names(engine, fields, overrides, caplog):
    caplog.set_level(logging.INFO, "fedtide")
    facts = assert_as_on_the_cpu(evaluated(lambda: mlp(nn.ReLU()), **fields), overrides)
    assert (facts["engine"], facts["device"]) == (engine, str(GPU))
    assert f"on {GPU}" in caplog.text


def test_a_convolution_in_epochs_of_uneven_clients():
    def model():
        return nn.Sequential(
            nn.Conv2d(1, 2, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 3)
        )

    def images(client):
        return points(client, (1, 6, 6), 11 + 9 * int(client))

    task = task_of(model, client_data=images, client_test_data=images)
    assert_as_on_the_cpu(task, {"local.epochs": 1})


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    "kind", [k for k in LAYERS if not (IS_FAKE and any(w in k for w in LACKED_BY_THE_FAKE))]
)
def test_each_kind_of_layer(kind):
    task = task_of(lambda: nn.Sequential(nn.Linear(6, 6), LAYERS[kind](), nn.Linear(6, 3)))
    layout, state, frozen = initial_model(task, 0, None, clients=["a"])
    found, expected = (
        trainer_of(task, device, frozen, layout, together=True).train(state, WORK, ["a", "b"])[1]
        for device in ("auto", "cpu")
    )
    assert not isinstance(found, Exception), found
    if IS_FAKE or not any(word in kind for word in RANDOM):  # CUDA draws other random numbers.
        assert distance(found.delta, expected.delta) < 1e-3
        torch.testing.assert_close(found.float_buffers, expected.float_buffers, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_kind_of_loss_in_a_full_batch_that_may_be_split(loss):
    task = evaluated(loss=LOSSES[loss], client_data=lambda client: points(client, count=300))
    assert_as_on_the_cpu(
        task, {"rounds": 1, "clients.count": 1, "local.batch_size": "full", "local.lr": 1e-3}
    )


@pytest.mark.parametrize("small_bytes", [whole_set.SMALL_BYTES, 0])
def test_metrics_that_hold_cpu_tensors_or_call_numpy(small_bytes, monkeypatch):
    monkeypatch.setattr(whole_set, "SMALL_BYTES", small_bytes)
    metrics = {
        "auc": lambda output, target: roc_auc_score(np.asarray(target) == 1, output[:, 1].numpy()),
        "cost": lambda output, target: (WEIGHTS[target] * (output.argmax(1) != target)).mean(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
    }
    assert_as_on_the_cpu(evaluated(metrics=metrics), {"rounds": 1})


def by_advice(output, target):
    return (WEIGHTS[target] * F.cross_entropy(output, target, reduction="none")).mean()


@pytest.mark.parametrize(
    ("fields", "overrides"),
    [
        ({"loss": lambda output, target: F.cross_entropy(output, target, WEIGHTS)}, {}),
        ({"loss": lambda output, target: F.cross_entropy(output, target, WEIGHTS)}, {"local.accumulate": 2}),
        ({"loss": by_advice}, PRIVATE),
        ({"model": lambda: Net(lambda net, x: net.body(x) * net.scale, scale=WEIGHTS, body=mlp())}, {}),
    ],
)
def test_a_loss_or_a_model_that_holds_a_cpu_tensor(fields, overrides, no_noise):
    assert_as_on_the_cpu(evaluated(**fields), overrides)


def test_a_write_to_a_cpu_tensor_is_kept():
    counts = torch.zeros(3)

    def loss(output, target):
        counts.add_(F.one_hot(target, 3).sum(0))
        return F.cross_entropy(output, target)

    train(task_of(loss=loss), WORK, ["a"], device="auto", engine="single")
    assert counts.sum() == WORK.steps * WORK.batch_size


def zero_on_the_cpu(output, target):
    return F.cross_entropy(output, target) if (target >= 0).any() else torch.tensor(0.0)


def masked_by_hand(output, target):
    losses = F.cross_entropy(output, target.clamp(min=0), reduction="none")
    return (losses * (target >= 0)).sum() / (target >= 0).sum()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loss", [F.cross_entropy, zero_on_the_cpu, masked_by_hand])
def test_batches_with_no_label(loss, accumulate):
    task = task_of(loss=loss, client_data=relabelled(lambda labels, _: labels.where(labels == 1, -100)))
    work = replace(WORK, steps=8, batch_size=2, accumulate=accumulate, momentum=0.5)
    found, expected = (train(task, work, device=device, engine="single")[1] for device in ("auto", "cpu"))
    assert max(distance(a.delta, b.delta) for a, b in zip(found, expected, strict=True)) < 1e-4
    assert [update.loss for update in found] == pytest.approx([update.loss for update in expected], rel=1e-4)


def test_a_float16_loss_is_scaled_without_overflow():
    def loss(output, target):
        return output.half().gather(1, target[:, None]).mean()

    found, exact = (
        train(task_of(loss=loss), replace(WORK, precision=precision), ["a"], device="auto")[1][0]
        for precision in ("float16", "float32")
    )
    assert distance(found.delta, exact.delta) < 0.01


def test_a_probe():
    task = task_of()
    format, state = training.NativeFormat(layout_of(build_model(task, 0))), start(task)
    request = probe.write_request(format.write_model(state), WORK, probe.Request(7, 64, 1000.0))
    found, expected = (
        probe.read_reading(
            answer_probe(trainer_of(task, device), format, "a", request), len(state.parameters)
        )
        for device in ("auto", "cpu")
    )
    torch.testing.assert_close(found.sketches, expected.sketches, rtol=1e-3, atol=1e-5)
    assert found[1].smoothness == pytest.approx(expected[1].smoothness, rel=0.02)


@pytest.mark.parametrize("engine", ["auto", "single"])
def test_dp_sgd_clips_and_leaves_out_an_example_that_is_not_finite(engine, no_noise):
    def data(client):
        inputs, labels = points(client, count=12).tensors
        inputs[0], inputs[1] = torch.nan, 1e4
        return TensorDataset(inputs, labels)

    assert_as_on_the_cpu(task_of(client_data=data), PRIVATE | {"local.engine": engine, "clients.count": 1})


def test_noise_is_made_on_the_device():
    with GPU:
        noise = secret_randomness.normal(40_000, 3.0)
    assert (noise.device, noise.dtype) == (GPU, torch.float64)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 3), abs=0.1)  # Over 6 deviations.


class Spread(nn.Module):
    """Its halves are on two devices, and it moves its activations as accelerate's hooks do."""

    def __init__(self, first):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6).to(first), nn.Linear(6, 3)
        self.hf_device_map = {"first": first, "second": "cpu"}

    def forward(self, x):
        assert self.second.weight.is_cpu
        return self.second(self.first(x).cpu()).to(x.device)


@pytest.mark.parametrize("overrides", [{"local.optimizer": "adamw", "local.clip": 1.0}, PRIVATE])
def test_a_device_map_over_two_devices_is_kept(overrides, no_noise):
    overrides = overrides | {"clients.count": 1, "rounds": 1}
    found, expected = (
        simulate(evaluated(lambda first=first: Spread(first)), overrides, device)
        for first, device in ((GPU, "auto"), ("cpu", "cpu"))
    )
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)


def test_only_a_hugging_face_model_stays_on_the_gpu_where_the_task_put_it(caplog):
    class Pretrained(nn.Linear):
        from_pretrained = None

    for kind, device in (Pretrained, GPU), (nn.Linear, torch.device("cpu")):
        trainer = trainer_of(task_of(lambda kind=kind: nn.Sequential(kind(6, 6).to(GPU), nn.Linear(6, 3))))
        trainer.examples("a")
        assert {parameter.device for parameter in trainer.model.parameters} == {device}
    assert f"computes on {GPU}, and not on cpu" in caplog.text


def test_an_offloaded_model_is_refused():
    with pytest.raises(InputError, match="`device_map` offloads"):
        simulate(task_of(lambda: nn.Sequential(nn.Linear(6, 6, device="meta"), nn.Linear(6, 3))))


def test_data_that_is_already_on_the_device():
    def data(client):
        return DataLoader(TensorDataset(*(tensor.to(GPU) for tensor in points(client).tensors)), 8)

    assert_as_on_the_cpu(task_of(client_data=data))
