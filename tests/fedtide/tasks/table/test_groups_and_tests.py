"""Evaluation on people who were not trained on: by group_column, or by a test file at each site."""

import numpy as np
import pandas as pd
import pytest

import fedtide
from fedtide.tasks.table import make_task
from fedtide_proto.errors import InputError, MismatchError
from support.tables import features_of, site, survey


def visits(people=range(60)):
    """A person's `mark` shows in the tensors whose row it is."""
    who = np.repeat(list(people), 4)
    return pd.DataFrame({"Who": who, "mark": who * 1.5, "visit": [1, 2, 3, 4] * len(people), "y": who % 2})


def sides(folder, frames, client="a", **options):
    task, _, agreement = survey(folder, frames, **{"group_column": "who", "holdout": 0.25} | options)
    built, scale = task.build(agreement), features_of(agreement)["mark"]["scale"]
    assert "Who" not in [*features_of(agreement), *agreement["left_out"]]
    marks = (load(client).tensors[0][:, 0].numpy() for load in (built.client_data, built.client_test_data))
    return [set(((own * scale["deviation"] + scale["mean"]) / 1.5).round().astype(int)) for own in marks]


def test_a_group_is_on_one_side_whatever_the_other_rows_the_spelling_and_the_site(tmp_path):
    training, held = sides(tmp_path, {"a": visits()})
    assert training | held == set(range(60))
    assert not training & held
    assert 8 <= len(held) <= 24
    other = visits(range(70)).sample(frac=0.9, random_state=0)
    other["Who"] = [f"0{who}" if at % 2 else f"{who}.0" for at, who in enumerate(other.Who)]
    assert sides(tmp_path, {"b": other}, "b")[1] & set(range(60)) == held


def test_a_site_that_would_hold_out_too_few_groups_trains_on_all(tmp_path):
    assert sides(tmp_path, {"a": visits(range(10))}) == [set(range(10)), set()]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (
            visits().assign(Who=[1, None] * 120),
            {},
            "a.csv, row 3, column 'Who': an empty cell names no group",
        ),
        (visits(), {"group_column": "whom"}, "no column 'whom'. Did you mean 'who'"),
        (visits(), {"group_column": "y"}, "group_column names the target"),
        (visits(), {"features": ["who"]}, "task.features names 'who'"),
    ],
)
def test_groups_that_cannot_be_told_are_refused(tmp_path, frame, options, message):
    with pytest.raises(InputError, match=message):
        sides(tmp_path, {"a": frame}, **options)


def test_a_site_without_the_servers_group_column_is_refused(tmp_path):
    _, summaries, _ = survey(tmp_path, {"a": visits()})
    server = make_task(clients=["a"], seed=0, data=tmp_path, target="y", group_column="who")
    with pytest.raises(InputError, match="group_column is None at a but 'who' on the server"):
        server.agree(summaries)
    late = make_task(clients=["a"], seed=0, data=tmp_path, target="y")
    with pytest.raises(InputError, match=r"Set task\.group_column = 'who'"):
        late.build(server.agree({"a": server.describe("a")}))


def test_each_site_evaluates_on_its_own_test_file(tmp_path):
    for id, rows in ("a", 8), ("b", 12):
        site([0, 1] * 20, rows=40).to_csv(tmp_path / f"{id}.csv", index=False)
        site([1] * rows, rows=rows).to_csv(tmp_path / f"{id}-test.csv", index=False)
    task = {
        "name": "table",
        "data": str(tmp_path),
        "target": "y",
        "test_file": str(tmp_path / "{client}-test.csv"),
    }
    experiment = {"rounds": 2, "task": task, "clients": {"names": ["a", "b"]}}
    result = fedtide.simulate(experiment, out=tmp_path / "run")
    losses = {
        id: -np.log(
            fedtide.predict(result.directory, tmp_path / f"{id}-test.csv", averaged=False).probability_1
        )
        for id in "ab"
    }
    assert result.metrics["loss"] == pytest.approx((losses["a"].mean() + losses["b"].mean()) / 2, rel=1e-5)
    (tmp_path / "b-test.csv").unlink()
    with pytest.raises(InputError, match=r"Cannot read .*b-test\.csv"):
        fedtide.simulate(experiment, out=tmp_path / "lacking")


def test_a_site_names_its_own_test_file_as_it_likes(tmp_path, caplog):
    _, _, agreement = survey(tmp_path, {"a": visits()}, test_file=tmp_path / "{client}-test.csv")

    def rows(frame, **options):
        frame.to_csv(tmp_path / "later.csv", index=False)
        options = {"data": tmp_path / "a.csv", "test_file": tmp_path / "later.csv"} | options
        built = make_task(clients=["a"], seed=0, target="y", **options).build(agreement)
        assert (len(built.client_data("a")), built.test_data) == (240, None)
        return len(built.client_test_data("a"))

    assert rows(visits(range(20, 30))) == 40
    assert rows(visits([20])) == 0
    assert "too small for task.min_rows" in caplog.text
    with pytest.raises(MismatchError, match=r"Set task\.test_file"):
        rows(visits(), test_file=None)
    with pytest.raises(InputError, match="on which a trains"):
        rows(visits(), test_file=tmp_path / "a.csv")
    agreement = survey(tmp_path, {"a": visits()})[2]  # The server asks for none.
    assert rows(visits(range(20, 30))) == 40


def test_a_group_in_both_files_and_a_second_hold_out_are_refused(tmp_path):
    visits([61, 3]).to_csv(tmp_path / "a-test.csv", index=False)
    options = {"test_file": tmp_path / "{client}-test.csv"}
    with pytest.raises(InputError, match=r"row 6, column 'Who': '3' is also in .*a\.csv"):
        sides(tmp_path, {"a": visits()}, holdout=0, **options)
    with pytest.raises(InputError, match=r"no site needs task\.holdout"):
        sides(tmp_path, {"a": visits()}, **options)
