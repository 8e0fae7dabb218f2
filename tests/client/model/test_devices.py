import logging

import pytest
import torch

from fedtide_client.model.devices import announce_device, choose_device
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support.training import mlp, start, task_of, trainer_of


@pytest.fixture
def apple(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def test_auto_finds_apples_gpu(apple):
    assert choose_device("auto") == choose_device("mps") == torch.device("mps", 0)


def test_a_float64_model_stays_on_the_cpu_of_a_mac(apple):
    task = task_of(lambda: mlp().double())
    trainer = trainer_of(task, "auto")
    [update] = trainer.train(start(task), LocalWork(1, 1, 4, 0.1), ["a"])
    assert (trainer.model.device.type, update.delta.dtype) == ("cpu", torch.float64)


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu", "Unknown"), ("cuda:x", "Unknown"), ("cuda:99", "missing"), ("mps", "missing")],
)
def test_a_bad_device_gets_a_message(device, message, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match=message):
        trainer_of(task_of(), device=device)


def test_the_chosen_gpu_is_made_current_and_named_in_the_log(monkeypatch, caplog):
    current = []
    for name, function in {
        "device_count": lambda: 2,
        "init": lambda: None,
        "set_device": current.append,
        "get_device_name": lambda device: f"Card {device.index}",
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    caplog.set_level(logging.INFO, "fedtide")
    assert [announce_device("cuda:1")] == current == [torch.device("cuda", 1)]
    assert caplog.messages == ["Computing on cuda:1 (Card 1)."]


def test_the_log_says_why_auto_took_the_cpu(monkeypatch, caplog):
    for backend in torch.cuda, torch.backends.mps:
        monkeypatch.setattr(backend, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    caplog.set_level(logging.INFO, "fedtide")
    announce_device("auto")
    assert caplog.messages == ["Computing on cpu, since torch sees no GPU."]
