import csv
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.trace import read_trace, trace_clients, write_trace
from fedtide_proto.errors import InputError
from support.traces import HOURS, table, wide


def test_rows_hold_until_the_next_and_the_last_as_long_as_the_one_before(saved):
    trace = read_trace(saved("time,a\n100,1\n110,0\n140,1\n"), 10)
    assert trace.rounds == 7
    assert table(trace, 14) == [[1], [0], [0], [0], [1], [1], [1]] * 2


@pytest.mark.parametrize(
    "text",
    [
        wide([0, 3600, 7200, 10800]),
        wide([8, 9, 10, 11], "hour"),
        wide([1, 2, 3, 4], "Round"),
        wide([1_700_000_000_000 + h * 3_600_000 for h in range(4)], "time_ms"),
        wide(["08:00", "09:00", "10:00", "11:00"], "time of day"),
        wide([f"2024-03-01 {h:02}:00" for h in range(4)], ""),
        wide([f"01/03/2024 {h}:00" for h in range(4)]),
        wide(["1/31/24 10:00 PM", "1/31/24 11:00 PM", "2/1/24 12:00 AM", "2/1/24 1:00 AM"]),
        wide(["01.02.2024 22:00", "01.02.2024 23:00", "02.02.2024 00:00", "02.02.2024 01:00"]),
        wide([f"2024-03-31T{t}" for t in ["00:00+01:00", "01:00+01:00", "03:00+02:00", "02:00Z"]]),
        wide([f"27 Oct 2024 {t}" for t in ["01:00 CEST", "02:00 CEST", "02:00 CET", "03:00 UTC+1"]]),
        wide([202401312200, 202401312300, 202402010000, 202402010100]),
        wide([20240131220000, 20240131230000, 20240201000000, 20240201010000]),
        wide(["20240131 2200", "20240131 23:00", "20240201_0000", "20240201T010000"]),
        wide(["20240331T0000+0100", "20240331T0100+01:00", "20240331T0300 CEST", "20240331T020000Z"]),
        "time,oslo,lyon\n7200,0,1\n0,1,0\n10800,0,0\n3600,1,1\n0,1,0\n",
        "oslo,lyon,Time\nTRUE,no,0\nYes,1.0,3600\nFALSE,online,7200\n0,0,10800\n",
        "time,oslo,lyon,Remarks\n0,1E+00,0,checked\n3600,1,1,\n7200,0.00,1,\n10800,0,0,\n",
        "time,oslo,lyon\n0,x,\n3600,x,x\n7200,,x\n10800,,\n",
        "\ufeffUptime;;\r\n;;\r\nTime;oslo;lyon\r\n0,5;1;0\r\n3.600,5;1;1\r\n\r\n7200,5;0;1\r\n10800,5;0;0\r\n",
        "client,0,3600,7200,10800\noslo,1,1,0,0\nlyon,0,1,1,0\n",
        ",0,3600,7200,10800,Notes\noslo,1,1,0,0,new\nlyon,0,1,1,0,\n",
        "Device \\ Hour,8,9,10,11\noslo,x,x,,\nlyon,,x,x,\n",
        "hospital,08:00,09:00,10:00,11:00\noslo,1,1,0,0\nlyon,0,1,1,0\n",
        "client,start,end\noslo,0,7200\nlyon,3600,10800\nlyon,14400,14400\n",
        "End,Device ID,Start\n5000,oslo,0\n7200,oslo,10\n30,oslo,20\n10800,lyon,3600\n14400,oslo,14400\n",
        "client,start,end,status\noslo,0,7200,online\nlyon,3600,10800,online\noslo,7200,14400,offline\n",
    ],
)
def test_every_spelling_gives_the_same_rounds(saved, text):
    trace = read_trace(saved(text), 3600)
    assert trace.clients == ("oslo", "lyon")
    assert table(trace) == HOURS


def test_parquet_keeps_zones_and_durations(tmp_path):
    stamps = pd.date_range("2024-10-27 01:00", periods=4, freq="h", tz="Europe/Oslo")
    for index in stamps, stamps - stamps[0]:
        pd.DataFrame(HOURS, index, ["oslo", "lyon"]).astype(bool).to_parquet(tmp_path / "t.parquet")
        assert table(read_trace(tmp_path / "t.parquet", 3600)) == HOURS


