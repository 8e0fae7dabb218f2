"""The round loop, with scripted clients that take a second a round."""

import math

import pytest

import fedtide
from fedtide_server.loop import InterruptedRunError
from support import bowls
from support.processes import ledger
from support.scripted import ScriptedRun

CENTRES = [[0.0], [2.0], [4.0]]


def test_an_interruption_saves_the_last_whole_round_and_a_resume_ends_as_an_unbroken_run(tmp_path):
    experiment = bowls.experiment(CENTRES, 8, strategy={"name": "mifa"}, clients={"per_round": 2})
    broken = ScriptedRun(experiment, tmp_path / "broken")
    broken.grid.at(3.5, lambda: broken.grid.interrupt(InterruptedRunError(15)))
    with pytest.raises(InterruptedRunError):
        broken.run()
    assert len(broken.ledger) == 3
    ScriptedRun(experiment, broken.out, start="resume").run()
    ScriptedRun(experiment, tmp_path / "whole").run()
    assert [line["round"] for line in broken.ledger] == [*range(1, 9)]
    assert bowls.point(broken.out) == bowls.point(tmp_path / "whole")


def test_the_round_that_passes_the_time_limit_is_the_last_and_is_evaluated(tmp_path):
    run = ScriptedRun(bowls.experiment(CENTRES, 100, time_limit=4.5, evaluation={"every": 3}), tmp_path)
    assert run.run().rounds == 5
    assert [line["round"] for line in run.ledger if "metrics" in line] == [3, 5]


def test_over_selection_ends_a_round_with_its_first_valid_replies(tmp_path):
    (tmp_path / "nan-0").touch()
    tables = {"clients": {"per_round": 2}, "server": {"over_select": 2, "min_replies": 2}}
    run = ScriptedRun(
        bowls.experiment([[0.0]] * 4, 2, {"switches": str(tmp_path)}, **tables), tmp_path / "run"
    )
    run.grid.seconds = lambda id, request: [1, 2, 3, math.inf][int(id)] if request.metadata.group_id else 0
    run.run()
    assert [line["time"] for line in run.ledger] == [3, 6]
    assert all(line["missed"] == {"0": "non-finite", "3": "surplus"} for line in run.ledger)


def test_one_invalid_client_voids_no_simulated_round_under_over_selection(tmp_path):
    (tmp_path / "nan-0").touch()
    tables = {"clients": {"per_round": 3}, "server": {"over_select": 3, "min_replies": 3}}
    fedtide.simulate(
        bowls.experiment([[0.0]] * 6, 20, {"switches": str(tmp_path)}, **tables), out=tmp_path / "run"
    )
    assert [len(line["weights"]) for line in ledger(tmp_path / "run")] == [3] * 20


def test_a_round_that_overflows_the_model_is_not_kept(tmp_path):
    strategy = {"name": "amplified", "amplification": 1e308, "period": 2}
    run = ScriptedRun(bowls.experiment([[100.0]], strategy=strategy), tmp_path)
    with pytest.raises(fedtide.DivergenceError, match="overflowed in round 2"):
        run.run()
    assert len(run.ledger) == 1
    assert bowls.point(run.out) == [0]


def test_a_failed_and_a_late_probe_cost_no_update(tmp_path):
    (tmp_path / "fail-1").touch()
    tables = {"probes": {"every": 1, "deadline": 3}, "server": {"deadline": 1.5}}
    run = ScriptedRun(
        bowls.experiment([*CENTRES, [1.0]], 2, {"switches": str(tmp_path)}, **tables), tmp_path / "run"
    )
    run.grid.seconds = lambda id, request: 5 if id == "3" and "probe" in request.content else 1
    run.run()
    assert [line["missed"] for line in run.ledger] == [{"1": "error"}] * 2
    assert run.ledger[0]["probe"]["missing"] == {"failed": 1, "late": 1}
