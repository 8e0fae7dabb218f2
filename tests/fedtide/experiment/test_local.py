"""The keys of [local]."""

import json
import tomllib

import pytest

import fedtide

EXPERIMENT = {"rounds": 4, "task": {"name": "digits"}, "clients": {"count": 2}}


def test_the_usual_recipe_runs_and_its_saved_experiment_resumes(tmp_path):
    local = {"epochs": 1, "batch_size": 100, "accumulate": 4, "optimizer": "AdamW", "precision": "bfloat16"}
    local |= {"lr": 0.04, "schedule": "linear", "lr_warmup": 2}
    fedtide.simulate(EXPERIMENT | {"local": local}, out=tmp_path)
    assert "steps" not in tomllib.loads((tmp_path / "experiment.toml").read_text())["local"]
    assert fedtide.simulate(tmp_path, overrides={"rounds": 6}, resume=True).metrics["accuracy"] > 0.7
    ledger = list(map(json.loads, (tmp_path / "rounds.jsonl").read_text().splitlines()))
    # Rounds 5 and 6 are those of a run that had six rounds from the start.
    assert [line["lr"] for line in ledger] == pytest.approx([0.02, 0.04, 0.04, 0.02, 0.02, 0.01])
    assert {line["steps"] for line in ledger} == {2}  # 719 examples make 8 batches.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"local.steps": 10, "local.epochs": 1}, "either `steps` or `epochs`"),
        ({"local.schedule": "cosine", "local.lr_decay": 0.9}, "either `schedule` or `lr_decay`"),
        ({"local.batch_size": "full", "local.accumulate": 2}, "nothing to accumulate"),
        ({"local.optimizer": "adamw", "local.momentum": 0.9}, "remove `momentum`"),
        (
            {"local.optimizer": "adamw", "strategy.name": "scaffold"},
            r"local\.optimizer would make scaffold wrong",
        ),
        ({"local.epochs": 1, "probes.every": 2}, r"Remove local\.epochs or \[probes\]"),
        ({"local.precision": "int8"}, "bfloat16"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, message, tmp_path):
    with pytest.raises(fedtide.InputError, match=message):
        fedtide.simulate(EXPERIMENT, overrides=overrides, out=tmp_path)
