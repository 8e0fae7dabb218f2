"""Metrics and the best model while the clients that evaluate come and go."""

import json
import math
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import fedtide
from fedtide.cli import roster
from fedtide.experiment.schema import FROM_PYTHON
from fedtide.runtime.console import summary
from fedtide_server.best import Best, Sites
from fedtide_server.storage.checkpoint import load_tree, save_tree
from support import bowls
from support.scripted import ScriptedRun

CENTRES = [0.0, 2.0, 10.0, 20.0]


def task(start=0.0, held_out=CENTRES, **more):
    test = bowls.make_task([[centre] for centre in held_out]).client_data
    return replace(
        bowls.make_task([[c] for c in CENTRES], [start]), test_data=None, client_test_data=test, **more
    )


def experiment(rounds, count=3, lr=0.1, every=1, evaluation=(), **tables):
    return {
        "rounds": rounds,
        "clients": {"count": count},
        "strategy": {"name": "fedavg"},
        "local": {"steps": 1, "lr": lr},
        "evaluation": {"every": every, **dict(evaluation)},
        **tables,
    }


def scripted(out, tables, own_task=None, away=(), **more):
    """A round starts every 2 s. Each of `away` is an id, with the first and the last round that it misses."""
    tables = tables | {"server": {"round_seconds": 2}, "task": {"name": FROM_PYTHON}}
    run = ScriptedRun(tables, out, task=own_task or task(), **more)
    for id, first, last in away:
        run.grid.at(2 * first - 2.5, lambda id=id: run.grid.disconnect(id))
        run.grid.at(2 * last - 0.5, lambda id=id: run.grid.connect(id))
    return run


def loss(x, client):
    return (x - CENTRES[client]) ** 2 / 2


def test_a_site_that_is_away_counts_by_its_latest_evaluation_also_after_a_resume(tmp_path):
    scripted(tmp_path, experiment(6), away=[("2", 5, 99)]).run()
    run = scripted(tmp_path, experiment(8), absent="2", start="resume")
    result = run.run()
    then, [now] = 4 * (1 - 0.9**4), bowls.point(tmp_path)
    assert result.metrics["loss"] == pytest.approx((loss(now, 0) + loss(now, 1) + loss(then, 2)) / 3)
    assert result.metrics["coverage"] == pytest.approx(1)
    assert result.stale == run.ledger[-1]["stale"] == {"share": pytest.approx(1 / 3), "since": 4}
    assert next(iter(result.worst)) == "2"
    assert "33% was away at the end" in summary(run.prepared, result)


def test_shifts_that_fall_between_the_evaluations_are_heard(tmp_path):
    """Only device 3 is ever online in a round that is evaluated."""
    run = scripted(tmp_path, experiment(24, count=4, lr=1e-12, every=8), absent="123")
    for shift in range(1, 12):
        run.grid.at(
            4 * shift - 0.5,
            lambda n=shift: (run.grid.disconnect(str((n - 1) % 4)), run.grid.connect(str(n % 4))),
        )
    result = run.run()
    assert result.metrics["loss"] == pytest.approx(np.mean([loss(0, client) for client in range(4)]))
    assert result.stale == {"share": 0.75, "since": 17}
    assert [line["round"] for line in run.ledger if "metrics" in line] == [8, 16, 24]


def test_a_removed_site_no_longer_counts(tmp_path):
    run = scripted(tmp_path, experiment(6, lr=1e-12))
    run.grid.at(5.5, lambda: roster.remove(tmp_path, "2"))
    assert run.run().metrics["loss"] == pytest.approx(1)


SECURE = {"privacy": {"secure_aggregation": True}}


def test_in_a_secure_sum_only_those_who_answer_count(tmp_path):
    result = scripted(tmp_path, experiment(4, count=4, lr=1e-12, **SECURE), away=[("3", 3, 99)]).run()
    assert (result.metrics["loss"], result.metrics["coverage"]) == pytest.approx((52 / 3, 0.75))
    assert result.stale is None


