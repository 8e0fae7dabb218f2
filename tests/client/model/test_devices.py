import pytest
import torch

from fedtide_client.model.devices import choose_device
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
