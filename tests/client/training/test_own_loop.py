"""A task's own `train`."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import fedtide
from fedtide_proto.messages.training import LocalWork
from support.training import mlp, points, task_of, train

EXPERIMENT = {"rounds": 6, "clients": {"count": 3}, "local": {"steps": 2, "batch_size": "full", "lr": 0.1}}
WORK = LocalWork(1, 2, 4, 0.1)


def full_batches(model, data, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    for _ in range(context.steps or context.epochs):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.tensors[0]), data.tensors[1])
        loss.backward()
        optimizer.step()
    return {"loss": loss, "client": int(context.client)}


def normalised():
    return mlp(nn.BatchNorm1d(8))


@pytest.mark.parametrize("strategy", ["auto", "fedavg", "fedadam", "fedvarp"])
def test_it_gives_what_the_built_in_loop_gives_for_the_same_steps(strategy, tmp_path):
    overrides = {"strategy.name": strategy, "local.schedule": "cosine", "clients.per_round": 2}
    own, built_in = (
        fedtide.simulate(EXPERIMENT, overrides=overrides, task=task, out=tmp_path / str(number))
        for number, task in enumerate(
            [
                task_of(lambda: normalised().double(), train=lambda m, d, c: full_batches(m, doubled(d), c)),
                task_of(lambda: normalised().double()),
            ]
        )
    )
    torch.testing.assert_close(own.state_dict(), built_in.state_dict())


def doubled(data):
    return type(data)(data.tensors[0].double(), data.tensors[1])


def test_the_ledger_has_its_steps_and_metrics_and_a_resumed_run_has_the_same_bits(tmp_path):
    def shuffling(model, data, context):
        rows = torch.randperm(len(data), generator=context.generator)[:8]
        return full_batches(model, type(data)(*data[rows]), context)

    task = task_of(lambda: mlp(nn.Dropout()), train=shuffling)
    whole = fedtide.simulate(EXPERIMENT, task=task, out=tmp_path / "whole")
    fedtide.simulate(EXPERIMENT, overrides={"rounds": 2}, task=task, out=tmp_path / "parts")
    resumed = fedtide.simulate(EXPERIMENT, task=task, out=tmp_path / "parts", resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    last = json.loads((tmp_path / "parts/rounds.jsonl").read_text().splitlines()[-1])
    assert (last["steps"], last["train_metrics"]) == (2, {"client": 1.0})
    assert 0.5 < last["train_loss"] < 2


def test_the_context_describes_the_round():
    seen = []
    task = task_of(train=lambda model, data, context: seen.append((model.training, context)))
    train(task, LocalWork(7, 0, "full", 0.25, epochs=3), ["b"])
    [(training, context)] = seen
    assert training
    assert vars(context) | {"generator": None} == {
        **{"round": 7, "client": "b", "lr": 0.25, "steps": None, "epochs": 3, "batch_size": 20},
        **{"device": torch.device("cpu"), "generator": None},
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data.tensors,
        lambda data: dict(zip("xy", data.tensors, strict=True)),
        lambda data: DataLoader(data, 8),
        lambda data: ["some text"] * len(data),
        lambda data: data.tensors[0].numpy(),
    ],
)
def test_it_gets_whatever_client_data_returned(wrap):
    data, seen = wrap(points("a")), []
    task = task_of(
        loss=None, client_data=lambda _: data, train=lambda model, given, context: seen.append(given)
    )
    [update] = train(task, WORK, ["a"])[1]
    assert (seen[0] is data, update.examples, update.steps) == (True, 20, 0)


def test_a_loss_that_it_does_not_report_is_measured():
    [update] = train(task_of(train=lambda *_: None), LocalWork(1, 1, 4, 0.1), ["a"])[1]
    assert update.loss == pytest.approx(train(task_of(), LocalWork(1, 1, 4, 0.1), ["a"])[1][0].loss)


def test_what_it_does_to_the_model_besides_training_reaches_no_other_client():
    def meddling(model, data, context):
        assert all(
            p.requires_grad and p.grad is None and p.dtype == torch.float32 for p in model.parameters()
        )
        assert model(data.tensors[0]).any()
        full_batches(model, data, context)
        model[0].requires_grad_(False)
        model.register_forward_hook(lambda *_: torch.zeros(1))
        model.double().eval()

    first, again = train(task_of(train=meddling), WORK, ["1", "1"])[1]
    assert torch.equal(first.delta, again.delta)


def test_a_model_in_half_precision_that_it_leaves_alone_does_not_move(tmp_path):
    def once(model, data, context):
        if context.round == 1:
            model.bias.data += int(context.client) / 64

    task = task_of(lambda: nn.Linear(6, 3).bfloat16(), train=once)
    fedtide.simulate(
        EXPERIMENT,
        overrides={"strategy.name": "fedavg", "clients.target": [1, 2, 4]},
        task=task,
        out=tmp_path,
    )
    norms = [json.loads(line)["update_norm"] for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert norms[0] > 0 == max(norms[1:])


def overwriting(model, data, context):
    model[0].bias.data += 1


def unfreezing(model, data, context):
    overwriting(model.requires_grad_(True), data, context)


def partly_frozen():
    return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), mlp())


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({}, {"strategy.name": "scaffold"}, "scaffold must control the local step"),
        ({}, {"strategy.name": "fedprox", "strategy.mu": 0.1}, "fedprox must control the local step"),
        ({}, {"probes.every": 2}, r"Remove \[probes\]"),
        ({}, {"local.clip": 1.0}, r"would ignore local\.clip"),
        ({}, {"local.precision": "bfloat16"}, r"would ignore local\.precision"),
        ({"augment": lambda x, _: x}, {}, "would ignore `augment`"),
        ({"train": lambda model, *_: model}, {}, "returned Sequential. Train the model in place"),
        ({"train": lambda *_: {"losses": [1, 2]}}, {}, "'losses' .* is not a number"),
        ({"train": overwriting, "model": partly_frozen}, {}, r"changed the frozen 0\.bias"),
        ({"train": unfreezing, "model": partly_frozen}, {}, r"unfreezes '0\.bias'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(fields, overrides, message, tmp_path):
    with pytest.raises(fedtide.InputError, match=message):
        fedtide.simulate(
            EXPERIMENT, overrides=overrides, task=replace(task_of(train=full_batches), **fields), out=tmp_path
        )
