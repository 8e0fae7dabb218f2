"""Late updates and buffered rounds, on scripted clients and on the simulator's clock."""

import math
from collections import Counter

import pytest

import fedtide
from support import bowls
from support.processes import ledger
from support.scripted import ScriptedRun

CENTRES = [[0.0], [10.0], [20.0], [30.0]]


def scripted(folder, seconds, rounds=60, name="auto", **server):
    tables = {"strategy": {"name": name}, "server": server, "local": {"steps": 10}}
    run = ScriptedRun(bowls.experiment(CENTRES, rounds, **tables), folder)
    run.grid.seconds = lambda id, request: seconds[int(id)] if request.metadata.group_id else 0
    return run


def simulated(folder, seconds, rounds=60, name="auto", clients=(), **server):
    tables = {"strategy": {"name": name}, "server": server, "availability": {"seconds": seconds}}
    return fedtide.simulate(bowls.experiment(CENTRES, rounds, clients=dict(clients), **tables), out=folder)


def staleness(lines, id):
    return [line.get("staleness", {}).get(id, 0) for line in lines if id in line["weights"]]


@pytest.mark.parametrize(("seconds", "rounds_late"), [(65, 1), (290, 4)])
def test_a_site_that_misses_every_deadline_is_counted_when_its_update_arrives(tmp_path, seconds, rounds_late):
    run = scripted(tmp_path, [1, 1, 1, seconds], rounds=120)
    assert run.run().verdict == "complete"
    assert set(staleness(run.ledger, "3")) == {rounds_late}
    assert not any(line["missed"] for line in run.ledger)
    assert bowls.point(tmp_path) == pytest.approx([15], abs=0.05)


def test_a_method_with_fixed_cohorts_keeps_the_deadline_and_says_who_was_lost_to_it(tmp_path):
    result = scripted(tmp_path, [1, 1, 1, 65], name="scaffold", patience=1e5).run()
    assert (result.verdict, result.left_out) == (
        "incomplete",
        {"3": "never counted: it missed server.deadline"},
    )


def test_a_hung_client_is_waited_for_once_and_is_named(tmp_path):
    run = scripted(tmp_path, [1, 1, 1, math.inf], rounds=100)
    assert run.run().left_out == {"3": "never counted: its update did not arrive"}
    assert run.grid.now == 600 + 90 + 60  # The last deadline is for giving it the model.
    assert sum("3" in line["asked"] for line in run.ledger) == 1


def test_a_client_that_turns_out_to_be_very_slow_is_waited_for_from_then_on(tmp_path):
    run = scripted(tmp_path, [1, 1, 1, 650], rounds=200)
    run.run()
    first, *later = staleness(run.ledger, "3")
    assert first > 50
    assert set(later) == {10}


def test_when_everybody_is_slower_than_the_deadline_no_round_is_empty(tmp_path):
    run = scripted(tmp_path, [100] * 4, rounds=5)
    run.run()
    assert [len(line["weights"]) for line in run.ledger] == [4] * 5


def test_a_late_client_that_disconnects_is_asked_again(tmp_path):
    run = scripted(tmp_path, [1, 1, 1, 150], rounds=9, patience=0)
    run.grid.at(70, lambda: (run.grid.disconnect("3"), run.grid.connect("3")))
    run.run()
    assert run.ledger[1]["missed"] == {"3": "disconnected"}
    assert staleness(run.ledger, "3") == [2, 2]


def test_fedbuff_steps_on_each_full_buffer_with_the_published_weights(tmp_path):
    simulated(tmp_path, [1, 1.3, 2.1, 7.7], name="fedbuff", buffer=2, rounds=40)
    models, at_work = [0.0], set()
    for line in ledger(tmp_path):
        at_work |= set(line["asked"])
        assert (len(at_work), len(line["weights"])) == (4, 2)
        at_work -= line["weights"].keys()
        late = {id: line.get("staleness", {}).get(id, 0) for id in line["weights"]}
        steps = [
            (CENTRES[int(id)][0] - models[-1 - late[id]]) * (1 - 0.95**2) / math.sqrt(1 + late[id])
            for id in late
        ]
        models.append(models[-1] + sum(steps) / 2)
    assert bowls.point(tmp_path) == pytest.approx(models[-1:])


def test_a_buffered_run_waits_rather_than_let_an_update_get_too_stale(tmp_path):
    simulated(tmp_path, [1, 1, 1, 500], buffer=1, max_staleness=6)
    assert set(staleness(ledger(tmp_path), "3")) == {6}


def test_equally_fast_clients_share_a_buffered_run_equally(tmp_path):
    simulated(tmp_path, 1, buffer=1, rounds=80)
    replies = Counter(id for line in ledger(tmp_path) for id in (*line["weights"], *line["missed"]))
    assert set(replies.values()) == {20}


def test_time_the_deadline_and_the_time_limit_run_on_the_simulated_clock(tmp_path):
    tables = {"availability": {"seconds": [2, 50]}, "server": {"deadline": 30}, "time_limit": 100}
    assert fedtide.simulate(bowls.experiment(CENTRES, 1000, **tables), out=tmp_path).seconds == 120
    assert [line["missed"] for line in ledger(tmp_path)] == [{"2": "deadline", "3": "deadline"}] * 4


def test_a_buffered_simulation_gives_the_same_bits_on_every_run_and_resumes(tmp_path):
    for name in "ab":
        simulated(tmp_path / name, [1, 2, 3, 10], buffer=2, clients={"per_round": 3})
    assert bowls.point(tmp_path / "a") == bowls.point(tmp_path / "b")
    assert [line["time"] for line in ledger(tmp_path / "a")] == [
        line["time"] for line in ledger(tmp_path / "b")
    ]
    fedtide.simulate(tmp_path / "a", overrides={"rounds": 400}, resume=True)
    assert len(ledger(tmp_path / "a")[60]["asked"]) == 3
    assert bowls.point(tmp_path / "a", "averaged") == pytest.approx([15], abs=0.3)


@pytest.mark.parametrize("strategy", [{"name": "scaffold"}, {"name": "amplified", "amplification": 2}])
def test_a_method_that_needs_fresh_updates_refuses_a_buffer(tmp_path, strategy):
    with pytest.raises(fedtide.InputError, match=r"server\.buffer"):
        fedtide.simulate(bowls.experiment(CENTRES, strategy=strategy, server={"buffer": 2}), out=tmp_path)
