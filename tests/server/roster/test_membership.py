"""Changes of the roster and of the settings, in live and in stopped runs."""

import pytest

import fedtide
from fedtide.cli import roster
from fedtide_server.storage.checkpoint import load_tree, save_tree
from fedtide_server.storage.control import members_after, read_roster_changes
from support import bowls
from support.methods import METHODS, ROBUST
from support.processes import ledger
from support.scripted import ScriptedRun

CENTRES = [[0.0], [3.0], [6.0], [15.0]]


def experiment(rounds, name="auto", count=3, **tables):
    tables = {"strategy": METHODS[name], "local": {"steps": 1, "lr": 0.3}} | tables
    return bowls.experiment(
        CENTRES, rounds, **tables | {"clients": {"count": count, **tables.get("clients", {})}}
    )


def changes(run):
    return {line["round"]: line["changes"] for line in ledger(run) if "changes" in line}


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("fedadam", "fedyogi", *ROBUST)])
def test_every_method_follows_the_roster_of_a_stopped_run(tmp_path, name):
    fedtide.simulate(experiment(10, name), out=tmp_path)
    roster.add(tmp_path, "3")
    roster.remove(tmp_path, "0")
    assert fedtide.simulate(tmp_path, overrides={"rounds": 20}, resume=True).verdict == "complete"
    fedtide.simulate(tmp_path, overrides={"rounds": 150}, resume=True)
    assert changes(tmp_path) == {11: {"added": ["3"], "removed": ["0"]}}
    assert ledger(tmp_path)[-1]["asked"] == ["1", "2", "3"]
    assert bowls.point(tmp_path) == pytest.approx([8], abs=0.3)


def test_a_live_run_waits_for_an_added_client_and_forgets_a_removed_one_at_once(tmp_path):
    run = ScriptedRun(experiment(120, "mifa"), tmp_path)
    run.grid.at(9.5, lambda: roster.add(tmp_path, "3"))
    run.grid.at(50, lambda: run.grid.connect("3"))
    run.grid.at(99.5, lambda: roster.remove(tmp_path, "3"))
    assert run.run().left_out == {}
    assert changes(tmp_path) == {11: {"added": ["3"]}, 61: {"removed": ["3"]}}
    assert run.ledger[10]["asked"] == list("0123")
    # At the optimum of four, 6, the first step toward that of three is a full one.
    assert run.ledger[60]["update_norm"] == pytest.approx(0.3 * (6 - 3), rel=1e-4)


def test_removing_the_client_that_a_run_waits_for_lets_it_start(tmp_path):
    run = ScriptedRun(experiment(2), tmp_path, absent="2")
    run.grid.at(500, lambda: roster.remove(tmp_path, "2"))
    assert run.run().verdict == "complete"


def test_a_removed_client_can_come_back_and_its_late_work_is_dropped(tmp_path):
    run = ScriptedRun(experiment(12, server={"deadline": 2}), tmp_path)
    run.grid.seconds = lambda id, request: (
        5 if id == "2" and request.metadata.group_id == "1" else 1 if request.metadata.group_id else 0
    )
    run.grid.at(1.5, lambda: roster.remove(tmp_path, "2"))
    run.grid.at(8.5, lambda: roster.add(tmp_path, "2"))
    run.run()
    assert [line["round"] for line in run.ledger if "2" in line["weights"]] == [9, 10, 11, 12]


def test_a_client_whose_certificate_is_revoked_is_forgotten_and_not_waited_for(tmp_path):
    run, revoked = (
        ScriptedRun(experiment(60, "mifa", count=4, clients={"target": [1, 1, 1, 1]}), tmp_path),
        [],
    )
    run.grid.revoked_clients = lambda: [revoked.pop()] if revoked else []
    run.grid.at(6.5, lambda: (run.grid.disconnect("3"), revoked.append("3")))
    assert list(run.run().left_out) == ["3"]
    assert (changes(tmp_path), run.grid.now) == ({8: {"revoked": ["3"]}}, 60)
    assert bowls.point(tmp_path) == pytest.approx([3], abs=1e-3)


def test_an_added_client_takes_its_weight_in_a_listed_target(tmp_path):
    fedtide.simulate(experiment(1, "fedavg", clients={"target": [1, 1, 2]}), out=tmp_path)
    roster.add(tmp_path, "3", weight=4)
    fedtide.simulate(tmp_path, overrides={"rounds": 2}, resume=True)
    assert list(ledger(tmp_path)[1]["weights"].values()) == [1 / 8, 1 / 8, 1 / 4, 1 / 2]


def test_a_resume_takes_a_new_step_size_and_cohort_and_the_ledger_says_so(tmp_path):
    fedtide.simulate(experiment(4, "mifa"), out=tmp_path)
    changed = experiment(4, "mifa", local={"steps": 1, "lr": 0.1}, clients={"per_round": 1})
    for rounds in 4, 6, 8:
        fedtide.simulate(changed | {"rounds": rounds}, out=tmp_path, resume=True)
    settings = {"clients.per_round": [3, 1], "local.lr": [0.3, 0.1], "strategy.period": [1, 3]}
    assert changes(tmp_path) == {5: {"settings": settings}}
    assert [(line["lr"], len(line["asked"])) for line in ledger(tmp_path)[3:5]] == [(0.3, 3), (0.1, 1)]


class Opaque(fedtide.Weighting):
    def init(self, clients):
        return {"anything": 0}

    def weigh(self, state, round, counted):
        return round.target[counted]


