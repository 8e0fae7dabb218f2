from fedtide_client.failures import Failures
from fedtide_proto import rate_limited_log
from fedtide_proto.rate_limited_log import SHOWN, RateLimitedLog, flush
from support import until


def test_what_is_not_shown_is_counted_and_the_next_minute_shows_more(caplog):
    now = 0
    log = RateLimitedLog("refusal", clock=lambda: now)
    for number in range(SHOWN + 5):
        log.warn(f"early {number}")
    flush()
    now = 60
    log.warn("late")
    assert caplog.messages[SHOWN:] == [
        f"5 more refusals in the last minute. The latest: early {SHOWN + 4}",
        "late",
    ]


def test_the_count_comes_even_if_no_other_message_follows(caplog, monkeypatch):
    monkeypatch.setattr(rate_limited_log, "PERIOD_SECONDS", 0.05)
    log = RateLimitedLog()
    for _ in range(2):
        log.warn("again", key="same")
    until(lambda: caplog.messages == ["again", "1 more warning in the last minute. The latest: again"])


def test_every_failure_of_a_client_is_shown_or_counted(caplog):
    failures = Failures()
    for number in range(500):
        failures.report("7", ValueError(number // 2))
    flush()
    assert [record.exc_info[1].args[0] for record in caplog.records[:-1]] == list(range(SHOWN))
    assert caplog.messages[-1] == (
        f"{500 - SHOWN} more failures in the last minute. The latest: Client 7 failed: ValueError: 249"
    )
