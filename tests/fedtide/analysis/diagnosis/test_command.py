"""`fedtide diagnose` on runs and traces as users have them."""

import json
import shlex
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import fedtide
from fedtide.cli import app
from fedtide.experiment.loading import parse_settings
from support import bowls
from support.ledgers import diagnosed, read_ledger, shifts, write_run


def diagnose(*arguments):
    return CliRunner().invoke(app, ["diagnose", *map(str, arguments)], catch_exceptions=False)


def test_a_live_run_needs_neither_its_task_nor_its_trace_nor_torch(tmp_path):
    gone = {"rounds": 1_000, "availability": {"kind": "trace", "file": "/gone.csv", "round_seconds": 5.0}}
    run = write_run(tmp_path, shifts(100, 10, 5, 4), tables=gone)
    with (run / "rounds.jsonl").open("a") as ledger:
        ledger.write('{"round":101,"asked":["0"')
    command = [sys.executable, "-X", "importtime", "-m", "fedtide", "diagnose", run, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    diagnosis = json.loads(done.stdout)
    assert (diagnosis["rounds"], diagnosis["finished"], diagnosis["cycle_rounds"]) == (100, False, 20)
    assert " numpy\n" in done.stderr
    assert " torch\n" not in done.stderr


def test_the_text_names_the_cycle_and_ends_with_the_advice(tmp_path):
    text = diagnose(write_run(tmp_path, shifts(100, 40, 5, 4), 4)).stdout
    assert "repeats every 20 rounds" in text
    assert text.endswith("--set strategy.name=auto\n")


@pytest.mark.parametrize("online", [[[1]], [[0, 0]] * 20], ids=["one round", "nobody"])
def test_the_smallest_runs_give_text_and_strict_json(tmp_path, online):
    run = write_run(tmp_path, online)
    assert "Recommendations" in diagnose(run).stdout
    assert json.loads(diagnose(run, "--json").stdout, parse_constant=pytest.fail)["recommendations"] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"round": 3, "ask', "damaged at round 3"),
        ("[]", "damaged at round 3"),
        ('{"round": 3}', "round 3 .no such field or client: 'time'"),
        ('{"round": 7}', "for round 7"),
    ],
)
def test_damage_inside_a_ledger_is_named(tmp_path, line, cause):
    ledger = write_run(tmp_path, shifts(5, 2, 1, 1)) / "rounds.jsonl"
    lines = ledger.read_text().splitlines()
    ledger.write_text("\n".join([*lines[:2], line, *lines[3:]]))
    with pytest.raises(fedtide.InputError, match=cause):
        diagnose(tmp_path)


def test_a_weight_for_an_unknown_client_is_named_with_its_round(tmp_path):
    def stranger(record):
        return {"weights": {"nobody": 1.0}} if record["round"] == 3 else {}

    with pytest.raises(fedtide.InputError, match=r"round 3 .no such field or client: 'nobody'"):
        diagnose(write_run(tmp_path, shifts(5, 2, 1, 1), fields=stranger))


def test_what_is_not_one_started_run_is_refused_with_the_remedy(tmp_path):
    (write_run(tmp_path / "runs" / "a", [[1]]) / "rounds.jsonl").write_text("")
    (tmp_path / "empty").mkdir()
    (tmp_path / "week.csv").write_text("client,start,end\na,0,604800\n")
    for arguments, remedy in [
        (["nowhere"], "does not exist"),
        (["empty"], "has no rounds.jsonl"),
        (["runs"], "Give one of them"),
        (["runs/a"], "No round has finished"),
        (["week.csv"], "needs --round-seconds"),
        (["week.csv", "--round-seconds", 0.001], "Raise --round-seconds"),
    ]:
        with pytest.raises(fedtide.InputError, match=remedy):
            diagnose(tmp_path / arguments[0], *arguments[1:])


def test_a_trace_is_diagnosed_before_any_training(tmp_path):
    rows = "".join(f"{hour * 3600},{int(hour % 24 < 18)},{int(hour % 24 >= 18)}\n" for hour in range(24 * 7))
    (trace := tmp_path / "online.csv").write_text("time,oslo,lyon\n" + rows)
    diagnosis = json.loads(diagnose(trace, "--round-seconds", 1800, "--json").stdout)
    assert (diagnosis["cycle_rounds"], diagnosis["biased"]) == (48, True)
    assert diagnosis["clients"]["oslo"]["realised"] == pytest.approx(0.75)


def test_an_exported_trace_replays_the_run_and_overwrites_nothing(tmp_path):
    online = np.random.default_rng(0).random((30, 3)) < [0.7, 0.3, 0]
    names = {"names": ["oslo", "=lyon", "bern"]}
    run, trace = write_run(tmp_path / "run", online, tables={"clients": names}), tmp_path / "seen it.csv"
    words = shlex.split(diagnose(run, "--export-trace", trace).stdout.splitlines()[-1])
    replay = parse_settings(word for word in words if "=" in word)
    bowl = bowls.make_task([[0.0]])
    task = fedtide.Task(model=bowl.model, loss=bowl.loss, client_data=lambda _: bowl.client_data("0"))
    experiment = bowls.experiment([[0.0]] * 3, 30, clients=names) | {"task": {"name": "digits"}}
    fedtide.simulate(experiment, overrides=replay, task=task, out=tmp_path / "again", workers=1)
    changes = [[(r["online"], r["offline"]) for r in read_ledger(own)] for own in (run, tmp_path / "again")]
    assert changes[0] == changes[1]
    with pytest.raises(fedtide.InputError, match="already exists"):
        diagnose(run, "--export-trace", run / "rounds.jsonl")


def test_memory_stays_far_below_a_matrix_of_rounds_by_clients(tmp_path):
    rounds, clients = 2_000, 10_000
    run = write_run(tmp_path, shifts(rounds, clients, 5, 100), 5)
    tracemalloc.start()
    try:
        assert diagnosed(run)["cycle_rounds"] == 500
        assert tracemalloc.get_traced_memory()[1] < rounds * clients * 8 / 6
    finally:
        tracemalloc.stop()


def test_probes_say_what_dominates_in_the_diagnosis_and_the_report(tmp_path):
    # Clients that agree, each with scattered examples: only the noise of a minibatch is left.
    tables = {"task": {"noise": 3.0, "sizes": [64] * 4}, "local": {"steps": 1}, "probes": {"every": 10}}
    fedtide.simulate(bowls.experiment([[1.0, 1.0]] * 4, 30, **tables), out=tmp_path, workers=1)
    assert diagnosed(tmp_path)["probes"]["dominant"] == "noise"
    assert "Noise dominates" in diagnose(tmp_path).stdout
    CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False)
    assert "Noise dominates" in (tmp_path / "report.html").read_text("utf-8")
