import logging
import random
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset, default_collate

from fedtide_client.model.local_model import LocalModel, ModelConfig
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.mlp import find_mlp_layers
from fedtide_client.training.fast.tracer import trace_model
from fedtide_client.training.reference import REFERENCE
from fedtide_proto.messages.training import LocalWork
from support.training import CLIENTS, Net, bits, distance, mlp, points, start, task_of, train, trainer_of

WORK = LocalWork(round=1, steps=3, batch_size=4, lr=0.1)
SHARED = points("shared")
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def around(change, **parts):
    """A task whose model applies `change(net, hidden)` between two linear layers."""

    def forward(net, x):
        return net.last(change(net, net.first(x.view(x.size(0), -1))))

    def model():
        return Net(forward, first=nn.Linear(6, 8), last=nn.Linear(8, 3), **{k: v() for k, v in parts.items()})

    return task_of(model)


def relabelled(change):
    return lambda client: TensorDataset(points(client).tensors[0], change(points(client).tensors[1]))


def activations():
    kinds = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardtanh
    kinds += nn.Hardswish, nn.Hardsigmoid, nn.Softplus, nn.Sigmoid, nn.Tanh
    return nn.ModuleList([*(kind() for kind in kinds), nn.Softmax(0), nn.LogSoftmax(-1)])


def arithmetic(_, h):
    h = (1 - h).abs().clamp(min=0.1).sqrt() + 2 / (h.square() + 1) - (-h).exp().log() * h**2 / 3
    return (h - h.mean(0) + h.sum() / h.numel()).double().float().to(torch.float32)


def shapes(net, h):
    cube = h.unflatten(1, (2, 4)).transpose(1, 2).permute(0, 2, 1).contiguous()
    cube = F.dropout2d(F.relu6(cube[:, :, None]))[:, :, 0]
    cube = net.narrow(cube) @ net.narrow.weight
    h = torch.cat([cube[:, 0], cube[..., -1, :]], dim=1).unsqueeze(1).squeeze(1)
    return torch.stack([h, cube.flatten(1).reshape(-1, 8)]).mean(0)


def residual(net, h):
    out = net.inner(F.relu(h, inplace=True))
    out += h
    return net.inner(out.relu_())


def regression(output, target):
    target = target.float()
    losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss
    return sum(loss(output[:, 0], target) for loss in losses)


def binary(output, target):
    target = target.clamp(max=1).float()
    return F.binary_cross_entropy_with_logits(output[:, 0], target) + F.binary_cross_entropy(
        output[:, 1].sigmoid(), target
    )


def sequence_model(**options):
    layers = nn.Embedding(9, 4, padding_idx=0, **options), nn.Conv1d(8, 4, 1), nn.GroupNorm(2, 4)
    return nn.Sequential(*layers, nn.MaxPool1d(2), nn.AvgPool1d(2), nn.Flatten(), nn.Linear(4, 3))


def masked_gradient():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * 0)
    return model


def frozen_first():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def deep():
    middle = nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8), nn.Tanh()
    return nn.Sequential(nn.Flatten(), mlp(*middle), nn.ReLU())


