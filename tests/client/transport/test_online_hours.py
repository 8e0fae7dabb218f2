from datetime import datetime

import pytest

from fedtide_client.transport.online_hours import OnlineHours
from fedtide_proto.errors import InputError


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("22:00-06:00", [0, 1, 2, 3, 4, 5, 22, 23]),
        ("9:00 – 11:00, 23:00-24:00", [9, 10, 23]),
        ("00:30-01:30", [1]),
    ],
)
def test_hours_are_local_and_may_span_midnight(text, hours):
    online = OnlineHours.parse(text)
    assert [hour for hour in range(24) if online.at(datetime(2030, 1, 15, hour).timestamp())] == hours


def test_a_short_cycle_repeats():
    assert [second for second in range(20) if OnlineHours.parse("8-1/10").at(second)] == [0, 8, 9, 10, 18, 19]


@pytest.mark.parametrize(
    "text", ["", "22-6", "25:00-06:00", "24:30-01:00", "06:00-06:00", "0-20/10", "0-0/0"]
)
def test_other_text_is_refused(text):
    with pytest.raises(InputError, match="--online"):
        OnlineHours.parse(text)
