import unicodedata

import numpy as np
import pytest
import torch

from fedtide.tasks.table import make_task
from fedtide_proto.errors import InputError
from support.tables import features_of, site, survey, tensors


@pytest.mark.parametrize(
    "frame",
    [
        site([0, 1] * 10),
        site([0, 1] * 10, dose=["?", *range(19)], ward=np.arange(20) % 3),
        site(["ill", "well"] * 10, dose=["low", "low", "high", "high"] * 5),
    ],
)
def test_a_file_without_a_header_is_refused_until_its_columns_are_named(tmp_path, frame):
    bare = frame.to_csv(index=False, header=False)
    with pytest.raises(InputError, match=r"a\.csv seems to have no header.*3 columns in task\.column_names"):
        survey(tmp_path, {"a": bare})
    data = tensors(tmp_path, {"a": bare, "b": frame.iloc[:, ::-1]}, column_names=list(frame))
    assert len(data["a"][0]) == 20
    assert all(map(torch.equal, data["a"], data["b"]))


def test_a_number_in_the_first_row_does_not_pass_for_the_targets_name(tmp_path):
    frame = site([1, 0] * 10, 30, ward=7)
    with pytest.raises(InputError, match="no header"):
        survey(tmp_path, {"a": frame.to_csv(index=False, header=False)}, target="1")
    for names in [0, 1, 2], [2019, 2020, 2021]:
        assert survey(tmp_path, {"a": frame.set_axis(names, axis=1)}, target=str(names[2]))[2]["classes"]


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("1,2,3\n4,5,6\n", ["x", "y"], "row 1 has 3 cells, but task.column_names names 2"),
        ("1,2\n3,4\n", ["x", "z"], "lacks the target 'y'"),
        ("colour,label\n" + "red,a\nblue,b\n" * 10, ["x", "y"], "row 1 looks like a header"),
    ],
)
def test_column_names_that_do_not_fit_are_refused(tmp_path, text, names, message):
    with pytest.raises(InputError, match=message):
        survey(tmp_path, {"a": text}, column_names=names)


@pytest.mark.parametrize("code", ["PC {}", "A/5 {}", "V{}.1", "{}B", "ab{}", "SC/Paris {}"])
@pytest.mark.parametrize(("rows", "every"), [(20, 5), (200, 4), (200, 30), (200, 2)])
def test_many_numbers_and_codes_are_left_out_even_if_one_site_has_only_numbers(tmp_path, code, rows, every):
    numbers = np.arange(rows) * 37 + 1000
    tickets = [code.format(number) if row % every == 0 else number for row, number in enumerate(numbers)]
    labels = [0, 1] * (rows // 2)
    frames = {"a": site(labels, rows=rows, ticket=tickets), "b": site(labels, rows=rows, ticket=numbers)}
    assert survey(tmp_path, frames)[2]["left_out"] == {"ticket": "it has many different numbers and codes"}


@pytest.mark.parametrize("values", [["1", "2", "3+"], ["2", "4", "more"], ["1", "2", "3", "4A", "4B"]])
def test_a_few_numbers_and_words_that_recur_are_categories(tmp_path, values):
    agreement = survey(tmp_path, {"a": site([0, 1] * 15, rows=30, stage=(values * 10)[:30])})[2]
    assert features_of(agreement)["stage"]["categories"] == [value.lower() for value in values]


@pytest.mark.parametrize(
    ("spelling", "every"), [("<{}", 4), ("About {}", 4), ("{} kg", 4), ("{} KG", 1), ("O{}", 60)]
)
def test_measurements_with_words_are_refused_and_not_taken_for_codes(tmp_path, spelling, every):
    cells = [spelling.format(row * 1.5) if row % every == 0 else row * 1.5 for row in range(60)]
    with pytest.raises(InputError, match=r"row 2, column 'dose'.*is not a number"):
        survey(tmp_path, {"a": site([0, 1] * 30, rows=60, dose=cells)})


@pytest.mark.parametrize("layout", ["pattern", "folder", "column"])
@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_id_finds_its_rows_in_either_unicode_form(tmp_path, layout, forms):
    client, saved = (unicodedata.normalize(form, "Zürich") for form in forms)
    site([0, 1] * 10, clinic=[client, saved] * 10).to_csv(path := tmp_path / f"{saved}.csv", index=False)
    options = {
        "pattern": {"data": tmp_path / "{client}.csv"},
        "folder": {"data": tmp_path},
        "column": {"data": path, "client_column": "clinic"},
    }[layout]
    assert (
        make_task(clients=[client], seed=0, target="y", holdout=0, **options).describe(client)["rows"] == 20
    )


def test_a_client_id_with_a_control_character_is_refused(tmp_path):
    frames = {"a": site([0, 1] * 10, clinic=["a"] * 19 + ["a\x1b[0m"])}
    with pytest.raises(InputError, match=r"row 21, column 'clinic'.*control character U\+001B"):
        survey(tmp_path, frames, client_column="clinic")