def test_an_interval_without_an_end_lasts_to_the_end_and_one_without_times_is_none(saved):
    trace = read_trace(saved("client,start,end\na,0,3\nb,1,\nc,,\n"), 1)
    assert table(trace) == [[1, 0, 0], [1, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,a\n0,1\n60,2\n", "row 3, column 'a': '2' says neither online nor offline"),
        ("time,a\n0,0\n60,\n", "row 3, column 'a': an empty cell says neither"),
        ("time,a\n0,1\n,1\n", "row 3, column 'time': an empty cell gives no time"),
        ("time,a\n0,1\nnoon,1\n", "row 3, column 'time': 'noon' is not a time"),
        ("time,a\n0,1\n60,1\n0,0\n", "row 4.*also the time of row 2.*clocks went back"),
        ("time,a\n0,1\n", "one time only"),
        ("time,a\n0,1\n1,1\n", "less than one round"),
        ("time,a,a\n0,1,1\n60,1,1\n", "both 'a' and 'a'"),
        ("client,start,end\noslo,0,60\nOslo,60,120\n", "both 'oslo' and 'Oslo'"),
        ("client,start,end\na,0,#REF!\nb,0,60\n", "row 2, column 'end'"),
        ("time\n0\n60\n", "no column for any client"),
        ("oslo,0,7200\nlyon,3600,10800\n", "no header"),
        ("oslo,1,0,1\nlyon,0,1,1\n", "no header"),
        (",0,60,120\n0,1,0,0\n1,1,1,0\n", r"each time \(3 clients\) or a row for each client \(2 clients"),
        ("unit,t0,t1\n7,1,0\n99,1,1\n", 'Name its first column "time" or "client"'),
        ("id,Mon,Tue\n0,1,0\n60,1,1\n", "has the columns id, Mon, Tue"),
        ("client,0,60,0\na,1,1,0\n", "header of column 4.*also the time of the header of column 2"),
        ("client,0,60\na,1,1\na,0,0\n", "both 'a' and 'a'"),
        ("client,start,end\na,0,60\na\0,0,60\n", r"row 3, column 'client'.*control character U\+0000"),
        ("time,a\u200b\n0,1\n60,1\n", r"column 2.*control character U\+200B"),
        ("time,Z\u00fc,Zu\u0308\n0,1,1\n60,1,1\n", "has both"),
        ("0,1,0\n60,1,1\n120,0,0\n", "no header"),
        ("time,a\n01/02/2024,1\n02/02/2024,0\n", "row 2.*day or the month first"),
        ("time,a\n13/02/2024,1\n02/14/2024,0\n", "row 3.*other dates have the day first"),
        ("time,a\n2024-01-01 00:00Z,1\n2024-01-01 01:00,0\n", "row 3.*has no zone"),
        ("time,a\n2024-01-01 00:00,1\n01:00,0\n", "row 3.*has no date"),
        ("time,a\n23:00,1\n00:00,0\n", "row 3.*their dates"),
        ("time,a\n0800,1\n0900,0\n1000,1\n", r"row 2.*'0800' looks like a time of day.*time \(s\)"),
        ("hour,a\n2300,1\n0000,0\n", "row 3.*'0000' looks like a time of day"),
        ("time,a\n080000,1\n093000,0\n", "row 2.*looks like a time of day"),
        ("client,0800,0900\na,1,0\n", "header of column 2.*time of day.*client/seconds"),
        ("date,client,start,end\n2024-01-30,a,2200,0600\n", "column 'end'.*looks like a time of day"),
        ("time,a\n240130,1\n240131,0\n", "row 2.*looks like a date"),
        ("time,a\n31012024,1\n01022024,0\n", "row 2.*looks like a date"),
        ("time,a\n31012024,1\n1022024,0\n2022024,0\n", "row 2.*looks like a date"),
        ("time,a\n1302024,1\n1312024,0\n", "row 2.*looks like a date"),
        ("time,a\n2024013008,1\n2024013009,0\n", "row 2.*looks like a date"),
        ("time,a\n20240130,1\n20240131,0\n20240132,1\n", "row 4.*'20240132' is not a date"),
        ("time,a\n45352.25,1\n45452.5,0\n", "count of days"),
        ("time,a\n1700000000000,1\n1700000060000,0\n", "milliseconds"),
        ("time,client,online\n0,0,1\n60,1,1\n", "or the columns client, start and end"),
        ("who,start,end\na,0,60\n", "no column 'client'"),
        ("client,start,end\na,60,0\n", "row 2, column 'end': '0' is before the start"),
        ("client,start,end\na,,60\n", "row 2, column 'start'"),
        ("client,start,end\n,0,60\n", "row 2, column 'client'"),
        ("client,start,end\na,,\n", "gives no time"),
    ],
)
def test_a_doubtful_trace_is_refused_with_its_place(saved, text, message):
    with pytest.raises(InputError, match=f"online.csv.*{message}"):
        read_trace(saved(text), 60)


def test_a_roster_picks_and_orders_clients_in_any_letter_case(saved, caplog):
    path = saved("time,Oslo,Lyon,Bern\n0,1,0,0\n1,0,1,1\n")
    assert trace_clients(path) == ("Oslo", "Lyon", "Bern")
    assert table(read_trace(path, 1, ["lyon", "oslo"])) == [[0, 1], [1, 0]]
    assert "left out: Bern" in caplog.text


@pytest.mark.parametrize(
    ("header", "first_round"), [("c,a,b", [1, 0]), ("2,3,1", [0, 1]), ("1,2,0", [0, 1]), ("0,1,2", [1, 0])]
)
def test_a_counted_roster_takes_the_first_clients(saved, header, first_round):
    trace = read_trace(saved(f"time,{header}\n0,1,0,0\n1,1,1,1\n"), 1, ["0", "1"])
    assert trace.clients == ("0", "1")
    assert table(trace)[0] == first_round


