"""What `auto` has not made up for, from the influence that each round records."""

import numpy as np
import pytest
import torch

import fedtide
from support import points
from support.points import point, rows
from support.private import EXAMPLE, SECURE
from support.processes import ledger

TWO_GROUPS = [0, 0, 0, 10, 10, 10]


@pytest.mark.parametrize("name", ["auto", "fedavg", "mifa", "fedvarp", "horvitz-thompson"])
def test_the_recorded_influence_is_what_moved_the_model(name, tmp_path):
    """Client n's gradient is always the n-th unit vector, so the model's coordinates are the influence."""
    task = fedtide.Task(
        model=lambda: torch.nn.Linear(4, 1, bias=False),
        loss=lambda output, _: -output.mean(),
        client_data=lambda id: [(torch.eye(4)[int(id)], 0)],
    )
    availability = {"kind": "bernoulli", "probability": [0.9, 0.6, 0.4, 0.3]}
    tables = {"clients": {"count": 4}, "strategy": {"name": name}, "availability": availability}
    first = fedtide.simulate({"rounds": 8, **tables}, task=task, out=tmp_path).state_dict()["weight"]
    last = fedtide.simulate({"rounds": 30, **tables}, task=task, out=tmp_path, resume=True).state_dict()[
        "weight"
    ]
    recorded = [sum(line["influence"].get(id, 0) for line in ledger(tmp_path)[8:]) for id in "0123"]
    assert (last - first)[0].tolist() == pytest.approx(recorded, rel=1e-3)


def test_the_ledger_of_a_large_roster_grows_with_the_replies_and_loses_no_influence(tmp_path):
    points.simulate(tmp_path, [0] * 1000, 400, clients={"per_round": 10}, local={"steps": 1})
    reports = [line["influence"] for line in ledger(tmp_path)[200:] if "influence" in line]
    assert sum(map(len, reports)) < 200 * 60
    assert np.sum([sum(report.values()) for report in reports]) == pytest.approx(200 * 4 * 0.05, rel=0.1)


def test_a_declared_absence_that_nothing_made_up_for_is_incomplete(tmp_path):
    result = points.simulate(tmp_path, [0, 2, 10], 20, availability={"join": {"2": 99}})
    assert (result.verdict, result.shortfall) == ("incomplete", pytest.approx(1 / 3, abs=1e-3))
    assert result.left_out == {"2": "never counted: [availability] has it offline"}


@pytest.mark.parametrize(("joins", "verdict"), [(20, "complete"), (59, "incomplete")])
def test_a_newcomer_needs_the_time_to_move_the_model(joins, verdict, tmp_path):
    result = points.simulate(tmp_path, [0, 10], 60, availability={"join": {"1": joins}}, local={"lr": 0.02})
    assert (result.verdict, abs(point(result) - 5) < 0.5) == (verdict, verdict == "complete")


def test_the_departed_are_lost_where_only_sums_are_known(tmp_path):
    result = points.simulate(tmp_path, TWO_GROUPS, 60, availability={"leave": {"3-5": 33}}, privacy=SECURE)
    assert (result.verdict, list(result.left_out)) == ("incomplete", ["3", "4", "5"])


@pytest.mark.parametrize(("leaves", "verdict"), [(3, "incomplete"), (40, "complete")])
def test_a_large_models_stand_in_serves_only_if_the_model_had_settled(leaves, verdict, tmp_path):
    result = points.simulate(
        tmp_path, [0, 2, 10], 60, start=-20.0, large=True, availability={"leave": {"0": leaves}}
    )
    assert (result.verdict, abs(point(result) - 4) < 0.1) == (verdict, verdict == "complete")


@pytest.mark.parametrize("privacy", [{}, {"privacy": SECURE}])
@pytest.mark.parametrize(
    "availability",
    [{}, {"kind": "cycle", "groups": 4, "rounds_online": 5}, {"kind": "bernoulli", "probability": 0.3}],
)
def test_sampling_and_ordinary_coming_and_going_raise_no_alarm(availability, privacy, tmp_path):
    tables = {"availability": availability, "clients": {"per_round": 5}, "local": {"steps": 1, "lr": 0.2}}
    result = points.simulate(tmp_path, np.linspace(0, 10, 600), 100, **tables, **privacy)
    assert len(result.never_counted) > 50
    assert (result.verdict, point(result)) == ("complete", pytest.approx(5, abs=0.5))


def test_early_stopping_waits_for_the_later_shifts(tmp_path):
    tables = {
        "availability": {"kind": "cycle", "groups": 3, "rounds_online": 30},
        "evaluation": {"stop_after": 3, "every": 4},
    }
    result = points.simulate(tmp_path, [0, 2, 10], 1000, task={"test_data": lambda: rows(4)}, **tables)
    assert 60 < result.rounds < 200
    assert (result.verdict, point(result)) == ("complete", pytest.approx(4, abs=0.25))


def test_a_run_whose_budgets_end_it_early_is_incomplete(tmp_path):
    privacy = EXAMPLE | {"turns": 10, "accounts": str(tmp_path / "accounts")}
    assert points.simulate(tmp_path / "first", [0, 2], 8, privacy=privacy).verdict == "complete"
    second = points.simulate(tmp_path / "second", [0, 2], 10, privacy=privacy)
    assert second.left_out == dict.fromkeys("01", "its privacy budget was spent after 2 of its 10 turns")


def test_stand_ins_that_privacy_noise_wears_down_count_for_what_is_left(tmp_path):
    availability = {"kind": "bernoulli", "probability": [0.15, 0.9]}
    tables = {"availability": availability, "privacy": EXAMPLE | {"clip": 3}, "local": {"steps": 2}}
    result = points.simulate(tmp_path, [2, 0], 100, [64, 64], large=True, **tables)
    assert (result.verdict, list(result.left_out)) == ("incomplete", ["0"])


def test_a_client_that_is_added_after_an_early_stop_is_trained(tmp_path):
    tables = {"clients": {"count": 2}, "evaluation": {"stop_after": 3, "every": 2}}
    keys = {"task": {"test_data": lambda: rows(1)}, **tables}
    assert points.simulate(tmp_path, [0, 2, 10], 200, **keys).rounds < 50
    (tmp_path / "roster.jsonl").write_text('{"add": ["2"]}\n')
    result = points.simulate(tmp_path, [0, 2, 10], 200, resume=True, **keys)
    # It may stop once it lacks under 2.5% of the objective, which here is a distance of 0.25.
    assert (point(result), result.verdict) == (pytest.approx(4, abs=0.25), "complete")


@pytest.mark.parametrize("secure", [{}, SECURE])
def test_under_dp_sgd_one_site_that_has_long_been_away_has_faded(secure, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("client,start,end\n0,0,50\n1,0,50\n2,0,50\n3,0,5\n3,20,39\n")
    availability = {"kind": "trace", "file": str(trace), "round_seconds": 1}
    tables = {"availability": availability, "privacy": EXAMPLE | secure, "local": {"steps": 1}}
    result = points.simulate(tmp_path / "run", [0, 0, 0, 10], 50, [64] * 4, large=True, **tables)
    assert (result.verdict, "3" in result.left_out) == ("incomplete", True)


def test_under_dp_sgd_short_shifts_are_complete_wherever_the_run_ends(tmp_path):
    availability = {"kind": "cycle", "groups": 2, "rounds_online": 5}
    tables = {"availability": availability, "privacy": EXAMPLE, "local": {"steps": 1}}
    assert points.simulate(tmp_path, [0, 10], 50, [64] * 2, large=True, **tables).verdict == "complete"
