"""`fedtide.load`, which gives the Result of a stored run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import fedtide
from fedtide.cli import roster
from fedtide_server.loop import InterruptedRunError
from support import bowls
from support.private import SECURE
from support.scripted import ScriptedRun

CENTRES = [[0.0], [2.0], [4.0], [6.0], [8.0]]
STORED = Path(__file__).parents[2] / "server/storage/stored"


def with_frozen_base():
    def model():
        return nn.Sequential(nn.Linear(1, 3).requires_grad_(False), nn.Linear(3, 1))

    rows = [(torch.tensor([float(n)]), torch.tensor([1.0])) for n in range(4)]
    return fedtide.Task(model=model, loss=nn.functional.mse_loss, client_data=lambda client: rows)


@pytest.mark.parametrize("tables", [{"evaluation": {"keep_best": "loss"}}, {"privacy": SECURE}])
def test_a_moved_run_gives_the_result_that_it_returned(tmp_path, tables):
    clients = {"target": [1, 1, 1, 1, 0]}
    tables = bowls.experiment(CENTRES, 4, clients=clients, availability={"join": {"3": 9}}, **tables)
    result = fedtide.simulate(tables, out=tmp_path / "first")
    history, last = result.history, result.model().x.tolist()
    loaded = fedtide.load(shutil.move(tmp_path / "first", tmp_path / "moved"))
    assert (loaded.rounds, loaded.never_counted) == (4, ["3"])
    assert replace(loaded, directory=result.directory) == result
    assert loaded.history.equals(history)
    assert loaded.model().x.tolist() == last


def test_clients_that_were_removed_have_no_data_or_left_are_named_as_they_were(tmp_path):
    tables = bowls.experiment(CENTRES, 6, {"sizes": [4, 4, 4, 4, 0]}, server={"patience": 0, "start_with": 3})
    run = ScriptedRun(tables, tmp_path, absent="3")
    run.grid.at(1.5, lambda: roster.remove(tmp_path, "3"))
    run.grid.at(4.5, lambda: run.grid.disconnect("2"))
    assert run.run() == (loaded := fedtide.load(tmp_path))
    assert (loaded.never_counted, loaded.dropped_out) == ([], ["2"])


def test_the_model_of_a_run_without_its_frozen_tensors_is_whole(tmp_path):
    tables = {"rounds": 2, "save_frozen": False, "task": {"name": f"{__file__}:with_frozen_base"}}
    result = fedtide.simulate(tables | {"clients": {"count": 2}}, out=tmp_path)
    loaded, inputs = fedtide.load(str(tmp_path)), torch.ones(1, 1)
    assert sorted(loaded.state_dict()) == ["1.bias", "1.weight"]
    assert loaded.model(averaged=True)(inputs) == result.model(averaged=True)(inputs)


def test_only_the_model_needs_a_task_that_was_given_in_python(tmp_path):
    task = bowls.make_task(CENTRES)
    result = fedtide.simulate({"rounds": 2, "clients": {"count": 5}}, task=task, out=tmp_path)
    assert fedtide.load(tmp_path).metrics == result.metrics
    with pytest.raises(fedtide.InputError, match="Pass it again"):
        fedtide.load(tmp_path).model()
    assert fedtide.load(tmp_path, task=task).model().x == result.model().x


def test_a_run_that_has_not_ended_has_no_verdict(tmp_path):
    run = ScriptedRun(bowls.experiment(CENTRES, 8), tmp_path)
    run.grid.at(3.5, lambda: run.grid.interrupt(InterruptedRunError(15)))
    with pytest.raises(InterruptedRunError):
        run.run()
    loaded = fedtide.load(tmp_path)
    assert (loaded.rounds, loaded.verdict, loaded.model().x.tolist()) == (3, None, bowls.point(tmp_path))


@pytest.mark.parametrize("run", sorted(STORED.glob("*/*")), ids=lambda run: "/".join(run.parts[-2:]))
def test_the_runs_of_earlier_releases_load(run):
    loaded = fedtide.load(run)
    assert loaded.rounds == 7
    assert loaded.model().state_dict().keys() == loaded.state_dict().keys()
    assert ("loss" in loaded.best_metrics) == (run / "best.safetensors").exists()


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(fedtide.InputError, match="not a started run"):
        fedtide.load(tmp_path)


def test_a_missing_model_and_a_wrong_task_are_named():
    with pytest.raises(fedtide.InputError, match="keep_best"):
        fedtide.load(STORED / "format-2/auto").state_dict(best=True)
    with pytest.raises(fedtide.InputError, match="`task` is a function"):
        fedtide.load(STORED / "format-2/auto", task=bowls.make_task)
