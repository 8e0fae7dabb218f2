"""Run directories that earlier releases wrote. A new format adds a folder, and never changes an old one."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

import fedtide
from fedtide.report import write_report
from fedtide_proto.messages.training import LocalWork
from fedtide_server.storage import migrations
from fedtide_server.storage.checkpoint import load_tree
from fedtide_strategies.round import Plan
from fedtide_strategies.stages.auto import StandIns
from fedtide_strategies.stages.local_steps import EqualSteps

FOLDER = Path(__file__).parent / "stored"
STORED = sorted(FOLDER.glob("format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_is_reported_on_and_resumed(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert write_report([run]).exists()
    resumed = fedtide.simulate(run, overrides={"rounds": 12}, resume=True)
    before, after = ((folder / "rounds.jsonl").read_text().splitlines() for folder in (stored, run))
    assert (after[: len(before)], len(after)) == (before, 12)
    if stored.match("format-2/auto"):
        assert resumed.metrics["loss"] == pytest.approx(1.764022, rel=1e-4)  # As 0.2.0 resumes it.
    if stored.match("format-[12]/auto*"):  # A new run has another form of memory.
        assert resumed.metrics["averaged_loss"] < json.loads(before[-1])["metrics"]["averaged_loss"]
        return
    whole = fedtide.simulate(stored, overrides={"rounds": 12}, out=tmp_path / "whole")
    # Not the same bits, for the stored rounds ran on another machine.
    assert resumed.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-4)
    assert resumed.metrics["averaged_loss"] == pytest.approx(whole.metrics["averaged_loss"], rel=1e-4)


def test_a_stored_run_under_auto_goes_on_with_whole_epochs():
    tree = load_tree(FOLDER / "format-2" / "auto" / "checkpoint" / "latest.safetensors")
    round = SimpleNamespace(examples=np.array([10, 20, 30, 400]), target=np.full(4, 0.25))
    plan, stage = Plan(round, None, LocalWork(8, 0, 10, 0.1, epochs=1)), EqualSteps()
    assert stage.prepare(tree["snapshot"]["state"]["stages"]["steps"], plan).work.steps == 0
    assert stage.prepare(stage.init(4), plan).work.steps == 12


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
