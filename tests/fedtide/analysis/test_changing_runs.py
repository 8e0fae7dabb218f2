"""Runs whose roster, settings or data change, or whose updates come late, in everything that reads them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fedtide
from fedtide.cli import app
from fedtide.report import write_report
from fedtide.trace import read_trace
from support import bowls
from support.ledgers import diagnosed, learning_well, printed, problems, read_ledger, write_run

BOUND = ("--smoothness", 1, "--zeta-squared", 1, "--sigma-squared", 1, "--gap", 1, "--json")
OWN_AXIS = fedtide.Task(
    model=lambda: bowls.Point([0.0] * 4),
    loss=lambda x, target: -(x * target).sum(1).mean(),
    client_data=lambda id: [(torch.zeros(1), nn.functional.one_hot(torch.tensor(int(id)), 4).double())],
)
"""Client n always moves coordinate n by the same amount, so the model itself adds up its influence."""


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def column(diagnosis, name):
    return np.array([client[name] for client in diagnosis["clients"].values()], float)


def with_changes(folder: Path, strategy, last_part=(), **tables):
    """Client 3 is added after round 20, and client 0 is removed after round 40."""
    experiment = bowls.experiment([[0.0]] * 3, strategy={"name": strategy}, **tables)
    experiment["task"] = {"name": "digits"}
    for rounds, change in (20, ()), (40, ("add", "--id", 3)), (60, ("remove", "--id", 0)):
        if change:
            command("roster", change[0], folder, *change[1:])
        overrides = {"rounds": rounds} | (dict(last_part) if rounds == 60 else {})
        fedtide.simulate(experiment, overrides=overrides, task=OWN_AXIS, out=folder, resume=bool(change))
    return folder


def test_each_round_is_judged_by_its_own_roster(tmp_path):
    run = with_changes(tmp_path / "run", "fedavg", {"local.lr": 0.01})
    diagnosis = diagnosed(run)
    targets = [[1 / 3, 1 / 3, 1 / 3, 0], [1 / 4] * 4, [0, 1 / 3, 1 / 3, 1 / 3]]
    expected = np.average(targets, 0, weights=[0.05, 0.05, 0.01])
    assert column(diagnosis, "target") == pytest.approx(expected, abs=1e-4)
    assert column(diagnosis, "realised") == pytest.approx(expected, abs=1e-4)
    assert column(diagnosis, "online") == pytest.approx(1)
    assert set(diagnosis["imbalance"].values()) == {0}
    assert (problems(diagnosis), diagnosis["recommendations"]) == (["biased"], [])
    assert "not yet followed the change of the roster" in printed(run)
    for text in printed(run), write_report([run]).read_text("utf-8"):
        assert "Before round 21: added client 3." in text
        assert "Before round 41: removed client 0; local.lr from 0.05 to 0.01." in text

    bound = json.loads(command("bound", run, *BOUND))
    assert (bound["constants"]["clients"], bound["constants"]["per_round"]) == (3, 3)
    assert bound["outside_assumptions"] == ["the roster changed", "settings changed during the run: local.lr"]

    assert "The roster changed" in command("diagnose", run, "--export-trace", tmp_path / "seen.csv")
    trace = read_trace(tmp_path / "seen.csv", 1)
    assert [trace.online(round).tolist() for round in (20, 21, 41)] == [[1, 1, 1, 0], [1] * 4, [0, 1, 1, 1]]


@pytest.mark.parametrize("strategy", ["fedavg", "mifa", "fedvarp", "scaffold"])
def test_realised_weight_is_the_share_of_the_models_movement_as_the_roster_changes(tmp_path, strategy):
    run = with_changes(tmp_path, strategy, clients={"per_round": 2, "target": [3.0, 2.0, 1.0]})
    moved = np.array(bowls.point(run))
    assert column(diagnosed(run), "realised") == pytest.approx(moved / moved.sum(), abs=1e-4)


def test_the_target_follows_a_count_of_examples_that_changes(tmp_path):
    def fields(record):
        counts = {1: {"0": 10, "1": 10}, 21: {"1": 30}}.get(record["round"], {})
        weights = {"0": 0.5, "1": 0.5} if record["round"] < 21 else {"0": 0.25, "1": 0.75}
        return learning_well(record) | {"examples": counts, "weights": weights}

    run = write_run(tmp_path, np.ones((40, 2)), tables={"clients": {"target": "examples"}}, fields=fields)
    diagnosis = diagnosed(run)
    assert (column(diagnosis, "target").tolist(), problems(diagnosis)) == ([0.375, 0.625], [])
    assert "number of examples changed for client 1" in printed(run)


def test_buffered_rounds_show_their_delays_bias_and_simulated_time(tmp_path):
    tables = {"availability": {"seconds": [1, 1, 1, 7]}, "server": {"buffer": 2}, "task": {"name": "digits"}}
    experiment = bowls.experiment([[0.0]] * 4, 80, strategy={"name": "fedbuff"}) | tables
    fedtide.simulate(experiment, task=OWN_AXIS, out=tmp_path)
    diagnosis, ledger, moved = diagnosed(tmp_path), read_ledger(tmp_path), np.array(bowls.point(tmp_path))
    assert column(diagnosis, "realised") == pytest.approx(moved / moved.sum(), abs=1e-4)
    delays = [line["staleness"]["3"] for line in ledger if "3" in line.get("staleness", ())]
    assert diagnosis["clients"]["3"]["delay"] == pytest.approx(np.mean(delays))
    assert (diagnosis["biased"], diagnosis["clock"]) == (True, "simulated")
    assert sum(diagnosis["seconds"].values()) == pytest.approx(ledger[-1]["time"])
    outside = json.loads(command("bound", tmp_path, *BOUND))["outside_assumptions"]
    assert "some updates were computed at an older model" in outside


@pytest.mark.parametrize(
    ("local", "words"),
    [
        ({"epochs": 2}, "epochs"),
        ({"optimizer": "adamw"}, "AdamW"),
        ({"schedule": "cosine"}, "decays"),
        ({"lr_warmup": 3}, "rises"),
        ({"precision": "bfloat16"}, "half precision"),
    ],
)
def test_the_bounds_do_not_cover_other_local_training(tmp_path, local, words):
    bound = json.loads(
        command("bound", write_run(tmp_path, np.ones((9, 2)), tables={"local": local}), *BOUND)
    )
    (reason,) = bound["outside_assumptions"]
    assert words in reason
    assert bound["constants"]["steps"] == (5 if "epochs" in local else 10)
