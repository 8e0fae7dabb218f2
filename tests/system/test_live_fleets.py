"""Slow clients, shifts, a changing roster and an operator's commands, with real processes."""

import json
import shutil
import signal

import pytest

from support import bowls, until
from support.tables import site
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


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_pause_outlasts_its_server_but_not_a_stop(fedtide, tmp_path, number):
    def pause():
        fedtide("pause", "run").succeeds()
        return until(lambda: (now := status(fedtide))["state"] == "paused" and now)

    path = write(tmp_path, server={"checkpoint_every": 1})
    server, _ = fedtide.server(path), fedtide.client(path, "0-3")
    until(fedtide.ledger)
    done = pause()["round"]
    until(lambda: len(fedtide.ledger()) == done)
    server.signal(number)
    server.wait()
    assert status(fedtide)["paused"]
    fedtide.server(path, "--resume").says("Paused")
    assert len(fedtide.ledger()) <= done
    fedtide("continue", "run").succeeds()
    more_rounds(fedtide, 2)

    pause()
    fedtide("stop", "run").succeeds()
    assert "paused" not in status(fedtide)


def test_run_starts_the_clients_that_were_added_before_and_after_a_resume(fedtide, tmp_path):
    def counts(*ids):
        until(lambda: not run.running or sorted(fedtide.ledger()[-1]["weights"]) == list(ids))
        assert run.running, run.output

    fedtide("simulate", write(tmp_path, 2, clients={"count": 2}), "--out", "run").succeeds()
    fedtide("roster", "add", "run", "--id", "2").succeeds()
    run = fedtide("run", "run", "--resume", "--set", f"rounds={ENDLESS}", "--processes", 3)
    counts("0", "1", "2")
    fedtide("roster", "remove", "run", "--id", "0").succeeds()
    counts("1", "2")
    fedtide("roster", "add", "run", "--id", "0,3").succeeds()
    counts("0", "1", "2", "3")
    fedtide("stop", "run").succeeds()
    run.succeeds()


def test_sites_are_told_of_an_error_that_ends_the_run_but_not_of_each_others_data(fedtide, tmp_path):
    for name, labels in ("a", ["sick", "well"]), ("b", ["S", "W"]):
        site(labels * 20, rows=40).to_csv(tmp_path / f"{name}.csv", index=False)
    (path := tmp_path / "experiment.toml").write_text(
        'rounds = 2\nclients.names = ["a", "b"]\n[task]\nname = "table"\ndata = "{client}.csv"\ntarget = "y"'
    )
    clients = [fedtide.client(path, name) for name in "ab"]
    fedtide.server(path).refuses("sick, well at a")
    for client in clients:
        assert client.wait() == 1
        assert "The server stopped on an error" in client.output
        assert "sick" not in client.output


def test_sites_wait_for_a_server_that_can_be_resumed_and_for_no_other(fedtide, tmp_path):
    path = write(tmp_path)
    server, client = fedtide.server(path), fedtide.client(path, "0-3")
    until(fedtide.ledger)
    (tmp_path / "run/rounds.jsonl").unlink()
    assert server.wait() == 1
    client.says("Trying again until it is resumed")
    fedtide.server(path, "--resume", "--set", "local.steps=3").refuses("has changed")
    server = fedtide.server(path, "--resume")
    server.says("Round ")
    fedtide("pause", "run").succeeds()
    assert client.running
    shutil.rmtree(tmp_path / "run")
    assert (server.wait(), client.wait()) == (1, 1)
    assert "run was deleted during the run" in server.output
    assert "Traceback" not in server.output