@pytest.mark.parametrize("tables", [{}, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("resume_after", [None, 18, 24])
def test_a_restart_neither_discards_the_best_model_nor_crowns_one_that_drifted(
    tmp_path, tables, resume_after
):
    """The model is 8 (1 − 0.9^t), and passes the held-out optimum 3 in round 4. Site 3 then leaves."""
    own = task(held_out=[5, 5, 5, -3])
    tables = experiment(24, count=4, evaluation={"keep_best": "loss"}, **tables)
    if resume_after == 18:
        first = scripted(tmp_path, tables | {"rounds": 18}, own, away=[("3", 6, 99)]).run()
        assert first.best_round > 10
        run = scripted(tmp_path, tables, own, absent="3", start="resume")
        run.grid.at(7.5, lambda: run.grid.connect("3"))
    else:
        run = scripted(tmp_path, tables, own, away=[("3", 6, 22)])
    result = run.run()
    if resume_after == 24:
        result = scripted(tmp_path, tables | {"rounds": 26}, own, start="resume").run()
    assert result.best_round == 4
    assert bowls.point(tmp_path, "best") == pytest.approx([8 * (1 - 0.9**4)])
    assert result.best_metrics == {"loss": run.ledger[3]["metrics"]["loss"]}


@pytest.mark.parametrize("tables", [{}, SECURE], ids=["plain", "secure"])
def test_a_site_that_leaves_late_takes_neither_the_best_model_nor_the_run_with_it(tmp_path, tables):
    tables = experiment(16, count=4, evaluation={"keep_best": "loss", "stop_after": 6}, **tables)
    result = scripted(tmp_path, tables, task(held_out=[5, 5, 5, -3]), away=[("3", 9, 99)]).run()
    assert (result.best_round, result.rounds) == (4, 16)


def test_a_site_that_leaves_for_good_does_not_freeze_the_best_model(tmp_path):
    tables = experiment(30, evaluation={"keep_best": "loss"})
    assert scripted(tmp_path, tables, task(start=-50), away=[("2", 3, 99)]).run().best_round == 30


def as_written_by_0_2(run):
    path = run / "checkpoint/latest.safetensors"
    tree = load_tree(path)
    del tree["snapshot"]["jobs"]
    tree["snapshot"]["membership"]["applied"] = 0
    tree["best"] = {
        key: tree["best"][key]
        for key in ("metric", "better", "round", "value", "evaluations_since", "coverage")
    }
    tree["best"]["equal_coverage"] = False
    with mock.patch("fedtide_server.storage.checkpoint.FORMAT", 2):
        save_tree(run / "older", tree)
    shutil.move(run / "older", path)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_the_search_starts_again_only_for_another_roster(tmp_path, older, added):
    """The first two sites' held-out optimum, 3, is passed in round 7. That of all three is the optimum, 4."""
    own = task(start=5, held_out=[3, 3, 6])
    tables = experiment(40, count=2, evaluation={"keep_best": "loss", "stop_after": 35})
    assert fedtide.simulate(tables, task=own, out=tmp_path).best_round == 7
    if older:
        as_written_by_0_2(tmp_path)
    if added:
        roster.add(tmp_path, "2")
    result = fedtide.simulate(tables | {"rounds": 100}, task=own, out=tmp_path, resume=True)
    assert result.rounds == (100 if added else 42)
    assert bowls.point(tmp_path, "best") == pytest.approx([4 if added else 1 + 4 * 0.9**7], abs=0.01)
    assert json.loads((tmp_path / "run.json").read_text())["best"]["metrics"] == result.best_metrics


def test_a_metric_that_fails_at_a_site_does_not_make_a_model_the_best(tmp_path):
    def error(x, target):
        return math.nan if target[0, 0] == 2 and x[0, 0] > 2 else (x - target[:, 2:]).abs().mean()

    tables = experiment(12, evaluation={"keep_best": "error"})
    result = fedtide.simulate(tables, task=task(metrics={"error": error}), out=tmp_path)
    assert result.best_round == 6  # 4 (1 − 0.9^t) passes 2 in round 7.


def test_a_metric_may_be_lacking_at_the_first_site_but_not_misspelt(tmp_path):
    own = task(metrics={"error": lambda x, target: 1.0 if target[0, 0] else math.nan})
    run = scripted(tmp_path / "a", experiment(4, evaluation={"keep_best": "error"}), own, absent="12")
    run.grid.at(3.5, lambda: run.grid.connect("1", "2"))
    assert run.run().best_round == 3
    with pytest.raises(fedtide.InputError, match="Did you mean 'error'"):
        fedtide.simulate(experiment(4, evaluation={"keep_best": "err"}), task=own, out=tmp_path / "b")


def test_equally_many_other_sites_are_not_compared():
    best = Best("loss", "lower").after(1, {"loss": 0.1}, Sites("a", 0.5))
    assert best.after(2, {"loss": 0.6}, Sites("a", 0.5)).round == 1
    assert best.after(2, {"loss": 0.6}, Sites("b", 0.5)).round == 2
