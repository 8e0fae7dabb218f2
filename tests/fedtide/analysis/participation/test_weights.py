"""The measurements of a diagnosis, against real runs and direct sums over their ledgers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedtide
from fedtide.analysis.participation import chunks
from fedtide.analysis.participation.imbalance import Imbalance
from support import bowls
from support.ledgers import diagnosed, read_ledger, shifts, write_run

CYCLE = {"kind": "cycle", "groups": 2, "rounds_online": 3}
UNEVEN = {"kind": "bernoulli", "probability": [0.9, 0.6, 0.3, 0.15]}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that every total has to be carried from one chunk to the next."""
    monkeypatch.setattr(chunks, "CELLS", 20)


def column(diagnosis, name):
    return np.array([client[name] for client in diagnosis["clients"].values()], float)


def simulated(folder, rounds, **tables):
    fedtide.simulate(bowls.experiment([[0.0], [1.0], [2.0], [3.0]], rounds, **tables), out=folder, workers=1)
    return diagnosed(folder)


def own_axis_task(clients):
    """Client n always moves coordinate n by the same amount, so the model itself adds up its influence."""
    return fedtide.Task(
        model=lambda: bowls.Point([0.0] * clients),
        loss=lambda x, target: -(x * target).sum(1).mean(),
        client_data=lambda id: [
            (torch.zeros(1), nn.functional.one_hot(torch.tensor(int(id)), clients).double())
        ],
    )


@pytest.mark.parametrize(
    "strategy",
    [
        {"name": "fedavg"},
        {"name": "horvitz-thompson"},
        {"name": "amplified", "amplification": 4.0, "period": 7},
        {"name": "wait-for-all", "period": 7},
        {"name": "fedvarp"},
        {"name": "mifa"},
        {"name": "fedstale", "beta": 0.5},
        {"name": "scaffold"},
        {"name": "amplified-scaffold", "amplification": 2.0, "period": 7},
        {"name": "auto"},
    ],
    ids=lambda strategy: strategy["name"],
)
def test_realised_weight_is_the_share_of_the_models_movement(tmp_path, strategy):
    clients = {"per_round": 2, "target": [4.0, 3.0, 2.0, 1.0]}
    experiment = bowls.experiment([[0.0]] * 4, 40, strategy=strategy, availability=UNEVEN, clients=clients)
    experiment["task"] = {"name": "digits"}
    fedtide.simulate(experiment, task=own_axis_task(4), out=tmp_path, workers=1)
    moved = np.array(bowls.point(tmp_path))
    # auto decays its stand-ins for a round or two, until it has seen that these updates stay the same.
    slack = 0.005 if strategy["name"] == "auto" else 1e-4
    assert column(diagnosed(tmp_path), "realised") == pytest.approx(moved / moved.sum(), abs=slack)


def test_a_short_shift_counts_by_its_stand_ins(tmp_path):
    rows = "".join(f"{n},0,15\n" if n < 20 else f"{n},15,18\n" for n in range(40))
    (trace := tmp_path / "shifts.csv").write_text("client,start,end\n" + rows)
    tables = {
        "strategy": {"name": "auto"},
        "availability": {"kind": "trace", "file": str(trace), "round_seconds": 1},
        "local": {"steps": 1, "lr": 0.01},
    }
    # With one-hot centres, the model adds up each client's influence.
    experiment = bowls.experiment(np.eye(40).tolist(), 108, clients={"per_round": 4}, **tables)
    model = fedtide.simulate(experiment, out=tmp_path / "run", workers=1).model(averaged=True).x.detach()
    diagnosis, short_shift = diagnosed(tmp_path / "run"), float(model[20:].sum() / model.sum())
    assert column(diagnosis, "realised")[20:].sum() == pytest.approx(short_shift, abs=0.08)
    assert column(diagnosis, "replied")[20:].sum() < short_shift / 2


@pytest.mark.parametrize("per_round", [1, 4])
def test_local_steps_and_step_sizes_count_toward_a_share(tmp_path, per_round):
    task = own_axis_task(4)
    task = replace(task, client_data=lambda id, rows=task.client_data: rows(id) * (1 + 3 * int(id)))
    tables = {"local": {"epochs": 1, "batch_size": 1, "schedule": "cosine"}, "strategy": {"name": "fedavg"}}
    fedtide.simulate(
        {"rounds": 100, "clients": {"count": 4, "per_round": per_round}} | tables, task=task, out=tmp_path
    )
    moved, diagnosis = np.array(bowls.point(tmp_path)), diagnosed(tmp_path)
    assert column(diagnosis, "realised") == pytest.approx(moved / moved.sum(), abs=1e-4)
    assert diagnosis["lasting_imbalance"] > 0.2


