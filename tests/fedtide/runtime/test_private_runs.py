"""[privacy] under Flower's runtime, and with the table task."""

from contextlib import suppress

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

    def run(privacy, node_configs, rounds=1, out="run", names=None, away=0):
        server = {"patience": 0, "start_with": max(1, len(node_configs) - away)}
        tables = {"local": {"steps": 1, "lr": 1.0}, "server": server, "privacy": privacy}
        clients = {"names": names} if names else {}
        bowls.write(app, [[1.0], [2.0], [6.0]][: len(node_configs)], rounds, **tables, clients=clients)
        grid = LocalGrid(experiment_client(app, [as_in_a_new_process]))
        run_config = {"out": str(tmp_path / out)}
        for number, node_config in enumerate(node_configs):
            grid.start({"partition-id": number, **node_config}, run_config)
        experiment_server(app)(grid, Context(1, 1, {}, RecordDict(), run_config))
        return tmp_path / out

    return run


@pytest.mark.parametrize("unit", [{}, CLIENT | {"epsilon": 1e15, "clip": 3}], ids=["alone", "client"])
def test_secure_aggregation_runs_under_flowers_runtime(unit, flwr_run):
    assert bowls.point(flwr_run(SECURE | unit, [{}] * 3)) == pytest.approx([2 if unit else 3], rel=1e-5)


def test_a_supernodes_own_budget_holds_whatever_the_app_says(flwr_run, tmp_path):
    accounts = {"privacy.accounts": str(tmp_path / "accounts")}
    with pytest.raises(fedtide.FedtideError, match="incomplete: client 0 was left out"):
        flwr_run(EXAMPLE, [accounts | {"privacy.epsilon": 3}, accounts], rounds=4)
    run = tmp_path / "run"
    assert [sum(id in line["weights"] for line in ledger(run)) for id in "01"] == [2, 4]
    assert ledger(run)[2]["missed"] == {"0": "budget-spent"}


@pytest.mark.parametrize(
    ("change", "names"),
    [({}, ["1", "00"]), ({"delta": 0.1, "epsilon": 1}, None), ({"accounts": "elsewhere"}, None)],
    ids=["id", "delta", "accounts"],
)
def test_no_change_in_the_app_renews_a_nodes_budget(change, names, flwr_run, tmp_path):
    """Node 0 has the default folder, and a budget for two turns."""
    nodes = [{"privacy.epsilon": 3}, {"site": str(tmp_path / "site")}]
    with pytest.raises(fedtide.FedtideError, match="incomplete"):
        flwr_run(EXAMPLE, nodes, rounds=4)
    with suppress(fedtide.FedtideError):
        flwr_run(EXAMPLE | {"turns": 4} | change, nodes, out="second", names=names)
    assert ledger(tmp_path / "second")[0]["missed"][names[0] if names else "0"] == "budget-spent"
    assert len(list(tmp_path.glob("site/privacy-accounts/*.jsonl"))) == 1


@pytest.mark.parametrize(
    ("privacy", "own", "key"),
    [
        (CLIENT | {"epsilon": 1}, {"epsilon": 2}, "unit"),
        (EXAMPLE | {"disclose": ["evaluations"]}, {"epsilon": 2}, "disclose"),
        (EXAMPLE | {"disclose": ["counts", "evaluations"]}, {"epsilon": 2, "disclose": "counts"}, "disclose"),
        (CLIENT | {"delta": 0.1}, {"unit": "client", "epsilon": 8}, "delta"),
        (CLIENT, {"min_cohort": 5}, "secure_aggregation"),
        (
            EXAMPLE | {"disclose": ["counts", "evaluations"]},
            {"epsilon": 9, "disclose": "evaluations, counts"},
            None,
        ),
    ],
)
def test_a_node_joins_only_an_app_that_keeps_to_its_floor(privacy, own, key, flwr_run, caplog):
    with suppress(fedtide.FedtideError):
        flwr_run(privacy, [{f"privacy.{name}": value for name, value in own.items()}, {}], away=1)
    assert f"insists on privacy.{key}" in caplog.text if key else "cannot join" not in caplog.text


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