MLPS = {
    "deep": task_of(deep, client_data=lambda client: points(client, (2, 3))),
    "own forward": around(lambda _, h: h.relu()),
    "one data set": task_of(client_data=lambda client: Subset(SHARED, range(ord(client) % 3, 20, 3))),
}
STACKED = {
    **MLPS,
    "two activations": around(lambda _, h: h.relu().tanh()),
    "skipped activation": around(lambda _, h: (h.relu(), h)[1]),
    "layer used twice": around(lambda net, h: net.inner(net.inner(h)), inner=lambda: nn.Linear(8, 8)),
    "rows mixed": around(lambda net, h: net.inner(h.view(-1, 4)).view(-1, 8), inner=lambda: nn.Linear(4, 4)),
    "smoothed": task_of(loss=nn.CrossEntropyLoss(label_smoothing=0.1)),
    "summed": task_of(loss=nn.CrossEntropyLoss(reduction="sum")),
    "activations": around(lambda net, h: sum(kind(h) for kind in net.kinds), kinds=activations),
    "arithmetic": around(arithmetic),
    "shapes": around(shapes, narrow=lambda: nn.Linear(4, 4, bias=False)),
    "in place": around(residual, inner=lambda: nn.Linear(8, 8)),
    "norms": task_of(lambda: mlp(nn.BatchNorm1d(8), nn.ReLU(), nn.LayerNorm(8))),
    "dropout": task_of(lambda: mlp(nn.Dropout(0.3), nn.Dropout(0), nn.Dropout(0.5, inplace=True))),
    "rows apart": around(lambda net, h: F.dropout(h + net.norm(h), 0.3), norm=lambda: nn.LayerNorm(8)),
    "by batch size": around(lambda _, h: h / len(h)),
    "loss by batch size": task_of(loss=lambda y, t: F.cross_entropy(y, t, label_smoothing=1 / (1 + len(t)))),
    "frozen": task_of(frozen_first),
    "regression": task_of(loss=regression),
    "binary": task_of(loss=binary),
    "nll": task_of(loss=lambda output, target: F.nll_loss(output.log_softmax(1), target.long())),
    "class weights": task_of(loss=nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    "ignored class": task_of(loss=nn.CrossEntropyLoss(ignore_index=2)),
    "soft labels": task_of(client_data=relabelled(lambda labels: F.one_hot(labels, 3).float())),
    "augment": task_of(lambda: mlp(nn.Dropout()), augment=lambda x, _: x + torch.randn(6)),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, h):
        return h

    @staticmethod
    def backward(_, gradient):
        return -gradient


def counting(net, h):
    net.calls += 1
    return h * net.calls


def through_a_view(_, h):
    h[:, :4].mul_(0)
    return h


def without_gradient(_, h):
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def catching(_, h):
    try:
        return h * random.choice([1, 2])
    except Exception:
        return h


def hooked():
    inner = nn.Linear(8, 8)
    inner.register_full_backward_hook(lambda _, inward, __: (inward[0] * 0,))
    return inner


def unseen(_, h):
    with torch._C.DisableTorchFunction():  # As a compiled extension is.
        scale = h.detach().abs()
    return h * scale


SINGLE = {
    "branch on data": around(lambda _, h: h if h.sum() > 0 else -h),
    "value to Python": around(lambda _, h: h * float(h.detach().mean())),
    "shape from data": around(lambda _, h: h / (1 + len(h[h > 0]))),
    "stride from data": around(lambda _, h: h * h[:, :: (h.sum().sigmoid() * 4 + 1).long()].mean()),
    "torch noise": around(lambda _, h: h + torch.randn_like(h)),
    "Python noise": around(lambda _, h: h * 2 if random.random() < 0.5 else h),
    "NumPy noise": around(lambda _, h: h * 2 if np.random.rand() < 0.5 else h),
    "caught refusal": around(catching),
    "counter": around(counting, calls=int),
    "list": around(lambda net, h: net.seen.append(0) or h, seen=list),
    "tensor counter": around(lambda net, h: h * net.calls.add_(1), calls=lambda: torch.zeros(())),
    "wait": around(lambda _, h: time.sleep(0) or h),
    "view written to": around(through_a_view),
    "no_grad": around(without_gradient),
    "own backward": around(lambda _, h: Reversed.apply(h)),
    "backward hook": around(lambda net, h: net.inner(h), inner=hooked),
    "extension": around(unseen),
    "recurrent": around(lambda net, h: net.cell(h), cell=lambda: nn.GRUCell(8, 8)),
    "weights written to": task_of(
        lambda: sequence_model(max_norm=0.5),
        client_data=lambda _: TensorDataset(torch.randint(9, (9, 8)), torch.arange(9) % 3),
    ),
    "gradient hook": task_of(masked_gradient),
    "noisy loss": task_of(loss=lambda output, target: F.cross_entropy(output, target) * random.random()),
}


def assert_close(updates, expected):
    for update, reference in zip(updates, expected, strict=True):
        assert distance(update.delta, reference.delta) < 1e-4
        torch.testing.assert_close(update.float_buffers, reference.float_buffers)
        assert update.int_buffers.tolist() == reference.int_buffers.tolist()
        assert update.loss == pytest.approx(reference.loss, rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STACKED)
def test_fast_engines_agree_with_the_models_own_code(name, caplog):
    caplog.set_level(logging.DEBUG, "fedtide_client.training")
    task = STACKED[name]
    _, expected = train(task, WORK, engine="single")
    for together in (False, True):
        engine, updates = train(task, WORK, together=together)
        assert not caplog.text, "a fast engine gave up"
        assert engine == ("stacked" if name in MLPS or together else "single")
        assert_close(updates, expected)


def test_the_cases_above_cover_every_traceable_call_and_the_hand_written_gradient():
    names, mlps = {}, set()
    for case, task in STACKED.items():
        model = LocalModel(ModelConfig(task, 0, "cpu"))
        signature = tuple(
            (part.shape, part.dtype) for part in default_collate([task.client_data("a")[0]] * 4)
        )
        trace = trace_model(model, signature)
        names[case] = {call.name for call in trace.calls}
        if find_mlp_layers(trace, len(model.parameters)):
            mlps.add(case)
    assert set().union(*names.values()) == operations.TRACEABLE
    assert mlps == set(MLPS)


def test_a_label_of_minus_100_is_ignored_as_torch_ignores_it():
    task = task_of(client_data=relabelled(lambda labels: labels.index_fill(0, torch.arange(5), -100)))
    assert_close(train(task, WORK, together=True)[1], train(task, WORK, engine="single")[1])


@pytest.mark.parametrize("name", SINGLE)
def test_a_model_that_a_trace_would_get_wrong_runs_its_own_code(name):
    engine, updates = train(SINGLE[name], WORK, together=True)
    assert engine == "single"
    assert list(map(bits, updates)) == list(map(bits, train(SINGLE[name], WORK, engine="single")[1]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    [
        "deep",
        "norms",
        "rows apart",
        "by batch size",
        "loss by batch size",
        "class weights",
        "summed",
        "augment",
    ],
)
@pytest.mark.parametrize(
    "changes",
    [
        {"steps": 0, "epochs": 1},
        {"steps": 0, "epochs": 2, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1},
        {"steps": 0, "epochs": 2, "momentum": 0.9, "mu": 0.1, "clip": 1.0},
        {"steps": 5, "epochs": 1},
        {"shuffle": True},
    ],
    ids=["epoch", "adamw", "momentum", "equal steps", "shuffle"],
)
def test_uneven_clients_are_stacked_and_each_takes_its_own_steps(name, changes, monkeypatch):
    counts, shape = (
        dict(zip("abcdef", (7, 23, 3, 12, 23, 9), strict=True)),
        (2, 3) if name == "deep" else (6,),
    )
    task = replace(STACKED[name], client_data=lambda client: points(client, shape, counts[client]))
    if name == "norms":  # Adam would turn the rounding of a bias before BatchNorm into whole steps.
        task = replace(task, model=lambda: mlp(nn.Tanh(), nn.BatchNorm1d(8)))
    work = replace(WORK, **changes)
    expected = train(task, work, list(counts), engine="single")[1]
    monkeypatch.setattr(REFERENCE, "train", None)
    engine, updates = train(task, work, list(counts), together=True)
    assert engine == "stacked"
    assert_close(updates, expected)
    assert [(own.steps, own.epoch_steps) for own in updates] == [
        (own.steps, own.epoch_steps) for own in expected
    ]


def test_a_large_model_is_not_stacked():
    task = task_of(lambda: nn.Sequential(nn.Linear(6, 90_000), nn.GELU(), nn.Linear(90_000, 3)))
    trainer = trainer_of(task, together=True)
    trainer.prepare("a", WORK)
    assert trainer.block_size == 1


def test_one_clients_nan_stays_out_of_the_rest_of_its_block():
    def load(client):
        inputs, targets = points(client).tensors
        return TensorDataset(inputs * (torch.nan if client == "a" else 1), targets)

    task, work = replace(STACKED["norms"], client_data=load), replace(WORK, clip=0.1)
    engine, updates = train(task, work, together=True)
    assert engine == "stacked"
    assert updates[0].delta.isnan().all()
    assert_close(updates[1:], train(task, work, CLIENTS[1:], engine="single")[1])


@pytest.mark.parametrize("together", [False, True])
def test_shapes_may_differ_between_clients_and_between_batches(together):
    def load(client):
        lengths = {"a": [2] * 9, "b": [5] * 9, "c": range(1, 10)}[client]
        return [(torch.randn(length, 6), length % 3) for length in lengths]

    def pad(examples):
        inputs, targets = zip(*examples, strict=True)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(targets)

    def model():
        return Net(lambda net, x: net.body(x).sum(1) / x.size(1), body=mlp())

    task = task_of(model, client_data=load, collate=pad)
    assert_close(train(task, WORK, together=together)[1], train(task, WORK, engine="single")[1])


def test_a_trainer_follows_a_change_of_batch_size():
    task = around(lambda _, h: h / h.size(0))
    trainer = trainer_of(task, together=True)
    for work in (WORK, replace(WORK, batch_size=1), replace(WORK, batch_size="full")):
        assert_close(trainer.train(start(task), work, CLIENTS), train(task, work, engine="single")[1])