@pytest.mark.parametrize("cells", [4, 2_000])
def test_influence_that_is_recorded_every_few_rounds_is_spread_over_them(tmp_path, monkeypatch, cells):
    def fields(record):
        return {"influence": None if record["round"] % 10 != 1 else {"0": 3.0, "1": 1.0}}

    monkeypatch.setattr(chunks, "CELLS", cells)
    run = write_run(tmp_path, shifts(95, 2, 2, 5), fields=fields, metadata={"method": {"memory": 1.0}})
    diagnosis = diagnosed(run)
    assert column(diagnosis, "realised") == pytest.approx([0.75, 0.25])
    assert min(map(int, diagnosis["imbalance"])) == 10
    assert list(diagnosis["imbalance"].values()) == pytest.approx([0.25] * len(diagnosis["imbalance"]))


def test_clients_that_left_are_named_although_they_were_seldom_asked(tmp_path):
    online = np.ones((100, 40), bool)
    online[30:, 30:] = False
    starved = diagnosed(write_run(tmp_path, online, 3))["starved"]
    assert starved.keys() == {str(n) for n in range(30, 40)}


@pytest.mark.parametrize("name", ["fedavg", "wait-for-all"])
def test_imbalance_at_the_period_is_the_mean_of_the_ledgers_after_the_warm_up(tmp_path, name):
    strategy = {"name": name, "period": 4}
    diagnosis = simulated(tmp_path, 41, strategy=strategy, availability=UNEVEN, warmup={"rounds": 6})
    windows = [record["window"]["imbalance"] for record in read_ledger(tmp_path)[6:] if "window" in record]
    assert diagnosis["imbalance"]["4"] == pytest.approx(np.mean(windows), rel=1e-4)
    assert diagnosis["first_round"] == 7
    assert ("1" in diagnosis["imbalance"]) == (name == "fedavg")


def test_waiting_for_all_is_one_exact_step_of_the_whole_roster(tmp_path):
    diagnosis = simulated(tmp_path, 40, strategy={"name": "wait-for-all"}, availability=CYCLE)
    assert set(diagnosis["imbalance"].values()) == {0}
    assert diagnosis["effective_cohort"] == pytest.approx(4)
    assert diagnosis["recommendations"] == []


def test_the_target_is_the_latest_count_of_examples(tmp_path):
    tables = {"task": {"sizes": [2, 4, 6, 8]}, "clients": {"target": "examples"}, "availability": CYCLE}
    diagnosis = simulated(tmp_path, 8, **tables)
    assert column(diagnosis, "target") == pytest.approx([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    # Under "examples" the silent client counts as the mean of 10 and 50.
    ("target", "shares"),
    [("uniform", [1, 1, 1]), ("examples", [10, 30, 50]), ([3.0, 0.0, 1.0], [3, 0, 1])],
)
def test_the_target_is_the_servers_while_a_client_has_not_reported(tmp_path, target, shares):
    tables, counts = {"clients": {"target": target}}, {"examples": {"0": 10, "2": 50}}
    diagnosis = diagnosed(write_run(tmp_path, [[1, 0, 1]], tables=tables, fields=lambda _: counts))
    assert column(diagnosis, "target") == pytest.approx(np.array(shares) / sum(shares))


@given(st.integers(0, 999), st.integers(1, 30), st.lists(st.integers(1, 29), max_size=4, unique=True))
def test_imbalance_follows_its_definition_however_the_rounds_arrive(seed, period, cuts):
    random = np.random.default_rng(seed)
    weights, target = random.random((30, 3)), np.array([0.7, 0.3, 0.0])
    imbalance = Imbalance([period], target)
    for part in np.split(weights, sorted(cuts)):
        imbalance.add(part)
    means = weights[: 30 // period * period].reshape(-1, period, 3).mean(1)
    assert imbalance.values()[period] == pytest.approx(
        ((means - target)[:, :2] ** 2 / target[:2]).sum(1).mean()
    )


def test_counts_staleness_and_cohort_match_a_count_round_by_round(tmp_path):
    online = np.random.default_rng(1).random((60, 4)) < [0.9, 0.4, 0.1, 0]
    diagnosis = diagnosed(write_run(tmp_path, online))
    for client in range(3):
        counted = np.flatnonzero(online[:, client])
        ages = [round - counted[counted <= round].max() for round in range(counted[0], 60)]
        own = diagnosis["clients"][str(client)]
        assert (own["counted"], own["age"]) == (len(counted), ages[-1])
        assert (own["staleness"], own["online"]) == pytest.approx((np.mean(ages), len(counted) / 60))
    assert diagnosis["clients"]["3"]["staleness"] is None
    sizes = online.sum(1)[online.any(1)]
    assert diagnosis["effective_cohort"] == pytest.approx(1 / np.mean(1 / sizes))
    assert diagnosis["speed_up"] == pytest.approx(sizes.min())


def test_time_adds_up_to_the_runs_even_when_evaluation_overlaps(tmp_path):
    seconds = {"download": 0.1, "train": 0.2, "upload": 0.05, "stragglers": 0.1, "evaluate": 0.4}
    diagnosis = diagnosed(write_run(tmp_path, shifts(10, 2, 1, 1), fields=lambda _: {"seconds": seconds}))
    expected = {"download": 1, "train": 2, "upload": 0.5, "stragglers": 1, "evaluate": 0.5, "other": 0}
    assert diagnosis["seconds"] == pytest.approx(expected)
