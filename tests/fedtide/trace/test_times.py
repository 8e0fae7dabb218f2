"""Times that could be mistaken for seconds, or whose day is in another column."""

import pytest

from fedtide.trace import read_trace
from fedtide_proto.errors import InputError
from support.traces import HOURS, table, wide


@pytest.mark.parametrize(
    "text",
    [
        wide([20240130, 20240131, 20240201, 20240202]),
        wide([20240228, 20240229, 20240301, 20240302], "day"),
        "client,20240130,20240131,20240201,20240202\noslo,1,1,0,0\nlyon,0,1,1,0\n",
        "client,start,end\noslo,20240130,20240201.0\nlyon,20240131,20240202.0\nlyon,20240203,\n",
    ],
)
def test_dates_without_separators_are_dates(saved, text):
    assert table(read_trace(saved(text), 86_400)) == HOURS


@pytest.mark.parametrize(
    ("header", "first", "step", "form"),
    [
        ("time", 0, 700, "{}"),
        ("time", 800, 800, "{}"),
        ("time", 86_400, 86_400, "{}"),
        ("time", 1_706_601_600, 3600, "{}"),
        ("time", 0, 3600, "{:05}"),
        ("time (s)", 800, 100, "{:04}"),
        ("seconds", 20_240_101, 1, "{}"),
    ],
)
def test_seconds_are_not_taken_for_dates_or_times_of_day(saved, caplog, header, first, step, form):
    path = saved(wide([form.format(first + n * step) for n in range(4)], header))
    assert table(read_trace(path, step)) == HOURS
    assert not caplog.text


@pytest.mark.parametrize(
    "times",
    [
        [800, 830, 900, 930],
        [1300, 1400, 1500, 1600],
        [0, 800, 1600, 2300],
        [0, 800, 1700, 2400],
        [80_000, 93_000, 130_000, 170_000],
    ],
)
def test_seconds_that_could_be_times_of_day_get_a_warning(saved, caplog, times):
    assert read_trace(saved(wide(times)), 1).rounds == 2 * times[3] - times[2] - times[0]
    assert "not read as times of day" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "date,client,start,end\n2024-03-13,a,08:00,10:00\n2024-03-13,b,23:00,01:00\n2024-03-14,a,2:00,3:00\n",
        "date,client,start,end\n20240313,a,08:00,10:00\n20240313,b,23:00,01:00\n20240314,a,2:00,3:00\n",
        "Client;Day;From;To\na;13.03.2024;8:00;10:00\nb;13.03.2024;23:00;1:00\na;14.03.2024;2:00;3:00\n",
        "client,start date,start time,end date,end time\na,2024-03-13,08:00,2024-03-13,10:00\n"
        "b,2024-03-13,23:00,2024-03-14,01:00\na,2024-03-14,02:00,2024-03-14,03:00\n",
    ],
)
def test_dates_in_a_column_of_their_own_belong_to_the_times(saved, text):
    expected = [[1, 0]] * 2 + [[0, 0]] * 13 + [[0, 1]] * 2 + [[0, 0], [1, 0]]
    assert table(read_trace(saved(text), 3600)) == expected


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("day", "Mon", "Tue"),
        ("date", "1", "2"),
        ("when", "13.03.2024", "14.03.2024"),
        ("when", "20240313", "20240314"),
        ("time zone", "CET", "EST"),
    ],
)
def test_a_column_that_would_move_the_times_is_not_skipped(saved, name, first, second):
    rows = f"client,start,end,{name}\na,08:00,10:00,{first}\nb,08:00,10:00,"
    assert table(read_trace(saved(rows + first), 3600)) == [[1, 1]] * 2
    with pytest.raises(InputError, match=f"'{name}' seems to hold a part of the times"):
        read_trace(saved(rows + second), 3600)


@pytest.mark.parametrize(("header", "hour"), [("start,end", 3600), ("start_hour,end_hour", 1)])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("date", "2024-03-13", "2024-03-14"), ("weekday", "Mon", "Tue"), ("Datum", "13.03.2024", "14.03.2024")],
)
def test_numbers_that_could_count_from_each_rows_midnight_are_refused(
    saved, header, hour, name, first, second
):
    def read(a, b, day):
        rows = [f"{id},{start * hour},{(start + 1) * hour}" for id, start in (("a", a), ("b", b))]
        return table(read_trace(saved(f"client,{header},{name}\n{rows[0]},{first}\n{rows[1]},{day}"), 3600))

    for late in 23, 24:
        with pytest.raises(InputError, match=f"'{name}' seems to hold a part of the times"):
            read(late, 0, second)
    assert read(47, 48, second) == read(22, 23, first) == [[1, 0], [0, 1]]


def test_a_date_beside_unix_times_is_skipped_even_if_no_interval_has_an_end(saved):
    text = "client,start,end,date\na,1710288000,,2024-03-13\nb,1710374400,,2024-03-14\n"
    assert table(read_trace(saved(text), 43_200)) == [[1, 0], [1, 0]]
