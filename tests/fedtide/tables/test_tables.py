from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.tables import files
from fedtide.tables.column import Spelling
from fedtide.tables.escaping import escape_cell, unescape_cell
from fedtide.tables.files import frame_table, read_table
from fedtide_proto.errors import InputError

CLEAN = "age,dose,ward\n41,1.5,east\n52,0.25,west\n"


@pytest.fixture
def read(tmp_path):
    def read(content, expected=(), **spelling):
        path = tmp_path / "site.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Spelling(**spelling), expected)

    return read


def row_numbers(column):
    return column.numbers.tolist()


def column_of(*texts, **spelling):
    return frame_table(pd.DataFrame({"x": texts}), Spelling(**spelling))["x"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=|\n" + CLEAN.replace(",", "|"),
        f"```csv\n{CLEAN}```\n",
        "Ward report, spring\n\n" + CLEAN,
        "Ward report,,\nExported,2024-01-01,\nBy,ward\n,,\n" + CLEAN + ",,\n,,\n",
        "Patient,Treatment,\n" + CLEAN,
        CLEAN + "Total,1.75,\n",
        CLEAN + "Total,1.75,\nAverage,0.875,\n,Count:,2\n",
        CLEAN + "Mean,0.875,\n",
        'WARD , "Dose",Age,\neast , 1.5,41,\n  \nwest,"0,25",52,\n',
        ",age,dose,ward\n0,41,1.5,east\n1,52,0.25,west\n",
        ",Report,,\n,,,\n,age,dose,ward\n,41,1.5,east\n,52,0.25,west\n",
        "age,dose,ward\n41,1.5,east\nage,dose,ward\n52,0.25,west",
        "\ufeffage,dose,ward\n41,1.5,east\n\ufeffage,dose,ward\n52,0.25,west",
    ],
)
@pytest.mark.parametrize("expected", [(), ["ward"]])
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text, expected):
    table = read(text, expected)
    assert row_numbers(table["age"]) == [41, 52]
    assert row_numbers(table["dose"]) == [1.5, 0.25]
    assert table["ward"].texts == ["east", "west"]


def test_rows_keep_the_numbers_that_a_spreadsheet_shows(read):
    assert read('Title\n\na,b\n1,"two\nlines"\n\n2,x\n').rows.tolist() == [4, 6]


def test_total_is_data_where_other_rows_say_so_too(read):
    assert len(read("knee,age\ntotal,70\npartial,61\ntotal,75\n").rows) == 3
    assert len(read("rating,age\ngood,70\naverage,61\n").rows) == 2


PEOPLE = "name,age,dose,ill\nAnna,41,1.5,0\nBen,52,0.25,1\nCem,67,2,1\nDora,30,1.25,0\n"


@pytest.mark.parametrize(
    "text",
    [
        *(PEOPLE + f"{name},45,1.75,1\n" for name in ["Max", "Min", "Sum", "Total", "Mean", "Count"]),
        PEOPLE + "Max,67,2,0\n",
        PEOPLE + "Max,,,1\n",
        PEOPLE + "Max,90,3,1\nMin,20,0.1,0\n",
        "name,smoker,ill\nAnna,0,1\nBen,1,0\nMax,1,1\n",
        "name,age,ward\n" + "".join(f"p{age},{age},east\n" for age in range(30)) + "Max,29,west\n",
        "name,age,city,ill\nAnna,41,Oslo,0\nBen,52,Lyon,1\nCem,30,Bern,0\nMax,52,,1\n",
        "dose,ill\n1,0\n2,1\n3,0\nmax,0\n",
    ],
)
def test_a_last_row_is_kept_whatever_its_first_word(read, text):
    assert len(read(text).rows) == text.count("\n") - 1


@pytest.mark.parametrize(
    "rows",
    ["Total,190,5,2", "Total:,47.5,5,4", "Average,48,1.3,0.5", "Count,4,4,4", "Min,30,0.25,0\nMax,67,2,1"],
)
def test_a_last_row_is_left_out_if_its_numbers_are_the_statistic_it_names(read, rows, caplog):
    assert read(PEOPLE + rows)["name"].texts == ["Anna", "Ben", "Cem", "Dora"]
    assert "summary rows are left out: 6" in caplog.text


def test_somebody_called_max_is_kept_above_a_total(read):
    assert read(PEOPLE + "Max,10,1,1\nTotal,200,6,3\n")["name"].texts[-1] == "Max"


def test_a_total_that_does_not_add_up_is_asked_about(read):
    with pytest.raises(InputError, match=r"row 6, column 'name': 'Total' seems to begin a row of totals"):
        read(PEOPLE + "Total,990,5,2\n")


