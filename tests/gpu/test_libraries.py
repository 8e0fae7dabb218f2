"""bitsandbytes, and Hugging Face's Trainer as the example sets it up."""

import runpy
from pathlib import Path

import pytest
import torch

from fedtide.runtime.initial_model import initial_model
from fedtide_proto.messages.training import LocalWork
from support.gpu import GPU
from support.quantised import quantised
from support.training import distance, trainer_of


@pytest.mark.parametrize("kind", ["nested fp4", "int8"])
def test_a_quantised_layer_moves_with_its_scales(kind):
    layout, state, frozen = initial_model(task := quantised(kind), 0, None)
    found, expected = (
        trainer_of(task, device, frozen, layout, engine="single").train(
            state, LocalWork(1, 2, 8, 0.1), ["a"]
        )[0]
        for device in ("auto", "cpu")
    )
    assert not isinstance(found, Exception), found
    assert distance(found.delta, expected.delta) < 0.05


def test_the_trainer_example_stays_on_its_device_with_its_own_batch_size(monkeypatch, tmp_path):
    from transformers import Trainer

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/lora/task.py"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.append((len(x), x.device, self.weight.device))
            return {"loss": super().forward(x).mean()}

    options = {
        "per_device_train_batch_size": 2,
        "max_steps": 2,
        "optim": "sgd",
        "dataloader_pin_memory": False,
    }
    arguments = example["arguments_on"](GPU)(tmp_path, save_strategy="no", report_to="none", **options)
    Trainer(Model(2, 1).to(GPU), arguments, train_dataset=[{"x": torch.ones(2)}] * 16).train()
    assert seen == [(2, GPU, GPU)] * 2
