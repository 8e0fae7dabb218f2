"""Slow clients, shifts, a changing roster and an operator's commands, with real processes."""

import json

import pytest

from support import bowls, until
from support.wire import make_certs

CENTRES = [[0.0], [10.0], [20.0], [30.0]]
ENDLESS = 10**8


def write(folder, rounds=ENDLESS, task=(), **tables):
    tables = {"strategy": {"name": "auto"}, "local": {"steps": 10}} | tables
    return bowls.write(folder, CENTRES, rounds, {"switches": str(folder), **dict(task)}, **tables)


def status(fedtide):
    return json.loads(fedtide("status", "run", "--json").succeeds())


def more_rounds(fedtide, count):
    done = len(fedtide.ledger())
    until(lambda: len(fedtide.ledger()) > done + count)


def test_an_operator_sees_pauses_continues_and_stops_a_run(fedtide, tmp_path):
    path = write(tmp_path, server={"deadline": 0.05}, evaluation={"every": 2})
    server, _, _ = fedtide.server(path), fedtide.client(path, "0-2"), fedtide.client(path, "3")
    until(lambda: any("3" in line["weights"] for line in fedtide.ledger()))
    (tmp_path / "hang-3").touch()
    until(lambda: status(fedtide).get("late") == ["3"])
    (tmp_path / "hang-3").unlink()
    until(lambda: any("3" in line.get("staleness", ()) for line in fedtide.ledger()))

    fedtide("pause", "run").succeeds()
    paused = until(lambda: (now := status(fedtide))["state"] == "paused" and now)
    assert paused["connected"] == list("0123")
    assert "is paused" in fedtide("status", "run").succeeds()
    assert len(fedtide.ledger()) == paused["round"]
    fedtide("continue", "run").succeeds()
    more_rounds(fedtide, 3)

    fedtide("stop", "run").succeeds()
    assert "--resume" in server.succeeds()
    stopped = status(fedtide)
    assert (stopped["state"], stopped["round"]) == ("stopped", len(fedtide.ledger()))
    assert "loss" in stopped["metrics"]
    fedtide("pause", "run").refuses("No server is running")


def test_a_site_is_added_with_a_certificate_and_another_is_removed(fedtide, tmp_path):
    certs, path = make_certs(tmp_path / "certs", "0", "1,2"), write(tmp_path, clients={"count": 3})
    server = fedtide.server(path, "--certs", certs / "server")
    first, _ = (
        fedtide.client(path, ids, "--certs", next(certs.glob(f"clients/{ids[0]}*"))) for ids in ("0", "1,2")
    )
    until(fedtide.ledger)
    fedtide("certs", "add", "--id", "3").succeeds()
    fedtide.client(path, "3", "--certs", certs / "clients/3").refuses("fedtide roster add")
    fedtide("roster", "add", "run", "--id", "3").succeeds()
    fedtide.client(path, "3", "--certs", certs / "clients/3")
    fedtide("roster", "remove", "run", "--id", "0-1").succeeds()
    assert "no longer on the roster" in first.succeeds()
    until(lambda: fedtide.ledger()[-1]["asked"] == ["2", "3"])
    more_rounds(fedtide, 60)
    fedtide("stop", "run").succeeds()
    server.succeeds()
    assert bowls.point(tmp_path / "run") == pytest.approx([25], abs=0.01)


def test_the_update_of_a_client_whose_certificate_is_withdrawn_stops_acting(fedtide, tmp_path):
    certs, path = make_certs(tmp_path / "certs", "0,1,2", "3"), write(tmp_path)
    server = fedtide.server(path, "--certs", certs / "server")
    _, last = (
        fedtide.client(path, ids, "--certs", next(certs.glob(f"clients/{ids[0]}*"))) for ids in ("0,1,2", "3")
    )
    until(fedtide.ledger)
    fedtide("certs", "withdraw", "--id", "3").succeeds()
    last.refuses("withdrawn")
    more_rounds(fedtide, 80)
    fedtide("stop", "run").succeeds()
    server.succeeds()
    assert bowls.point(tmp_path / "run") == pytest.approx([10], abs=0.01)


def test_an_unpaced_run_shares_its_rounds_among_shifts(fedtide, tmp_path):
    path = write(tmp_path, 80)
    server = fedtide.server(path)
    _ = fedtide.client(path, "0-1", "--online", "0-2/4"), fedtide.client(path, "2-3", "--online", "2-4/4")
    assert "never overlap" in server.succeeds()
    assert bowls.point(tmp_path / "run", "averaged") == pytest.approx([15], abs=1.5)


def test_a_differing_option_is_refused_by_name_unless_it_is_the_sites_own(fedtide, tmp_path):
    path = write(tmp_path, 2, clients={"own_options": ["noise"]})
    server = fedtide.server(path)
    fedtide.client(path, "3", "--set", "task.wave=0.125").refuses("task.wave differs", "clients.own_options")
    fedtide.client(path, "0-3", "--set", "task.noise=0.5", "--set", "task.switches=elsewhere").succeeds()
    assert "task.wave differs" in server.succeeds()
    assert "0.125" not in server.output


def test_a_client_whose_data_has_grown_takes_part_again(fedtide, tmp_path):
    path = write(tmp_path, clients={"own_options": ["sizes"], "target": "examples"})
    _, _, first = fedtide.server(path), fedtide.client(path, "0-2"), fedtide.client(path, "3")
    until(fedtide.ledger)
    first.kill()
    fedtide.client(path, "3", "--set", "task.sizes=[8,8,8,9]")
    line = until(lambda: next((line for line in fedtide.ledger() if line.get("examples") == {"3": 9}), None))
    assert line["weights"]["3"] == pytest.approx(9 / 33)
