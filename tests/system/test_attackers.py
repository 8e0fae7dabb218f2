"""Whole runs with `strategy.attackers`, in which clients lie about everything that they control."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtide
from fedtide.cli import roster
from fedtide.experiment.schema import FROM_PYTHON
from fedtide.flower import Strategy
from fedtide_proto.errors import InputError
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.target import target_weights
from support.flower_apps import LocalGrid, bowl_app, start, values
from support.liars import LIES, lying
from support.processes import ledger
from support.scripted import ScriptedRun

CENTRES = [4.0, 4.4, 4.8, 5.2, 5.6, 6.0, 4.5, 5.5, 5.0, 5.0]
LIARS = "8", "9"
NIGHTS = {"kind": "bernoulli", "probability": [0.2] * 8 + [1.0] * 2}
"""The liars are half of a usual round, and all of some."""


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.register_buffer("mask", torch.tensor([-math.inf, math.nan]))

    def forward(self, rows):
        return self.w + 0 * self.norm(rows)


def rows(client):
    values = CENTRES[int(client) % 10] + torch.tensor([[-1.0], [1.0]]).repeat(2 + int(client) % 3, 1)
    return TensorDataset(values, values)


TASK = fedtide.Task(model=Level, loss=lambda w, y: ((w - y) ** 2 / 2).mean(), client_data=rows)
EVALUATED = replace(TASK, client_test_data=rows)


def experiment(rounds=60, **tables):
    return {
        "rounds": rounds,
        "strategy": {"attackers": 2},
        "availability": NIGHTS,
        "local": {"epochs": 1, "batch_size": 4, "lr": 0.15},
        **tables,
        "clients": {"count": 10, **tables.get("clients", {})},
    }


def simulate(out, task=TASK, resume=False, **tables):
    return fedtide.simulate(experiment(**tables), task=task, out=out, resume=resume, workers=1)


def assert_unharmed(result):
    model = result.state_dict(averaged=True)
    assert model["w"].item() == pytest.approx(5, abs=0.5)
    assert model["norm.running_mean"].item() == pytest.approx(5, abs=1)
    assert 0.5 < model["norm.running_var"].item() < 2
    assert 0 < model["norm.num_batches_tracked"] <= 2 * result.rounds
    assert model["mask"][0] == -math.inf
    assert model["mask"][1].isnan()


@pytest.mark.parametrize("lie", LIES)
def test_no_lie_harms_the_model_the_ledgers_means_or_the_verdict(tmp_path, lie):
    with lying(LIARS, lie):
        result = simulate(tmp_path)
    assert_unharmed(result)
    assert result.verdict == "complete"
    for line in ledger(tmp_path):
        assert line["steps"] <= 2
        assert 0.3 < line.get("train_loss", 1) < 15
        assert "set_aside" not in line


@pytest.mark.parametrize(
    "tables",
    [
        {"server": {"compression": True}},
        {"server": {"buffer": 2}, "availability": {"seconds": [0.5] * 8 + [0.1] * 2}, "rounds": 200},
        {"server": {"over_select": 2}, "clients": {"per_round": 2}, "availability": {}},
        {"local": {"steps": 2, "batch_size": 4, "lr": 0.3, "optimizer": "adam", "schedule": "cosine"}},
    ],
    ids=["compression", "attackers fill the buffer", "small cohorts", "Adam"],
)
def test_all_lies_at_once_do_no_harm_with(tmp_path, tables):
    with lying(LIARS, "huge", "buffers", "loss", "steps"):
        assert_unharmed(simulate(tmp_path, **tables))
    assert all(ledger(tmp_path)[-1]["lowered"][id] > 0.5 for id in LIARS)


def test_personal_layers_stay_at_each_site_while_the_shared_ones_are_defended(tmp_path):
    class Offset(Level):
        def __init__(self):
            super().__init__()
            self.own = nn.Parameter(torch.zeros(1))

        def forward(self, rows):
            return super().forward(rows) + 0.1 * self.own

    local = {"steps": 2, "batch_size": 4, "lr": 0.15, "personal": ["own"]}
    with lying(LIARS, "huge", "buffers"):
        result = simulate(tmp_path, replace(TASK, model=Offset), local=local)
    assert_unharmed(result)
    assert result.model(client="0").own < result.model(client="5").own


def test_a_claim_of_many_examples_buys_little_weight_and_no_more_steps(tmp_path):
    with lying(LIARS, "huge", examples=2**52):
        result = simulate(tmp_path, clients={"target": "examples"})
    assert_unharmed(result)
    assert result.verdict == "complete"
    influence = ledger(tmp_path)[-1]["influence"]
    assert sum(influence[id] for id in LIARS) / sum(influence.values()) == pytest.approx(0.275, abs=1e-3)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([10, 11, 12, 9, 8], [10, 11, 12, 9, 8]),
        ([10, 20, 1e15, 9, 19], [10, 20, 22, 9, 19]),
        ([10, 10, 1e15, 10, 0], [10, 10, 40 * 0.275 / 0.725, 10, 10]),
    ],
)
def test_counts_are_capped_only_as_far_as_the_attackers_share_needs(counts, expected):
    found = target_weights("examples", np.array(counts, float), attackers=1)
    np.testing.assert_allclose(found, np.array(expected) / sum(expected), rtol=1e-5)


def test_training_metrics_are_bounded_and_invented_ones_are_dropped(tmp_path):
    def train(model, data, context):
        return {"score": 1.0}

    with lying(LIARS, lambda update, round: {"metrics": {"score": 1e300, f"made up {round}": 1.0}}):
        simulate(tmp_path, replace(TASK, train=train), rounds=20)
    assert {str(line.get("train_metrics")) for line in ledger(tmp_path)} == {"None", "{'score': 1.0}"}


def best_round(run):
    return json.loads((run / "run.json").read_text())["best"]["round"]


def at_first(early, later):
    calls = itertools.count()
    return lambda metrics: (early if next(calls) < 2 * len(LIARS) else later)(metrics)


def with_loss(value):
    return lambda metrics: metrics | {"loss": value, "averaged_loss": value, "made up": 1.0}


def withheld(metrics):
    return {"num-examples": 1, "made up": 1.0}


@pytest.mark.parametrize(
    "lies",
    [(with_loss(-1e300), with_loss(1e300)), (dict, withheld), (dict, with_loss(math.inf))],
    ids=["praise and blame", "a veto", "infinity"],
)
def test_attackers_cannot_choose_an_early_model_or_stop_the_run(tmp_path, lies):
    tables = {"evaluation": {"every": 1, "keep_best": "loss", "stop_after": 3}, "availability": {}}
    # The model is far off, so honest losses differ by far more than one round gains.
    with lying(LIARS, evaluation=at_first(*lies)):
        result = simulate(
            tmp_path, EVALUATED, rounds=12, local={"steps": 1, "batch_size": "full", "lr": 0.001}, **tables
        )
    assert (result.rounds, best_round(tmp_path)) == (12, 12)
    for line in ledger(tmp_path):
        assert 5 < line["metrics"]["loss"] < 13
        assert "made up" not in line["metrics"]


def test_attackers_cannot_choose_a_later_model_by_first_evaluating_then(tmp_path):
    def nearer_the_start(client):
        return TensorDataset(torch.zeros(2, 1), torch.zeros(2, 1))

    tables = {"evaluation": {"every": 1, "keep_best": "loss"}, "availability": {}}
    with lying(LIARS, evaluation=at_first(lambda metrics: {}, with_loss(-1e300))):
        simulate(tmp_path, replace(TASK, client_test_data=nearer_the_start), rounds=8, **tables)
    assert best_round(tmp_path) == 1


def test_attackers_cannot_restart_the_search_for_the_best_by_coming_with_an_honest_client(tmp_path):
    calls, tables = itertools.count(), {"evaluation": {"every": 1, "keep_best": "loss"}, "availability": {}}
    task = replace(TASK, client_test_data=lambda client: TensorDataset(*torch.zeros(2, 2, 1)))
    with lying(["0", *LIARS], evaluation=lambda metrics: {} if next(calls) < 12 else metrics):
        simulate(tmp_path, task, rounds=6, **tables)
    assert best_round(tmp_path) == 1


def test_a_metric_that_too_few_give_has_no_best_and_the_run_says_so(tmp_path, caplog):
    tables = {"evaluation": {"every": 1, "keep_best": "loss"}, "availability": {}, "clients": {"count": 5}}
    with lying(["3", "4"], evaluation=withheld):
        simulate(tmp_path, EVALUATED, rounds=3, **tables)
    assert not any("metrics" in line for line in ledger(tmp_path))
    assert "Only 3 clients gave evaluations" in caplog.text


def test_long_names_of_metrics_cost_only_that_reply(tmp_path):
    long = {"x" * 201: 1.0}
    with lying(["9"], lambda update, round: {"metrics": long}, evaluation=lambda metrics: metrics | long):
        simulate(tmp_path, EVALUATED, rounds=1, availability={})
    [line] = ledger(tmp_path)
    assert (line["missed"], line["metrics"]["coverage"]) == ({"9": "malformed"}, pytest.approx(0.9))


def test_attackers_that_are_most_of_those_heard_can_do_nothing(tmp_path):
    tables = {"strategy": {"attackers": 4}, "availability": {"join": {"2-5": 20}}}
    with lying(list("6789"), "huge", "loss", "buffers"):
        with pytest.raises(fedtide.FedtideError, match=r"Only 6 clients.*needs 9, so the model is untrained"):
            simulate(tmp_path, rounds=15, **tables)
        assert not any(line["update_norm"] or "train_loss" in line for line in ledger(tmp_path))
        result = simulate(tmp_path, resume=True, rounds=80, **tables)
    assert result.state_dict(averaged=True)["w"].item() == pytest.approx(5, abs=1.5)


def test_attackers_that_are_alone_at_first_and_send_nan_do_not_end_the_run(tmp_path):
    with lying(LIARS, lambda update, round: {"loss": math.nan}):
        result = simulate(tmp_path, availability={"join": {"0-7": 10}})
    assert_unharmed(result)
    assert (result.verdict, set(result.left_out)) == ("incomplete", set(LIARS))


def test_a_run_that_honest_clients_make_diverge_still_stops(tmp_path):
    with lying(LIARS, lambda update, round: {"loss": 0.0}), pytest.raises(fedtide.DivergenceError):
        simulate(tmp_path, local={"steps": 2, "batch_size": 4, "lr": 9.0}, availability={})


def test_attackers_that_reply_late_or_hang_only_slow_the_run(tmp_path):
    tables = experiment(task={"name": FROM_PYTHON}, availability={}, server={"deadline": 2, "patience": 5})
    with lying(LIARS, "huge"):
        run = ScriptedRun(tables, tmp_path / "run", task=TASK)
        run.grid.seconds = lambda id, request: (
            (request.metadata.message_type == "train") * 1.0 and {"8": 7.0, "9": math.inf}.get(id, 1.0)
        )
        assert_unharmed(run.run())
    assert any("8" in line.get("staleness", {}) for line in run.ledger)


def test_attackers_that_come_in_the_last_round_do_not_restart_the_running_average(tmp_path):
    cycle = {"kind": "cycle", "groups": 2, "rounds_online": 5}
    result = simulate(tmp_path, availability=cycle | {"join": {"8-9": 60}})
    last, averaged = (result.state_dict(averaged=flag)["w"].item() for flag in (False, True))
    assert averaged != pytest.approx(last, abs=1e-3)


def test_the_roster_may_change_but_not_to_fewer_than_outvote_the_attackers(tmp_path, caplog):
    tables = {"availability": {}, "clients": {"count": 5}}
    with lying(["4"], "huge"):
        simulate(tmp_path, rounds=10, **tables)
        roster.remove(tmp_path, "4")
        simulate(tmp_path, resume=True, rounds=12, **tables)
        assert "too few for strategy.attackers" in caplog.text
        roster.add(tmp_path, "5")
        roster.remove(tmp_path, "3")
        assert_unharmed(simulate(tmp_path, resume=True, rounds=80, **tables))
    assert ledger(tmp_path)[-1]["asked"] == list("01245")


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"clients": {"count": 4}}, "at least 5 clients.*bears at most 1"),
        ({"clients": {"count": 6}, "strategy": {"name": "krum", "attackers": 2}}, "at least 7 clients"),
        ({"clients": {"target": [9, 9] + [2] * 8}}, "53% of clients.target"),
        ({"clients": {"count": 1001}}, "at most 1,000"),
        ({"privacy": {"secure_aggregation": True}}, "privacy.secure_aggregation, which hides"),
        (
            {"privacy": {"unit": "client", "epsilon": 8, "delta": 1e-5, "clip": 1.0}},
            'unit = "client", which hides',
        ),
        ({"warmup": {"rounds": 3}}, "warmup.rounds"),
        ({"strategy": {"attackers": 2, "screen": True}}, "strategy.screen"),
        ({"server": {"memory_budget_gb": 1e-9}}, "memory_budget_gb.*remove strategy.attackers"),
        ({"strategy": {"attackers": -1}}, "strategy.attackers"),
        ({"strategy": {"attackers": 0.2}}, "strategy.attackers"),
        ({"strategy": {"name": "fedavg", "attackers": 1}}, "Unknown key 'strategy.attackers'"),
        ({"strategy": {"name": "krum"}}, "strategy.attackers is missing"),
    ],
)
def test_what_would_void_the_defence_is_refused_by_name(tmp_path, tables, words):
    with pytest.raises(InputError, match=words):
        simulate(tmp_path, **{"availability": {}} | tables)


def test_a_flower_strategy_bounds_the_counts_that_its_nodes_report():
    app = bowl_app([[1.0, 1.0]] * 4 + [[1e6, 1e6]], [1, 1, 1, 1, 10**12])
    result = Strategy(clients=5, attackers=1).start(LocalGrid(app, range(5)), start([5.0, 5.0]), 40)
    assert values(result.arrays)["weight"] == pytest.approx([1, 1], abs=0.01)


def test_prometheus_names_the_clients_that_lost_most_and_keeps_them_through_an_empty_round():
    metrics = Metrics()

    def shown(id):
        return metrics.registry.get_sample_value("fedtide_weight_lowered_ratio", {"client": id})

    metrics(RoundRecord(1, weights={"0": 1.0}, lowered={str(n): n / 100 for n in range(5, 101)}))
    metrics(RoundRecord(2))
    assert (shown("100"), shown("51"), shown("50")) == (1, 0.51, None)
    metrics(RoundRecord(3, weights={"0": 1.0}, lowered={"7": 0.5}))
    assert (shown("100"), shown("7")) == (None, 0.5)
