"""Run directories that earlier releases wrote. A new format adds a folder, and never changes an old one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import fedtide
from fedtide.report import write_report
from fedtide_server.storage import migrations
from fedtide_server.storage.checkpoint import load_tree
from fedtide_strategies.stages.auto import StandIns

FOLDER = Path(__file__).parent / "stored"
STORED = sorted(FOLDER.glob("format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_is_reported_on_and_resumed(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert write_report([run]).exists()
    resumed = fedtide.simulate(run, overrides={"rounds": 12}, resume=True)
    before, after = ((folder / "rounds.jsonl").read_text().splitlines() for folder in (stored, run))
    assert (after[: len(before)], len(after)) == (before, 12)
    if stored.match("format-1/auto*"):  # Its stored rounds followed another rule.
        assert resumed.metrics["averaged_loss"] < json.loads(before[-1])["metrics"]["averaged_loss"]
        return
    whole = fedtide.simulate(stored, overrides={"rounds": 12}, out=tmp_path / "whole")
    # Not the same bits, for the stored rounds ran on another machine.
    assert resumed.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-4)
    assert resumed.metrics["averaged_loss"] == pytest.approx(whole.metrics["averaged_loss"], rel=1e-4)


def as_written(path):
    """A checkpoint's tree, with no migration."""

    def build(kind, content):
        if kind == "dict":
            return {key: build(*value) for key, value in content.items()}
        return content if kind == "value" else file.get_tensor(content)

    with safe_open(path, "numpy") as file:
        return build(*json.loads(file.metadata()["outline"]))


@pytest.mark.parametrize(("name", "kept"), [("auto", 4), ("auto-40-clients", 24)])
def test_auto_keeps_each_update_of_format_1_and_how_far_it_was_followed(name, kept):
    path = FOLDER / "format-1" / name / "checkpoint" / "latest.safetensors"
    old, state = as_written(path)["snapshot"]["state"]["memory"], load_tree(path)["snapshot"]["state"]
    rows, stored = old["table"]["rows"], state["stages"]["aggregation"]["stored"]
    assert len(stored["vectors"]) == kept
    assert set(np.flatnonzero(stored["shares"].sum(0) == 1)) == set(map(int, rows))
    for k, vector in enumerate(stored["vectors"].values()):
        clients = np.flatnonzero(stored["shares"][k])
        mean = np.mean([rows[str(n)] for n in clients], 0)
        np.testing.assert_allclose(vector, mean, atol=1e-8)
        followed = mean @ state["model"]["parameters"].numpy() - stored["anchors"][k]
        assert followed == pytest.approx(mean @ old["position"] - old["along"][clients].mean(), abs=1e-7)


@pytest.mark.parametrize("name", ["auto", "auto-40-clients"])
@pytest.mark.parametrize("budget", [4, 1e-9])
def test_the_updates_of_format_1_act_on_in_either_form(name, budget, tmp_path, monkeypatch):
    def resumed(folder):
        run = shutil.copytree(FOLDER / "format-1" / name, tmp_path / folder)
        fedtide.simulate(run, overrides={"rounds": 8, "server.memory_budget_gb": budget}, resume=True)
        return load_tree(run / "checkpoint" / "latest.safetensors")["snapshot"]["state"]

    old = as_written(FOLDER / "format-1" / name / "checkpoint" / "latest.safetensors")["snapshot"]["state"]
    new = resumed("with")
    assert new["stages"]["aggregation"]["mass"][old["history"]["times_counted"] > 0].all()
    monkeypatch.setattr(migrations, "_stand_ins", lambda memory, *_: StandIns().init(len(memory["along"])))
    # The first half of the roster is absent in round 8, and only its memory can pull the model its way.
    half = len(old["memory"]["along"]) // 2
    absent = sum(row for n, row in old["memory"]["table"]["rows"].items() if int(n) < half)
    assert absent @ (new["model"]["parameters"] - resumed("without")["model"]["parameters"]).numpy() > 0
