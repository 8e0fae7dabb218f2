"""What a diagnosis concludes and recommends."""

import tomllib

import numpy as np
import pytest
import tomli_w

import fedtide
from fedtide.experiment.loading import load_experiment, parse_settings
from fedtide.experiment.method import build_recipe
from fedtide_strategies.stages.auto import StandIns
from support import bowls
from support.ledgers import advised, diagnosed, shifts, write_run


def coins(rounds, rates, seed=0):
    return np.random.default_rng([seed, 1]).random((rounds, len(rates))) < rates


@pytest.mark.parametrize(
    ("rounds", "clients", "per_round", "rate"),
    [
        (5, 8, 2, 1),
        (30, 2, 1, 1),
        (40, 250, 10, 1),
        (300, 20, 4, 0.5),
        (300, 5, 5, 0.1),
        (60, 3, 3, 0.1),
        (100, 5_000, 5, 0.9),
    ],
)
def test_chance_alone_is_no_bias_no_cycle_and_nothing_to_change(tmp_path, rounds, clients, per_round, rate):
    for seed in range(5):
        diagnosis = diagnosed(write_run(tmp_path, coins(rounds, [rate] * clients, seed), per_round, seed))
        assert not diagnosis["biased"]
        assert (diagnosis["cycle_rounds"], diagnosis["starved"], advised(diagnosis)) == (None, {}, [])


def test_uneven_rates_are_a_bias_of_the_size_that_they_imply(tmp_path):
    diagnosis = diagnosed(write_run(tmp_path, coins(3_000, [0.9, 0.1])))
    # Each has the whole weight when alone and half of it when both are online.
    share = (0.81 + 0.09 / 2) / 0.91
    assert diagnosis["lasting_imbalance"] == pytest.approx(2 * (share - 0.5) ** 2 / 0.5, rel=0.05)
    assert diagnosis["starved"] == {"1": "rarely online"}
    assert diagnosis["biased"]
    assert advised(diagnosis) == ["strategy.name=auto"]


@pytest.mark.parametrize(("rounds", "rounds_online"), [(200, 4), (117, 7), (1_150, 100)])
def test_a_clean_cycle_is_found_exactly_and_its_unfinished_end_is_no_bias(tmp_path, rounds, rounds_online):
    diagnosis = diagnosed(write_run(tmp_path, shifts(rounds, 50, 5, rounds_online), 5))
    assert diagnosis["cycle_rounds"] == 5 * rounds_online
    assert (diagnosis["biased"], diagnosis["starved"]) == (False, {})
    assert advised(diagnosis) == ["strategy.name=auto"]