@pytest.mark.parametrize(
    ("text", "roster", "message"),
    [
        ("time,oslo\n0,1\n1,1\n", ["oslo", "lyon"], "no column for lyon"),
        ("time,oslo\n0,1\n1,1\n", ["0", "1"], "has 1 clients, but the roster has 2"),
        ("client,start,end\nolso,0,1\n", ["oslo"], "no row for oslo. It has olso"),
    ],
)
def test_a_roster_that_does_not_fit_is_refused(saved, text, roster, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(text), 1, roster)


def test_the_roster_decides_whether_two_spellings_are_one_client(saved):
    path = saved("client,start,end\noslo,0,1\nOslo,1,2\n")
    assert table(read_trace(path, 1, ["oslo"])) == [[1], [1]]
    assert table(read_trace(path, 1, ["Oslo", "oslo"])) == [[0, 1], [1, 0]]


def test_numbered_rows_and_columns_are_read_as_the_first_column_is_named(saved):
    cells = ",0,1,2,3\n0,1,0,0,0\n1,1,1,0,0\n"
    with pytest.raises(InputError, match="may have a row for each time"):
        read_trace(saved(cells), 1)
    assert table(read_trace(saved("client" + cells), 1)) == [[1, 1], [0, 1], [0, 0], [0, 0]]
    assert table(read_trace(saved("client" + cells), 1, ["1"])) == [[1], [1], [0], [0]]
    assert table(read_trace(saved("time" + cells), 1)) == [[1, 0, 0, 0], [1, 1, 0, 0]]
    assert table(read_trace(saved(",0,1\n0,1,0\n60,0,1\n"), 60)) == [[1, 0], [0, 1]]


def test_ids_that_differ_only_in_unicode_form_are_one_client(saved):
    path = saved("client,start,end\nZu\u0308rich,0,1\nZ\u00fcrich,1,2\n")
    assert trace_clients(path) == ("Z\u00fcrich",)
    for roster in None, ["Zu\u0308rich"]:
        assert table(read_trace(path, 1, roster)) == [[1], [1]]


def test_a_missing_end_before_a_later_row_of_the_same_client_is_named(saved, caplog):
    read_trace(saved("client,start,end\noslo,0,n/a\nlyon,1,\noslo,4,5\n"), 1)
    assert "row 2 has no end" in caplog.text


def test_a_client_without_rows_is_never_online(saved, caplog):
    assert table(read_trace(saved("client,start,end\n1,0,1\n"), 1, ["0", "1"])) == [[0, 1]]
    assert "Never online" in caplog.text


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.integers(0, 12)), max_size=12),
    st.integers(1, 9),
)
def test_rounds_and_rates_match_a_search_of_the_intervals(tmp_path_factory, intervals, step):
    intervals = [(c, s, s + n) for c, s, n in [*intervals, ("a", 0, 0), ("b", 10, 0), ("c", 5, 0)]]
    path = tmp_path_factory.getbasetemp() / "intervals.csv"
    path.write_text("client,start,end\n" + "".join(f"{c},{s},{e}\n" for c, s, e in intervals))
    trace = read_trace(path, step, list("abc"))
    length = max(end for _, _, end in intervals)
    expected = [
        [any(c == who and s <= r * step % length < e for c, s, e in intervals) for who in "abc"]
        for r in range(length)  # A whole number of repeats.
    ]
    assert table(trace, length) == expected
    assert trace.rates() == pytest.approx(np.mean(expected, axis=0))


IDS = ["=1+1", "'=x", "'a", "-1", "@b", "007", "NA", "Total", "start", 'a,"b";c', "Zürich", "1.000"]


@given(
    st.data(), st.lists(st.sampled_from(IDS), min_size=1, unique=True), st.sampled_from([1 / 3, 1.125, 450])
)
def test_a_written_trace_reads_back_the_same(tmp_path_factory, data, clients, round_seconds):
    rounds = data.draw(st.lists(st.sets(st.sampled_from(clients)), min_size=1, max_size=8))
    changes = [
        (r, sorted(now - before), sorted(before - now))
        for r, (before, now) in enumerate(zip([set(), *rounds], rounds, strict=False), 1)
    ]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_trace(path, clients, changes, len(rounds), round_seconds)
    trace = read_trace(path, round_seconds)
    assert trace.clients == tuple(clients)
    assert table(trace) == [[client in online for client in clients] for online in rounds]
    assert not any(row[0][0] in "=+-@" for row in csv.reader(path.read_text("utf-8").splitlines()))


def test_memory_follows_the_file_and_not_the_rounds(saved):
    path = saved("client,start,end\n" + "".join(f"d{n},{n}000000,{n + 1}000000\n" for n in range(1000)))
    tracemalloc.start()
    trace = read_trace(path, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert trace.rounds == 10**9
    assert np.flatnonzero(trace.online(500_000_001)).tolist() == [500]
    assert trace.rates() == pytest.approx(0.001)
    assert peak < 20e6