@pytest.mark.parametrize(
    "text",
    [
        "Marketing 5 2024",
        "5 Decks 24",
        "Junior 12 19",
        "Monitor 5 Jan 2024",
        "Sunset 2024-01-05",
        "Mayo 3, 2021",
    ],
)
def test_text_that_begins_like_a_month_or_a_weekday_is_no_date(text):
    assert column_of(text).content == "text"


@pytest.mark.parametrize(
    "text", ["5 Sept 2024", "Thu, September 5th, 2024", "05-Sep-24", "Thursday 2024/9/5"]
)
def test_spellings_of_a_date(text):
    assert column_of(text).timestamps.tolist() == [datetime(2024, 9, 5, tzinfo=UTC).timestamp()]


def test_dilutions_are_no_times_of_day():
    assert column_of("1:20", "1:40", "1:160").content == "text"


def test_invisible_characters_do_not_make_another_category():
    assert column_of("east\0", "\ufeffeast", "ea\u200bst").indices(["east"]).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (CLEAN + "63,1,5,east\n", "row 4 has 4 cells, but the header in row 1 names 3"),
        (CLEAN + "63,1", "row 4 has 2 cells"),
        (CLEAN + '63,1,"east\n70,2,west\n', "row 4 is not valid CSV"),
        ("ort,n\nKöln,1\n".encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04...", "workbook"),
        (b"PAR1 cut short", "Parquet"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"site.csv.*{message}"):
        read(content)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", len(CLEAN) - 1)
    with pytest.raises(InputError, match="is larger than"):
        read(CLEAN)


def test_a_wrong_or_repeated_name_is_refused(read):
    with pytest.raises(InputError, match=r"no column 'dosis'\. Did you mean 'dose'"):
        read(CLEAN)["dosis"]
    with pytest.raises(InputError, match="columns 1 and 3 are both named"):
        read("Age,b,age\n1,2,3\n")["age"]


@pytest.mark.parametrize(
    "text",
    [
        "-1234.5",
        "-1234,5",
        "-1,234.5",
        "-1.234,5",
        "−1\xa0234,5",
        "(1'234.50)",
        "1234.5-",
        "-1.2345E+03",
        "-$1,234.50",
        "-1.234,50 €",
        "-123450%",
        "-１２３４.５",
    ],
)
def test_spellings_of_a_number(text):
    assert row_numbers(column_of(text)) == [-1234.5]


@pytest.mark.parametrize(
    "text", ["about 3", "1_000", "1.2.3", "12 34", "1-2", "--1", "0x1F", "31.01.2024", "e5"]
)
def test_text_is_not_a_number(text):
    assert np.isnan(row_numbers(column_of(text))).all()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x,y\n1.234,1\n", 1.234),
        ("x;y\n1.234;1\n2,5;1\n", 1234),
        ("x;y\n1.234;1\n0.125;1\n", 1.234),
        ("x\ty\n1.234\t0,5\n", 1234),
        ("x;y\n1,234;0,5\n", 1.234),
        ('x,y\n"1,234",0.5\n', 1234),
    ],
)
def test_the_rest_of_the_file_settles_the_decimal_mark(read, text, value):
    assert row_numbers(read(text)["x"])[0] == value


@pytest.mark.parametrize("text", ["x;y\n1.234;1\n", 'x,y\n"1,234",1\n', "x;y;z\n1.234;0,5;0.5\n"])
def test_an_unsettled_decimal_mark_is_asked_for(read, text):
    column = read(text)["x"]
    with pytest.raises(InputError, match=r"row 2, column 'x'.*decimal mark"):
        row_numbers(column)
    assert {row_numbers(read(text, decimal=mark)["x"])[0] for mark in ".,"} == {1.234, 1234}


@given(st.lists(st.floats(-1e50, 1e50), min_size=1))
def test_floats_survive_exactly(values):
    assert row_numbers(column_of(*values)) == values


@given(
    st.datetimes(datetime(1970, 1, 2), datetime(2060, 1, 1)),
    st.sampled_from(["%Y-%m-%dT", "%Y/%m/%d ", "%d.%m.%y ", "%d-%b-%Y ", "%A, %B %d, %Y ", "%d/%m/%Y, "]),
    st.sampled_from(["%H:%M:%S.%f%z", "%I:%M:%S.%f %p %z"]),
    st.integers(-48, 48),
)
def test_spellings_of_a_time(naive, date, clock, quarter_hours):
    when = naive.replace(tzinfo=UTC).astimezone(timezone(timedelta(minutes=15 * quarter_hours)))
    found = column_of(when.strftime(date + clock), day_first=True).timestamps
    assert found[0] == pytest.approx(when.timestamp(), abs=1e-5, rel=0)


@given(st.text("'=+-@\t a1"))
def test_escaped_text_is_no_formula_and_comes_back(text):
    assert not escape_cell(text).startswith(tuple("=+-@\t "))
    assert unescape_cell(escape_cell(text)) == text
