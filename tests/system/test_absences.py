"""Clients that are stuck, broken, doubled or gone, as real processes. Timing is tested in server/clients."""

import signal

import pytest

from support import bowls, until
from support.proxy import Proxy

CENTRES = [[0.0], [0.0], [4.0], [4.0]]
ENDLESS = 10**8


def write(folder, rounds=ENDLESS, **tables):
    return bowls.write(folder, CENTRES, rounds, task={"switches": str(folder)}, **tables)


def counted_after(fedtide, client, round):
    return any(client in line["weights"] for line in fedtide.ledger()[round:])


def test_the_server_waits_for_the_whole_roster_and_says_how_not_to(fedtide, tmp_path):
    path = write(tmp_path, 3)
    server = fedtide.server(path)
    first = fedtide.client(path, "0-2")
    server.says("Waiting for client 3 to join. To start without them, add --set server.start_with=")
    assert not fedtide.ledger()
    server.signal(signal.SIGINT)
    server.wait()
    output = fedtide.server(path, "--set", "server.start_with=3").ends_incomplete()
    assert "client 3 (never counted: it was not connected)" in output
    first.succeeds()


def test_an_outage_of_half_the_roster_uses_up_no_rounds(fedtide, tmp_path):
    path = write(tmp_path, 60)
    for client in "23":
        (tmp_path / f"hang-{client}").touch()
    server = fedtide.server(path)
    fedtide.client(path, "0-1")
    half = fedtide.client(path, "2-3")
    until(lambda: list(tmp_path.glob("hanging-*")))
    half.kill()
    server.says("Waiting for client 2, 3 to come back")
    assert [line["missed"] for line in fedtide.ledger()] == [{"2": "disconnected", "3": "disconnected"}]
    for client in "23":
        (tmp_path / f"hang-{client}").unlink()
    fedtide.client(path, "2-3").succeeds()
    server.succeeds()
    assert bowls.point(tmp_path / "run") == pytest.approx([2], abs=0.01)


def test_a_stuck_client_still_ends_with_the_run(fedtide, tmp_path):
    path = write(tmp_path, 2, server={"over_select": 1, "deadline": 8}, clients={"per_round": 3})
    (tmp_path / "hang-3").touch()
    server, _, stuck = fedtide.server(path), fedtide.client(path, "0-2"), fedtide.client(path, "3")
    server.succeeds()
    stuck.succeeds()
    for line in fedtide.ledger():
        assert line["missed"] == {"3": "surplus"}
        assert line["weights"] == pytest.approx(dict.fromkeys("012", 1 / 3))


def test_a_restarted_client_displaces_its_dead_stream_but_a_live_twin_is_refused(fedtide, tmp_path):
    path = write(tmp_path, server={"deadline": 600})
    _ = fedtide.server(path), fedtide.client(path, "0-2")
    with Proxy(fedtide.address) as proxy:
        first = fedtide("client", path, "--server", proxy.address, "--id", "3")
        until(fedtide.ledger)
        fedtide.client(path, "3").refuses("Client 3 is already connected")
        proxy.silence()
        first.kill()
        done = len(fedtide.ledger())
        fedtide.client(path, "3")
        until(lambda: counted_after(fedtide, "3", done + 10))
    assert sum("examples" in line for line in fedtide.ledger()) == 1


def test_bad_clients_cost_only_themselves_and_keep_their_secrets(fedtide, tmp_path):
    path = write(tmp_path, 5)
    (tmp_path / "fail-2").touch()
    (tmp_path / "nan-3").touch()
    server, client = fedtide.server(path), fedtide.client(path, "0-3")
    assert "secret" not in server.ends_incomplete()
    assert "a secret row" in client.ends_incomplete()
    assert "client 2, 3 failed in every round" in client.output
    assert 'bowls.py", line' in client.output
    assert all(line["missed"] == {"2": "error", "3": "non-finite"} for line in fedtide.ledger())
    assert bowls.point(tmp_path / "run") == [0.0]


def test_a_client_leaves_and_returns_with_its_online_hours(fedtide, tmp_path):
    path = write(tmp_path, server={"round_seconds": 0.05})
    _ = fedtide.server(path), fedtide.client(path, "0"), fedtide.client(path, "1", "--online", "0-2/4")
    until(lambda: sum("1" in line["online"] for line in fedtide.ledger()) >= 2)
    assert any("1" in line["offline"] for line in fedtide.ledger())


def test_no_client_of_a_process_is_always_the_one_that_is_cut_off(fedtide, tmp_path):
    path = write(tmp_path, 60, clients={"per_round": 1}, server={"over_select": 3})
    server, client = fedtide.server(path), fedtide.client(path, "0-3")
    server.succeeds()
    assert {id for line in fedtide.ledger() for id in line["weights"]} == set("0123")
    client.succeeds()
