import logging

import pytest

from fedtide_proto.rate_limited_log import flush
from fedtide_server.roster import connection_log
from fedtide_server.roster.connection_log import ConnectionLog


@pytest.fixture(autouse=True)
def _showing_info(caplog):
    caplog.set_level(logging.INFO, "fedtide")


def test_a_large_fleet_joins_in_two_lines_and_a_later_change_is_not_lost(caplog, monkeypatch):
    monkeypatch.setattr(connection_log, "_SHORTEST_GAP_SECONDS", 1000)
    log = ConnectionLog(lambda: 0)
    for number in range(1000):
        log.note("joined", [str(number)], number + 1, 1000)
    log.note("left", ["3", "4"], 998, 1000)
    log.note("joined", ["3"], 999, 1000)
    flush()
    assert caplog.messages == [
        "Client 0 joined (1 of 1,000 connected).",
        "Client 1, 2, 3, 4, 5, 6, 7, 8 and 991 more joined (1,000 of 1,000 connected).",
        "Client 3, 4 left, and client 3 joined (999 of 1,000 connected).",
    ]


def test_a_restless_fleet_gets_a_line_a_minute_and_a_quiet_one_each_change_at_once(caplog, monkeypatch):
    monkeypatch.setattr(connection_log, "summarise_in", lambda seconds, summarise: None)
    now = 0
    log = ConnectionLog(lambda: now)
    while now < 3600:
        log.note("left", ["1"], 1, 3)
        now += 0.5
    assert 60 <= len(caplog.messages) <= 70
    for id in "ab":
        now += 200
        log.note("joined", [id], 2, 3)
        assert f"{id} joined" in caplog.messages[-1]
