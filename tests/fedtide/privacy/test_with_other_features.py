"""[privacy] under Flower's runtime, and with the table task."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto

import fedtide
from fedtide.flower import experiment_client, experiment_server
from fedtide_server.transport import superlink
from support import bowls
from support.flower_apps import LocalGrid
from support.private import CLIENT, EXAMPLE, SECURE
from support.processes import ledger


def as_in_a_new_process(message, context, call_next):
    """A SuperNode keeps only the serialised state between two messages."""
    context.state = recorddict_from_proto(recorddict_to_proto(context.state))
    return call_next(message, context)


@pytest.fixture
def flwr_run(tmp_path, monkeypatch):
    monkeypatch.setattr(superlink, "POLL_SECONDS", 0.001)
    (app := tmp_path / "app").mkdir()

    def run(privacy, node_configs, rounds=1):
        tables = {"local": {"steps": 1, "lr": 1.0}, "server": {"patience": 0}, "privacy": privacy}
        bowls.write(app, [[1.0], [2.0], [6.0]][: len(node_configs)], rounds, **tables)
        grid = LocalGrid(experiment_client(app, [as_in_a_new_process]))
        run_config = {"out": str(tmp_path / "run")}
        for number, node_config in enumerate(node_configs):
            grid.start({"partition-id": number, **node_config}, run_config)
        experiment_server(app)(grid, Context(1, 1, {}, RecordDict(), run_config))
        return tmp_path / "run"

    return run


@pytest.mark.parametrize("unit", [{}, CLIENT | {"epsilon": 1e15, "clip": 3}], ids=["alone", "client"])
def test_secure_aggregation_runs_under_flowers_runtime(unit, flwr_run):
    assert bowls.point(flwr_run(SECURE | unit, [{}] * 3)) == pytest.approx([2 if unit else 3], rel=1e-5)


def test_a_supernodes_own_budget_holds_whatever_the_app_says(flwr_run, tmp_path):
    accounts = {"privacy.accounts": str(tmp_path / "accounts")}
    run = flwr_run(EXAMPLE, [accounts | {"privacy.epsilon": 3}, accounts], rounds=4)
    assert [sum(id in line["weights"] for line in ledger(run)) for id in "01"] == [2, 4]
    assert ledger(run)[2]["missed"] == {"0": "budget-spent"}


@pytest.mark.parametrize(
    ("privacy", "server"),
    [(EXAMPLE, {}), (EXAMPLE, {"compression": True}), (SECURE, {}), (CLIENT | SECURE | {"epsilon": 1e4}, {})],
    ids=["example", "example-compressed", "secure", "client-secure"],
)
def test_the_table_task_learns(privacy, server, tmp_path):
    random = np.random.default_rng(0)
    for name in "abc":
        dose = random.normal(size=400)
        pd.DataFrame({"dose": dose, "y": np.where(dose > 0, "yes", "no")}).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    tables = {
        "rounds": 4,
        "task": {"name": "table", "data": str(tmp_path), "target": "y", "model": "linear"},
        "clients": {"names": list("abc")},
        "local": {"steps": 2, "batch_size": 64, "lr": 1.0},
        "server": server,
        "privacy": privacy | {"disclose": ["summaries", "evaluations"]},
    }
    assert fedtide.simulate(tables, out=tmp_path / "run").metrics["accuracy"] > 0.8
