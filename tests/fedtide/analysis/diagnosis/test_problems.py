"""Findings that need runs of a kind that is slow to make, on hand-made ledgers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fedtide import InputError
from fedtide.cli import app
from fedtide.report import write_report
from support.ledgers import advised, diagnosed, learning_well, printed, problems, shifts, write_run

EVERYBODY = np.ones((60, 4), bool)
LAST_LEAVES = np.arange(60)[:, None] < [60, 60, 60, 10]
LEFT_OUT = {"verdict": "incomplete", "left_out": {"3": "not counted from round 11 on: it was not connected"}}
SPENT = {"privacy": {"unit": "client", "epsilon": 7.9912, "delta": 1e-5, "disclose": ["counts"]}}


def changing(changes):
    return lambda record: learning_well(record) | ({"changes": changes} if record["round"] == 11 else {})


def test_an_incomplete_run_leads_with_who_was_left_out_and_why(tmp_path):
    run = write_run(tmp_path, LAST_LEAVES, fields=learning_well, metadata=LEFT_OUT)
    assert problems(diagnosed(run))[0] == "incomplete"
    assert "Verdict The run is incomplete, because it left out client 3 (not counted from" in printed(run)
    assert "get it online" in printed(run)


def test_a_removed_client_is_neither_starved_nor_a_bias(tmp_path):
    diagnosis = diagnosed(write_run(tmp_path, LAST_LEAVES, fields=changing({"removed": ["3"]})))
    assert (problems(diagnosis), diagnosis["starved"], diagnosis["removed"]) == ([], {}, ["3"])


@pytest.mark.parametrize("how", ["removed after the run", "revoked", "declared"])
def test_nobody_who_was_sent_away_is_asked_back(tmp_path, how):
    tables = {"availability": {"leave": {"3": 11}}} if how == "declared" else {}
    fields = changing({"revoked": ["3"]} if how == "revoked" else {})
    run = write_run(tmp_path, LAST_LEAVES, tables=tables, fields=fields, metadata=LEFT_OUT)
    if how == "removed after the run":
        (run / "roster.jsonl").write_text('{"remove": ["3"]}\n')
    assert "get it online" not in printed(run)
    assert ("fedtide roster remove" in printed(run)) == (how == "revoked")


def test_a_run_whose_clients_all_died_is_no_success_without_a_recorded_verdict(tmp_path):
    run = write_run(tmp_path, np.tile(np.arange(200)[:, None] < 3, 4), fields=learning_well)
    assert problems(diagnosed(run))[0] == "no-updates"


def test_a_live_run_names_who_is_set_aside(tmp_path):
    aside = {"weights": dict.fromkeys("012", 1 / 3), "missed": {"3": "set-aside"}, "set_aside": ["3"]}
    run = write_run(tmp_path, EVERYBODY, tables={"rounds": 99}, fields=lambda own: learning_well(own) | aside)
    diagnosis = diagnosed(run)
    assert (problems(diagnosis), diagnosis["problems"][0]["clients"]) == (["set-aside"], ["3"])
    assert advised(diagnosis) == []


@pytest.mark.parametrize(
    ("tables", "more", "expected"),
    [
        ({}, {}, ["outlier"]),
        ({}, {"client_steps": {"0": 1, "1": 1, "2": 2, "3": 40}}, []),
        ({"local": {"epochs": 1}}, {"influence": None}, ["unrecorded"]),
        ({"strategy": {"name": "fedavg", "screen": 50.0}}, {"influence": None}, []),
        ({"strategy": {"name": "fedavg", "screen": True}}, {}, []),
        ({"privacy": {"unit": "example", "epsilon": 1.0, "delta": 1e-5, "clip": 1.0}}, {}, []),
    ],
    ids=["unexplained", "more steps", "more examples", "allowed", "screened", "its own noise"],
)
def test_a_long_update_is_an_outlier_unless_something_explains_it(tmp_path, tables, more, expected):
    sizes = {"norms": {"0": 1, "1": 1, "2": 2, "3": 40}, "examples": {"0": 10, "1": 10, "2": 20, "3": 400}}
    run = write_run(tmp_path, EVERYBODY, tables=tables, fields=lambda own: learning_well(own) | sizes | more)
    assert problems(diagnosed(run)) == expected


def test_a_returning_shift_with_long_updates_is_no_outlier(tmp_path):
    def fields(record):
        norm = 0.5 ** ((record["round"] - 1) % 10)
        return learning_well(record) | {"norms": dict.fromkeys(record["weights"], norm)}

    assert "outlier" not in problems(diagnosed(write_run(tmp_path, shifts(60, 3, 3, 10), fields=fields)))


@pytest.mark.parametrize("kept", [False, True])
def test_overfitting_calls_for_keeping_the_best_model(tmp_path, kept):
    def fields(record):
        number = record["round"]
        return {"train_loss": 1 / number, "metrics": {"loss": 0.3 + 0.4 / number + number / 200}}

    tables = {"evaluation": {"keep_best": "loss"}} if kept else {}
    diagnosis = diagnosed(write_run(tmp_path, EVERYBODY, tables=tables, fields=fields))
    assert diagnosis["learning"] == "overfits"
    assert advised(diagnosis) == ([] if kept else ["evaluation.keep_best=averaged_loss"])


def test_what_run_json_records_of_the_start_and_the_end_is_used(tmp_path):
    assert diagnosed(write_run(tmp_path, EVERYBODY, fields=learning_well))["learning"] == "learnt"
    better_untrained = {"first_metrics": {"loss": 0.01}}
    assert (
        diagnosed(write_run(tmp_path, EVERYBODY, 4, 0, {}, learning_well, better_untrained))["learning"]
        == "worse"
    )
    for culprit, advice in (None, "local.lr=0.005"), ("2", "strategy.screen=true"):
        ended = {"diverged": {"culprit": culprit}}
        diagnosis = diagnosed(write_run(tmp_path, EVERYBODY, metadata=ended))
        assert (problems(diagnosis), advised(diagnosis)[-1]) == (["diverged"], advice)
    with pytest.raises(InputError, match=r"diverged in its first round.*client 2"):
        diagnosed(write_run(tmp_path, EVERYBODY[:0], tables={"rounds": 9}, metadata=ended))


def test_a_run_that_stopped_improving_is_finished_and_shows_its_best(tmp_path):
    ended = {"verdict": "complete", "best": {"metric": "averaged_loss", "round": 40, "value": 0.25}}
    run = write_run(tmp_path, EVERYBODY, tables={"rounds": 500}, fields=learning_well, metadata=ended)
    assert diagnosed(run)["finished"]
    assert "best evaluation was in round 40: averaged_loss 0.25" in printed(run)


def test_the_model_that_is_delivered_comes_first_and_stale_evaluations_are_named(tmp_path):
    def fields(record):
        stale = {40: {"share": 0.25, "since": 31}, 60: {"share": 0.5, "since": 52}}.get(record["round"])
        return learning_well(record) | {"stale": stale}

    best = {"metric": "averaged_loss", "round": 40, "value": 0.25, "metrics": {"loss": 0.25, "auc": 0.9}}
    tables, ended = {"evaluation": {"keep_best": "averaged_loss"}}, {"verdict": "complete", "best": best}
    run = write_run(tmp_path, EVERYBODY, tables=tables, fields=fields, metadata=ended)
    text, page = printed(run), write_report([run]).read_text("utf-8")
    assert "Model Best model: loss 0.25, auc 0.9. It is from round 40" in text
    assert "In that evaluation, 25% of the objective was away" in text
    assert "up to 50% of the objective was away, and counts by stale evaluations" in text
    assert diagnosed(run)["stale"] == {"share": 0.5, "since": 52}
    assert re.findall(r'data-label="([\w ]+), loss" class="score">(.*?)<', page)[0] == ("Best model", "0.25")
    assert "up to 50% of the metrics is from stale evaluations" in page

    del best["metrics"]  # As release 0.2.0 stored it.
    run = write_run(tmp_path, EVERYBODY, tables=tables, fields=fields, metadata=ended)
    assert diagnosed(run)["best"]["metrics"] == {"loss": 0.25}


def test_a_users_own_recipe_is_judged_by_its_recorded_traits(tmp_path):
    tables = {"strategy": {"name": "/home/ada/method.py:mine"}}
    plain = write_run(tmp_path / "plain", shifts(200, 4, 2, 5), tables=tables, fields=learning_well)
    assert problems(diagnosed(plain)) == ["cycle"]
    assert "of method.py:mine on" in printed(plain)
    traits = {"method": {"memory": 1.0}}
    assert not problems(
        diagnosed(write_run(tmp_path, shifts(200, 4, 2, 5), 4, 0, tables, learning_well, traits))
    )


def test_a_private_run_shows_epsilon_and_claims_nothing_that_it_withholds(tmp_path):
    tables = {"privacy": {"unit": "client", "epsilon": 8.0, "delta": 1e-5, "clip": 0.3}}
    run = write_run(tmp_path, shifts(100, 4, 2, 5), tables=tables, metadata=SPENT)
    diagnosis = diagnosed(run)
    assert (diagnosis["learning"], advised(diagnosis), diagnosis["privacy"]) == (
        "unknown",
        [],
        SPENT["privacy"],
    )
    for text in printed(run), write_report([run]).read_text("utf-8"):
        assert "ε = 8 at δ = 1e-05 is spent, for each client, apart from the disclosed counts." in text
    cell = '8<small class="terms">at δ = 1e-05, for each client, apart from the disclosed counts'
    assert cell in write_report([run]).read_text("utf-8")
    status = CliRunner().invoke(app, ["status", str(run)], catch_exceptions=False).stdout
    assert "ε = 8 at δ = 1e-05 is spent, for each client, apart from the disclosed counts." in status


@pytest.mark.parametrize("secure", [False, True])
def test_a_secure_run_warns_of_a_second_run_with_its_seed(tmp_path, secure):
    run = write_run(tmp_path, EVERYBODY, tables={"privacy": {"secure_aggregation": True}} if secure else {})
    assert ("Two runs with one seed can be subtracted" in printed(run)) == secure


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["server.compression=true"]),
        ({"tables": {"server": {"compression": True}}}, []),
        ({"metadata": {"carrier": "simulation"}}, []),
        ({"bytes": 4_000}, []),
        ({"upload": 0.0}, []),
    ],
)
def test_slow_transfer_calls_for_compression(tmp_path, changes, expected):
    seconds = {"download": 0.1, "train": 0.15, "upload": changes.get("upload", 0.25)}
    fields = {"seconds": seconds, "bytes": {"sent": changes.get("bytes", 10**7)}}
    metadata = changes.get("metadata", {"carrier": "grpc"})
    run = write_run(tmp_path, EVERYBODY, 4, 0, changes.get("tables", {}), lambda _: fields, metadata)
    assert advised(diagnosed(run)) == expected


def test_keys_of_a_later_version_do_not_stop_a_diagnosis(tmp_path):
    tables = {"later": {"key": 1}, "server": {"later": True}}
    assert diagnosed(write_run(tmp_path, EVERYBODY, tables=tables))["rounds"] == 60


def test_a_private_experiment_file_is_explained(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    run = write_run(tmp_path, EVERYBODY)
    monkeypatch.setattr(Path, "read_text", refuse)  # Permissions do not stop root.
    with pytest.raises(InputError, match=r"experiment\.toml. Only its owner may.*password"):
        write_report([run])


def test_extreme_losses_give_strict_json(tmp_path):
    def fields(record):
        huge = dict.fromkeys(record["weights"], 1e300 * (record["round"] % 2))
        return {"train_loss": 1e300, "norms": huge, "losses": huge, "metrics": {"loss": 1e300}}

    run = write_run(tmp_path, EVERYBODY, fields=fields)
    assert json.loads(json.dumps(diagnosed(run), allow_nan=False))["metrics"] == {"loss": 1e300}
