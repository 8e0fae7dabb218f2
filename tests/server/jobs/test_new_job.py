"""A job that the product does not know runs on every transport and under every exchange."""

from pathlib import Path

import numpy as np
import pytest

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.backends import RemoteBackend
from fedtide.runtime.run import Runner
from fedtide_server.storage.run_directory import RunDirectory
from support import bowls, column_mean
from support.private import CLIENT, SECURE
from support.processes import ledger
from support.scripted import ScriptedRun

CENTRES = [[float(n * n)] for n in range(21)]
SIZES = [3 + n % 5 for n in range(21)]
MEAN = np.average(np.ravel(CENTRES), weights=SIZES)


def state_after(out, how="simulate", **tables):
    task = {"name": f"{column_mean.__file__}:make_task", "sizes": SIZES}
    tables = bowls.experiment(CENTRES, 2, task, clients={"per_round": 3}, **tables)
    prepared = Prepared.of(load_experiment(tables))
    getattr(Runner(prepared, RunDirectory(out, "new"), "cpu", jobs=[column_mean.ColumnMean()]), how)(1)
    return RunDirectory(out, "resume").checkpoint().snapshot.jobs["column mean"]


def test_it_is_one_short_file():
    assert len(Path(column_mean.__file__).read_text().splitlines()) < 60


@pytest.mark.parametrize("how", ["simulate", "run"])
def test_it_gets_each_clients_reply_and_adds_to_the_ledger(tmp_path, how):
    assert state_after(tmp_path, how) == {"mean": pytest.approx(MEAN), "sums": 0, "singles": 21}
    assert [line.get("column_mean") for line in ledger(tmp_path)] == [None, pytest.approx(MEAN)]


@pytest.mark.parametrize("how", ["simulate", "run"])
def test_under_secure_aggregation_it_gets_only_sums_and_its_field_is_withheld(tmp_path, how):
    assert state_after(tmp_path, how, privacy=SECURE) == {
        "mean": pytest.approx(MEAN),
        "sums": 2,
        "singles": 0,
    }
    assert "column_mean" not in ledger(tmp_path)[-1]


def test_it_runs_beside_updates_that_are_still_on_their_way(tmp_path):
    tables = {
        "strategy": {"name": "fedbuff"},
        "server": {"buffer": 1},
        "availability": {"seconds": [1, 5, 9]},
    }
    assert state_after(tmp_path, **tables)["mean"] == pytest.approx(MEAN)


@pytest.mark.parametrize(("disclose", "mean"), [([], None), (["summaries"], pytest.approx(MEAN))])
def test_under_differential_privacy_clients_answer_only_what_is_disclosed(tmp_path, disclose, mean):
    tables = bowls.experiment(CENTRES, 2, {"name": f"{column_mean.__file__}:make_task", "sizes": SIZES})
    run = ScriptedRun(tables | {"privacy": CLIENT | {"disclose": disclose}}, tmp_path)
    with RunDirectory(tmp_path, "new") as directory:
        runner = Runner(run.prepared, directory, "cpu", jobs=[column_mean.ColumnMean()])
        runner.on(RemoteBackend(run.prepared, run.grid))
    assert RunDirectory(tmp_path, "resume").checkpoint().snapshot.jobs["column mean"]["mean"] == mean