@pytest.mark.parametrize(
    ("command", "ids", "message"),
    [
        (roster.add, "2", "already"),
        (roster.add, "a\tb", "printable"),
        (roster.remove, "7", "not on the roster"),
        (roster.remove, "0-2", "at least 1"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(tmp_path, command, ids, message):
    fedtide.simulate(experiment(1), out=tmp_path)
    with pytest.raises(fedtide.InputError, match=message):
        command(tmp_path, ids)


def test_a_stage_or_a_task_that_cannot_follow_is_named(tmp_path):
    fedtide.simulate(experiment(1), out=tmp_path / "own", weighting=Opaque())
    fedtide.simulate("demo", overrides={"rounds": 1}, out=tmp_path / "demo")
    for run, name in ("own", "Opaque"), ("demo", "digits"):
        with pytest.raises(fedtide.InputError, match=name):
            roster.add(tmp_path / run, "new")


@pytest.mark.parametrize("name", ["fedau", "horvitz-thompson", "fedstale"])
def test_the_rounds_before_a_client_was_added_are_no_absence(tmp_path, name):
    fedtide.simulate(experiment(40, name), out=tmp_path)
    roster.add(tmp_path, "3")
    fedtide.simulate(tmp_path, overrides={"rounds": 45}, resume=True)
    assert [line["weights"]["3"] for line in ledger(tmp_path)[40:]] == [0.25] * 5


@pytest.mark.parametrize("per_round", [2, 3])
def test_a_new_cohort_size_is_taken_as_given_on_a_grown_roster(tmp_path, per_round):
    fedtide.simulate(experiment(2, count=2, clients={"per_round": 1}), out=tmp_path)
    roster.add(tmp_path, "2,3")
    fedtide.simulate(tmp_path, overrides={"rounds": 4, "clients.per_round": per_round}, resume=True)
    assert len(ledger(tmp_path)[-1]["asked"]) == per_round


def test_the_last_client_with_any_weight_cannot_be_removed(tmp_path):
    fedtide.simulate(experiment(2, clients={"target": [0, 0, 1]}), out=tmp_path)
    with pytest.raises(fedtide.InputError, match="weight 0"):
        roster.remove(tmp_path, "2")
    roster.add(tmp_path, "3")
    roster.remove(tmp_path, "2")


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("kept", [0, 1])
def test_changes_that_the_file_has_lost_are_restored_and_later_ones_apply(tmp_path, kept, older, monkeypatch):
    path = tmp_path / "roster.jsonl"
    fedtide.simulate(experiment(2, "fedavg"), out=tmp_path)
    path.write_text('{"add": ["3"]}\n{"remove": ["0"]}\n')
    fedtide.simulate(tmp_path, overrides={"rounds": 4}, resume=True)
    if older:  # 0.2.0 only counted the changes.
        tree = load_tree(checkpoint := tmp_path / "checkpoint/latest.safetensors")
        tree["snapshot"]["membership"]["applied"] = 2
        with monkeypatch.context() as patch:
            patch.setattr("fedtide_server.storage.checkpoint.FORMAT", 2)
            save_tree(tmp_path / "older", tree)
        (tmp_path / "older").replace(checkpoint)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:kept]))
    roster.remove(tmp_path, "2")
    fedtide.simulate(tmp_path, overrides={"rounds": 60}, resume=True)
    assert changes(tmp_path) == {3: {"added": ["3"], "removed": ["0"]}, 5: {"removed": ["2"]}}
    assert bowls.point(tmp_path) == pytest.approx([9], abs=0.01)
    assert members_after("012", read_roster_changes(tmp_path)) == {
        "0": False,
        "1": True,
        "2": False,
        "3": True,
    }


def test_a_live_run_restores_its_file_of_changes(tmp_path):
    run = ScriptedRun(experiment(9), tmp_path)
    run.grid.at(1.5, lambda: roster.remove(tmp_path, "2"))
    run.grid.at(3.5, (tmp_path / "roster.jsonl").unlink)
    run.grid.at(5.5, lambda: roster.add(tmp_path, "2"))
    run.run()
    assert changes(tmp_path) == {3: {"removed": ["2"]}, 7: {"added": ["2"]}}


@pytest.mark.parametrize("target", [[1, 1, 1], [1, 1, 1, 0]])
def test_a_secure_run_keeps_enough_clients_for_a_sum(tmp_path, target, caplog):
    secure = experiment(
        2, count=len(target), clients={"target": target}, privacy={"secure_aggregation": True}
    )
    fedtide.simulate(secure | {"strategy": {"name": "fedavg"}}, out=tmp_path)
    with pytest.raises(fedtide.InputError, match=r"needs 3 clients.*and 2 would remain"):
        roster.remove(tmp_path, "2")
    (tmp_path / "roster.jsonl").write_text('{"remove": ["2"]}\n')  # As 0.2.0 allowed.
    fedtide.simulate(tmp_path, overrides={"rounds": 3}, resume=True)
    assert list(ledger(tmp_path)[-1]["weights"]) == ["0", "1", "2"]
    assert "Client 2 cannot be removed" in caplog.text


def test_additions_stop_at_the_rosters_limit(tmp_path, monkeypatch):
    fedtide.simulate(experiment(1), out=tmp_path)
    monkeypatch.setattr("fedtide.experiment.schema.MOST_CLIENTS", 10)
    roster.add(tmp_path, "3-7")
    with pytest.raises(fedtide.InputError, match="at most 10 ids"):
        roster.add(tmp_path, "8-10")
    roster.add(tmp_path, "8-9")
