"""The LoRA example, from pretrained weights to a folder that peft loads, with a tiny model as the base."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedtide

EXAMPLE = Path(__file__).parents[2] / "examples/lora"
SHORT = {"rounds": 4, "local.batch_size": 48, "local.lr": 0.02}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("base")
    words = sorted(set(re.findall(r"[a-z]+", (EXAMPLE / "task.py").read_text().lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokens), initializer_range=0.3, **sizes)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE / "task.py"))


def test_the_adapter_is_the_same_simulated_and_over_grpc_and_peft_loads_it(
    base, example, tmp_path, monkeypatch
):
    from peft import AutoPeftModelForSequenceClassification

    overrides = SHORT | {"task.base": base}
    simulated = fedtide.simulate(EXAMPLE, overrides=overrides, out=tmp_path / "simulated")
    networked = fedtide.run(EXAMPLE, overrides=overrides, out=tmp_path / "networked", processes=1)
    trained = networked.state_dict(averaged=True)
    torch.testing.assert_close(trained, simulated.state_dict(averaged=True), rtol=0, atol=0)
    assert all("lora_" in name or "classifier" in name for name in trained)
    assert all(tensor.any() for tensor in trained.values())  # Each lora_B starts as zeros.

    monkeypatch.setattr(sys, "argv", ["export.py", str(networked.directory), str(tmp_path / "adapter")])
    monkeypatch.setitem(sys.modules, "task", type("Module", (), example))
    runpy.run_path(str(EXAMPLE / "export.py"))
    assert len(load_file(tmp_path / "adapter/adapter_model.safetensors")) == len(trained)
    model = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=4)
    task = example["make_task"](base)
    batch = task.collate(task.test_data())
    with torch.no_grad():
        output = model(**batch)
    assert networked.metrics["averaged_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    right = (output.logits.argmax(1) == batch["labels"]).sum().item()
    assert networked.metrics["averaged_accuracy"] == right / 200


def test_hugging_faces_trainer_as_the_loop_gives_what_the_built_in_loop_gives(base, example, tmp_path):
    def without_dropout():
        model = example["build_model"](base, 8)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return model

    # Trainer's defaults are AdamW with no weight decay, and clipping at 1.
    overrides = SHORT | {"local.batch_size": "full", "local.epochs": 2, "task.base": base}
    results = [
        fedtide.simulate(
            EXAMPLE / file,
            overrides=overrides | more,
            out=tmp_path / file,
            task=replace(example[make](base), model=without_dropout),
        )
        for file, make, more in [
            ("trainer.toml", "make_trainer_task", {}),
            ("experiment.toml", "make_task", {"local.weight_decay": 0}),
        ]
    ]
    torch.testing.assert_close(results[0].state_dict(), results[1].state_dict(), rtol=0, atol=1e-5)
    ledger = (results[0].directory / "rounds.jsonl").read_text()
    assert ledger.count('"steps":2,') == 4


def test_a_pretrained_model_inside_peft_trains_in_train_mode(base, example):
    from fedtide_client.model.modes import kept_in_eval_mode

    assert kept_in_eval_mode(example["build_model"](base, 8)) == []


def test_a_language_model_on_a_hugging_face_data_set_has_the_loss_of_all_its_tokens(base, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling, GPT2Config, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(base)
    texts = Dataset.from_dict(
        {"text": [" ".join(["my card", "was", "late"] * (1 + n // 8)) for n in range(30)]}
    )
    rows = texts.map(lambda row: tokenizer(row["text"], return_token_type_ids=False))  # `text` stays in them.
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=3
    )
    task = fedtide.Task(
        model=lambda: GPT2LMHeadModel(config).eval(),
        client_data=lambda client: rows.to_iterable_dataset() if client == "0" else rows,
        test_data=lambda: rows,
        collate=collate,
        metrics={"perplexity": lambda output, _: output.loss.exp()},
    )
    local = {"steps": 10, "batch_size": 4, "accumulate": 2, "optimizer": "adamw", "lr": 0.02}
    experiment = {"rounds": 3, "clients": {"count": 2}, "local": local, "evaluation": {"batch_size": 7}}
    result = fedtide.simulate(experiment, task=task, out=tmp_path)
    batch = collate(list(rows.remove_columns("text")))
    with torch.no_grad():
        output = result.model()(**batch)
    labels = batch["labels"][:, 1:]
    right = (output.logits[:, :-1].argmax(2) == labels)[labels != -100].double().mean().item()
    expected = {"loss": output.loss.item(), "perplexity": output.loss.exp().item(), "accuracy": right}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert right > 0.5