def test_a_cycle_with_jitter_and_drop_outs_is_found_within_a_tenth(tmp_path):
    lengths = np.random.default_rng(0).integers(17, 24, 60)
    group = np.repeat(np.arange(60) % 5, lengths)
    online = (np.arange(50) // 10 == group[:, None]) & coins(len(group), [0.8] * 50)
    assert diagnosed(write_run(tmp_path, online, 5))["cycle_rounds"] == pytest.approx(100, rel=0.1)


def test_unequal_shifts_are_a_bias_within_a_few_cycles(tmp_path):
    long_shift = np.arange(120) % 30 < 24
    assert diagnosed(write_run(tmp_path, np.stack([long_shift, ~long_shift], 1)))["biased"]


def test_nights_that_everybody_shares_need_no_change(tmp_path):
    diagnosis = diagnosed(write_run(tmp_path, np.tile((np.arange(400) % 20 < 8)[:, None], 12), 3))
    assert (diagnosis["cycle_rounds"], diagnosis["biased"], advised(diagnosis)) == (20, False, [])


def test_long_online_intervals_without_a_cycle_call_for_auto(tmp_path):
    online = np.logical_xor.accumulate(np.vstack([coins(1, [0.5] * 20, 1), coins(1_500, [0.01] * 20)]))
    diagnosis = diagnosed(write_run(tmp_path, online))
    assert (diagnosis["cycle_rounds"], advised(diagnosis)) == (None, ["strategy.name=auto"])


def test_a_client_that_is_never_online_is_starved_and_no_setting_is_offered(tmp_path):
    diagnosis = diagnosed(write_run(tmp_path, coins(100, [1, 1, 1, 0]), 2))
    assert (diagnosis["biased"], diagnosis["starved"], advised(diagnosis)) == (
        True,
        {"3": "never online"},
        [],
    )


def test_a_client_that_left_is_starved_unless_it_has_no_weight(tmp_path):
    online = np.arange(200)[:, None] < [200, 200, 120, 120]
    run = write_run(tmp_path, online, tables={"clients": {"target": [1.0, 1.0, 1.0, 0.0]}})
    diagnosis = diagnosed(run)
    assert (diagnosis["starved"], diagnosis["biased"]) == ({"2": "gone silent"}, True)


def test_late_replies_call_for_a_longer_deadline(tmp_path):
    late = {"weights": {"0": 0.5, "1": 0.5}, "missed": {"2": "deadline"}}
    diagnosis = diagnosed(write_run(tmp_path, coins(50, [1] * 3), fields=lambda _: late))
    assert diagnosis["starved"] == {"2": "replies missed"}
    assert advised(diagnosis) == ["server.deadline=120.0"]


@pytest.mark.parametrize(("per_round", "expected"), [(8, ["server.over_select=2"]), (20, [])])
def test_stragglers_call_for_spare_clients_if_there_are_any(tmp_path, per_round, expected):
    def slow(record):
        return {"time": 10.0 * record["round"], "seconds": {"train": 2.0, "stragglers": 8.0}}

    assert advised(diagnosed(write_run(tmp_path, coins(50, [1] * 20), per_round, fields=slow))) == expected


def test_a_run_that_diverged_calls_for_a_smaller_step(tmp_path):
    with pytest.raises(fedtide.DivergenceError):
        fedtide.simulate(bowls.experiment([[1.0], [2.0]], 500, local={"lr": 1000.0}), out=tmp_path, workers=1)
    assert advised(diagnosed(tmp_path)) == ["local.lr=0.1"]


def test_a_run_in_its_warm_up_is_not_judged_by_it(tmp_path):
    run = write_run(tmp_path, shifts(100, 4, 2, 5), tables={"rounds": 900, "warmup": {"rounds": 200}})
    assert advised(diagnosed(run)) == []


@pytest.mark.parametrize(
    ("period", "shares", "expected"),
    [
        (20, [0, 0, 1, 1], []),
        (7, [0, 0, 1, 1], ["strategy.period=20"]),
        (20, [0, 0, 0, 1], ["strategy.name=auto", "local.lr=0.03"]),
    ],
)
def test_advice_for_an_amplified_run_loads_when_pasted_or_set(tmp_path, period, shares, expected):
    online = np.array(shares) == (np.arange(400) // 10 % 2)[:, None]
    tables = {
        "strategy": {"name": "amplified", "amplification": 3.0, "period": period},
        "local": {"lr": 0.01},
    }
    diagnosis = diagnosed(write_run(tmp_path, online, tables=tables))
    assert advised(diagnosis) == expected

    pasted = tomllib.loads((tmp_path / "experiment.toml").read_text())
    for advice in diagnosis["recommendations"]:
        ((name, table),) = tomllib.loads(advice["toml"]).items()
        pasted[name] = table if advice["replaces_table"] else pasted[name] | table
    (tmp_path / "pasted.toml").write_text(tomli_w.dumps(pasted))
    experiment = load_experiment(tmp_path / "pasted.toml")
    assert experiment.to_dict() == load_experiment(tmp_path, parse_settings(expected)).to_dict()
    build_recipe(experiment)


@pytest.mark.parametrize(
    "availability",
    [{}, {"availability": {"kind": "bernoulli", "groups": 5, "probability": [0.9, 0.6, 0.3, 0.1, 0.05]}}],
    ids=["cycle", "uneven"],
)
def test_following_the_advice_gives_a_better_model_and_ends_it(tmp_path, availability):
    overrides = {"rounds": 200, "task.model": "linear", "evaluation.every": 10, **availability}

    def late_loss(name, changes):
        result = fedtide.simulate("demo", overrides=overrides | changes, out=tmp_path / name, workers=1)
        return result.history["loss"].tail(4).mean()

    before = late_loss("before", {"strategy.name": "fedavg"})
    advice = parse_settings(advised(diagnosed(tmp_path / "before")))
    assert late_loss("after", {"strategy.name": "fedavg"} | advice) < 0.8 * before
    assert advised(diagnosed(tmp_path / "after")) == []


@pytest.mark.parametrize(
    ("stand_ins", "tables", "advice"),
    [
        # 24 means × 500 million parameters × 4 bytes.
        (StandIns(few_clients=0, most=2), {}, ["server.memory_budget_gb=48"]),
        (StandIns(most=24), {}, []),
        (StandIns(few_clients=0, most=24), {"privacy": {"secure_aggregation": True}}, []),
    ],
)
def test_auto_with_little_memory_under_a_cycle_calls_for_more(tmp_path, stand_ins, tables, advice):
    metadata = {"parameters": 500_000_000, "method": stand_ins.traits()}
    tables = {"strategy": {"name": "auto"}} | tables
    run = write_run(tmp_path, shifts(100, 100, 2, 5), 5, tables=tables, metadata=metadata)
    assert advised(diagnosed(run)) == advice
