"""A 4-bit or 8-bit bitsandbytes base under trainable layers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import fedtide
from fedtide.runtime.initial_model import initial_model
from fedtide_client.model.built import build_model
from fedtide_proto.messages.training import LocalWork
from support.quantised import quantised
from support.training import distance, evaluator_of, points, trainer_of

KINDS = pytest.mark.parametrize("kind", ["nf4", "nested fp4", "int8"])
WORK = LocalWork(1, 3, "full", 0.1)


@KINDS
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_trains_as_in_a_plain_loop_and_only_the_trainable_layers_travel(kind, precision):
    task = quantised(kind)
    model, (inputs, targets) = build_model(task, 0), points("a").tensors
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before, optimizer = parameters_to_vector(trainable).detach(), torch.optim.SGD(trainable, WORK.lr)
    for _ in range(WORK.steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()

    layout, state, frozen = initial_model(task, 0, None, clients=["a"])
    assert list(map(len, state)) == [len(before), 0, 0]
    trainer = trainer_of(task, frozen=frozen, layout=layout)
    _, update = trainer.train(state, replace(WORK, precision=precision), ["b", "a"])
    assert distance(update.delta, parameters_to_vector(trainable).detach() - before) < 1e-3


@KINDS
def test_a_client_with_another_base_takes_the_servers_with_its_scales(kind):
    layout, state, frozen = initial_model(quantised(kind), 0, None)
    own, servers, taken = (
        evaluator_of(quantised(kind, scale), given, layout).evaluate(state).metrics["loss"]
        for scale, given in ((5.0, None), (1.0, None), (5.0, frozen))
    )
    assert taken == servers != own
    assert trainer_of(quantised(kind, 5.0), "cpu", frozen, layout).train(state, WORK, ["a"])[0].norm > 0


@pytest.mark.parametrize("save_frozen", [True, False])
def test_a_stored_run_whose_scales_were_buffers_resumes_and_can_be_started_from(
    save_frozen, tmp_path, monkeypatch
):
    def simulate(out, **overrides):
        experiment = {"rounds": 2, "clients": {"count": 2}, "save_frozen": save_frozen} | overrides
        out, task = tmp_path / out, quantised("nested fp4")
        return fedtide.simulate(experiment, task=task, out=out, resume=out.exists(), device="cpu").metrics[
            "loss"
        ]

    with monkeypatch.context() as earlier:
        earlier.setattr(
            "fedtide_client.model.inspection.layout.quantised", SimpleNamespace(is_scale=lambda _: False)
        )
        first = simulate("stored", rounds=1)
    assert simulate("next", start_from=str(tmp_path / "stored"), local={"lr": 1e-9}) == pytest.approx(first)
    assert simulate("stored") == pytest.approx(simulate("whole"))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_hugging_face_model_under_lora_trains_and_its_run_opens(bits, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=8, initializer_range=0.1, **sizes)).save_pretrained(
        tmp_path / "base"
    )
    options = {f"load_in_{bits}bit": True, "bnb_4bit_use_double_quant": True}

    def model():
        config = BitsAndBytesConfig(**options)
        base = LlamaForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=config, device_map="cpu"
        )
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"]))

    tokens = (torch.arange(8)[:, None] + torch.arange(6)) % 8
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    task = fedtide.Task(model=model, client_data=lambda _: rows, test_data=lambda: rows)
    local = {"steps": 4, "batch_size": "full", "optimizer": "adamw", "lr": 0.02}
    experiment = {"rounds": 2, "clients": {"count": 2}, "local": local}
    result = fedtide.simulate(experiment, task=task, out=tmp_path / "run", device="cpu")
    layout = initial_model(task, 0, None)[0]
    assert all("lora_" in spec.names[0] for spec in layout.specs if spec.role != "frozen")
    with torch.no_grad():
        first, last = (net(input_ids=tokens, labels=tokens).loss.item() for net in (model(), result.model()))
    assert result.metrics["loss"] == pytest.approx(last, rel=1e-4)
    assert last < first / 2
