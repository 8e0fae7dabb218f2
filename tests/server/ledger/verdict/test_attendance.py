"""Which runs are incomplete, on scripted clients that take a second a round."""

import json
import logging

import pytest
from flwr.app import Error, Message

import fedtide
from support import bowls
from support.scripted import ScriptedRun


def scripted(folder, clients=4, rounds=40, absent=(), per_round=None, **tables):
    tables = {
        "server": {"round_seconds": 1},
        "strategy": {"name": "auto"},
        "clients": {"per_round": per_round or clients},
    } | tables
    return ScriptedRun(bowls.experiment([[1.0]] * clients, rounds, **tables), folder, absent)


def test_a_paced_run_whose_clients_all_die_is_incomplete(tmp_path):
    run = scripted(tmp_path)
    run.grid.at(2.5, lambda: run.grid.disconnect(*"0123"))
    result = run.run()
    assert result.left_out == dict.fromkeys("0123", "not counted from round 3 on: it was not connected")
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["verdict"], stored["left_out"]) == ("incomplete", result.left_out)


@pytest.mark.parametrize(("clients", "verdict"), [(19, "incomplete"), (20, "complete")])
def test_up_to_five_percent_may_be_left_out_and_is_named_all_the_same(tmp_path, clients, verdict):
    result = scripted(tmp_path, clients, 3, absent=["3"]).run()
    assert (result.verdict, result.left_out) == (verdict, {"3": "never counted: it was not connected"})


def test_shifts_that_come_and_go_are_complete(tmp_path):
    run = scripted(tmp_path, rounds=60, absent="123")
    for shift in range(1, 12):
        run.grid.at(
            5 * shift, lambda n=shift: (run.grid.disconnect(str((n - 1) % 4)), run.grid.connect(str(n % 4)))
        )
    assert run.run().left_out == {}


@pytest.mark.parametrize(("leaves", "joins", "left_out"), [(10, 0, ["2"]), (30, 20, []), (99, 38, ["3"])])
def test_a_client_must_be_there_for_a_fair_part_of_the_run(tmp_path, leaves, joins, left_out):
    run = scripted(tmp_path, absent="3")
    run.grid.at(leaves, lambda: run.grid.disconnect("2"))
    run.grid.at(joins, lambda: run.grid.connect("3"))
    assert list(run.run().left_out) == left_out


def test_a_run_of_nearly_only_empty_rounds_is_incomplete(tmp_path):
    run = scripted(tmp_path, rounds=100)
    for start in 0, 33, 66:
        run.grid.at(start + 2, lambda: run.grid.disconnect(*"0123"))
        run.grid.at(start + 32.5, lambda: run.grid.connect(*"0123"))
    assert set(run.run().left_out.values()) == {"only 4 of the 100 rounds had any update"}


def test_a_client_that_keeps_failing_is_left_out(tmp_path):
    run = scripted(tmp_path)
    run.grid.tamper = lambda id, request, reply: (
        Message(Error(2), reply_to=request) if id == "1" and run.grid.now > 4 else reply
    )
    assert run.run().left_out == {"1": "not counted from round 6 on: it raised errors"}


def test_a_published_method_does_not_answer_for_declared_absences_or_undrawn_clients(tmp_path):
    availability = {"leave": {"0-9": 2}, "join": {"10-19": 99}, "lost": 0.3}
    tables = {"availability": availability, "server": {"start_with": 59}, "strategy": {"name": "fedavg"}}
    run = scripted(tmp_path, 60, 5, absent=["59"], per_round=2, **tables)
    result = run.run()
    assert len(result.never_counted) > 10
    assert (result.verdict, list(result.left_out)) == ("complete", ["59"])
    assert result.shortfall > 1 / 6


def test_one_client_that_ends_set_aside_makes_a_run_incomplete(tmp_path):
    experiment = bowls.experiment([[1.0]] * 39 + [[1e4]], 3, strategy={"name": "auto"})
    result = fedtide.simulate(experiment, out=tmp_path)
    assert (result.verdict, list(result.left_out)) == ("incomplete", ["39"])


@pytest.mark.parametrize(("target", "verdict"), [("uniform", "incomplete"), ("examples", "complete")])
@pytest.mark.parametrize("networked", [False, True])
def test_a_client_with_no_data_is_named_and_the_others_train(tmp_path, target, verdict, networked):
    experiment = bowls.experiment([[0.0], [9.0], [4.0]], 80, {"sizes": [8, 0, 8]}, clients={"target": target})
    result = (
        ScriptedRun(experiment, tmp_path).run() if networked else fedtide.simulate(experiment, out=tmp_path)
    )
    assert (result.verdict, result.left_out) == (verdict, {"1": "it has no training examples"})
    assert bowls.point(tmp_path) == pytest.approx([2], abs=0.01)


def test_a_client_that_holds_nearly_all_examples_is_named_at_the_start(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "fedtide")
    fedtide.simulate(
        bowls.experiment([[0.0]] * 2, 1, {"sizes": [2, 98]}, clients={"target": "examples"}), out=tmp_path
    )
    assert "Client 1 holds 98.0% of the examples" in caplog.text


@pytest.mark.parametrize(
    ("name", "leavers", "leave", "left_out"),
    [
        ("fedavg", "23", 30, "23"),
        ("fedavg", "23", 38, ""),
        ("auto", "23", 30, ""),
        ("auto", "0123", 25, "0123"),
    ],
)
def test_a_late_absence_counts_if_the_model_drifts_or_stalls(tmp_path, name, leavers, leave, left_out):
    run = scripted(tmp_path, strategy={"name": name})
    run.grid.at(leave, lambda: run.grid.disconnect(*leavers))
    assert "".join(run.run().left_out) == left_out


def test_a_run_may_end_in_one_of_its_usual_nights(tmp_path):
    run = scripted(tmp_path, strategy={"name": "fedavg"})
    for start in 0, 20:
        run.grid.at(start + 8, lambda: run.grid.disconnect(*"0123"))
    run.grid.at(19.5, lambda: run.grid.connect(*"0123"))
    assert run.run().left_out == {}


def test_a_client_is_left_out_however_late_its_certificate_is_revoked(tmp_path):
    run, revoked = scripted(tmp_path), []
    run.grid.revoked_clients = lambda: [revoked.pop()] if revoked else []
    run.grid.at(35.5, lambda: (revoked.append("3"), run.grid.disconnect("3")))
    assert run.run().left_out == {"3": "its certificate is revoked"}
