"""When rounds start and whom they wait for, on a made-up clock on which training takes a second."""

import logging
import math

import pytest
from flwr.app import Error, Message

from support import bowls
from support.scripted import ScriptedRun

CENTRES = [[0.0], [0.0], [4.0], [4.0]]


@pytest.fixture
def scripted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedtide")
    return lambda rounds, absent=(), centres=CENTRES, **tables: ScriptedRun(
        bowls.experiment(centres, rounds, **tables), tmp_path / "run", absent
    )


def test_round_one_waits_for_the_whole_roster(scripted, caplog):
    run = scripted(1, absent="3")
    run.grid.at(500, lambda: run.grid.connect("3"))
    run.run()
    assert run.grid.now == 501
    assert run.ledger[0]["asked"] == list("0123")
    assert "Waiting for client 3 to join" in caplog.text


def test_an_outage_of_half_the_roster_uses_up_no_rounds(scripted):
    run = scripted(60)
    run.grid.at(2.5, lambda: run.grid.disconnect("2", "3"))
    run.grid.at(100, lambda: run.grid.connect("2", "3"))
    run.run()
    assert [line["round"] for line in run.ledger if len(line["weights"]) < 4] == [3]
    assert bowls.point(run.out) == pytest.approx([2], abs=0.01)


def test_a_client_that_never_returns_is_given_up_after_the_patience(scripted, caplog):
    run = scripted(5, server={"patience": 30})
    run.grid.at(1.5, lambda: run.grid.disconnect("3"))
    assert run.run().dropped_out == ["3"]
    assert [line["time"] for line in run.ledger] == [1, 2, 33, 34, 35]
    assert "Going on without client 3" in caplog.text


def test_the_absence_of_a_small_share_is_not_waited_for(scripted):
    run = scripted(4, centres=[[0.0]] * 25)
    run.grid.at(1.5, lambda: run.grid.disconnect("3"))
    run.run()
    assert run.grid.now == 4


def test_with_fewer_than_min_replies_connected_the_run_waits_however_long_it_takes(scripted):
    run = scripted(3, server={"min_replies": 3, "patience": 10})
    run.grid.at(1.5, lambda: run.grid.disconnect("2", "3"))
    run.grid.at(900, lambda: run.grid.connect("2", "3"))
    run.run()
    assert [(line["time"], len(line["weights"])) for line in run.ledger] == [(1, 4), (2, 0), (901, 4)]


def test_a_paced_run_follows_the_clock_and_waits_for_nobody(scripted):
    run = scripted(4, absent="123", server={"round_seconds": 10})
    run.grid.at(5, lambda: run.grid.connect("1"))
    run.grid.at(25, lambda: run.grid.disconnect("1"))
    run.run()
    assert [line["time"] for line in run.ledger] == [1, 11, 21, 31]
    assert ["".join(line["asked"]) for line in run.ledger] == ["0", "01", "01", "0"]


def test_a_late_reply_is_not_counted_in_a_later_round(scripted):
    run = scripted(8, server={"deadline": 2})
    run.grid.seconds = lambda id, request: 5.0 if (id, request.metadata.group_id) == ("3", "1") else 0.25
    run.run()
    assert [line["missed"] for line in run.ledger] == [{"3": "deadline"}] * 2 + [{}] * 6
    x = 0.0
    for line in run.ledger:
        x += sum(q * (CENTRES[int(n)][0] - x) * (1 - 0.95**2) for n, q in line["weights"].items())
    assert bowls.point(run.out) == pytest.approx([x])


def test_a_hung_client_does_not_cost_every_round_its_deadline(scripted, caplog):
    run = scripted(100, server={"deadline": 5, "patience": 7})
    run.grid.seconds = lambda id, request: (math.inf if id == "3" else 1) if request.metadata.group_id else 0
    run.run()
    assert [line["round"] for line in run.ledger if "3" in line["asked"]] == [1, 2, 3, 54]
    assert "has missed every deadline" in caplog.text


def test_half_the_roster_beginning_to_fail_is_waited_for_like_an_outage(scripted, caplog):
    run = scripted(60)
    run.grid.tamper = lambda id, request, reply: (
        Message(Error(2, "it failed"), reply_to=request) if id in "23" and 3 <= run.grid.now < 60 else reply
    )
    run.run()
    assert 1 < sum(len(line["missed"]) == 2 for line in run.ledger) < 8
    assert not run.ledger[-1]["missed"]
    assert "for client 2, 3 to stop failing" in caplog.text
