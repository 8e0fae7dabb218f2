from collections import Counter

import numpy as np
import pandas as pd
import pytest
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st

import fedtide
from fedtide.cli import roster
from fedtide.runtime.initial_model import initial_model
from fedtide.tasks.table import make_task
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.sites import SiteFiles
from fedtide_client.handlers.app import Handlers
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_proto.messages.setup import Setup, read_json, write_json
from support.tables import survey


def patients(rows, seed=0):
    draw = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "dose": draw.integers(1, 40, rows) / 4,
            "ward": draw.choice(["East", "West"], rows),
            "seen": pd.Timestamp("2024-01-13") + pd.to_timedelta(draw.integers(0, 3, rows), "D"),
            "y": draw.choice(["yes", "no"], rows),
        }
    )


def sides(folder, frame, split="hash", suffix="csv", seed=0, **saving):
    """The positions of the training rows, and of the held-out ones."""
    path = folder / f"a.{suffix}"
    frame.to_csv(path, **{"index": False} | saving) if suffix == "csv" else frame.to_parquet(path)
    site = SiteFiles(Options(clients=["a"], seed=seed, data=path, target="y")).rows_of("a", split)
    return site.training.tolist(), site.held_out.tolist()


@given(rows=st.sampled_from([8, 24, 25, 26, 27, 2001]), seed=st.integers(0, 99), place=st.floats(0, 0.99))
def test_removing_a_row_changes_no_other_training_row(tmp_path_factory, rows, seed, place):
    folder, frame = tmp_path_factory.mktemp("site"), patients(rows, seed)

    def trained_on(own):
        own = own.reset_index(drop=True)  # The export numbers its rows anew.
        training, _ = sides(folder, own, "hash" if rows > 100 else "strict hash", index=True)
        return Counter(own.iloc[training].itertuples(index=False))

    removed = frame.iloc[[int(place * rows)]]
    before, after = trained_on(frame), trained_on(frame.drop(removed.index))
    assert not after - before
    assert before - after <= Counter(removed.itertuples(index=False))


def test_each_kind_of_row_is_held_out_in_the_given_share(tmp_path):
    frame = pd.DataFrame({"x": [0, 0, 1, 1] * 1000, "y": [0, 1] * 2000})
    held = np.array(sides(tmp_path, frame)[1])
    assert np.bincount(held % 4) == pytest.approx([200] * 4, abs=3 * (1000 * 0.2 * 0.8) ** 0.5)
    assert sides(tmp_path, frame, seed=1)[1] != held.tolist()


def test_the_split_does_not_depend_on_how_the_file_is_saved(tmp_path):
    frame = patients(200)
    clean = sides(tmp_path, frame)
    assert sides(tmp_path, frame, suffix="parquet") == clean
    assert sides(tmp_path, frame, sep=";", decimal=",", date_format="%d.%m.%Y") == clean
    other = frame.assign(
        ward=frame.ward.str.upper(), y=frame.y.map({"yes": 1, "no": 0}), patient_id=range(200), notes=None
    )
    assert sides(tmp_path, other.iloc[:, ::-1].rename(columns=str.title)) == clean


def test_stored_runs_keep_their_rows(tmp_path):
    """The first list is what 0.2.0 gave. A resumed run relies on both."""
    frame = patients(30)
    assert sides(tmp_path, frame, "shuffle")[1] == [2, 4, 6, 13, 16, 29]
    assert sides(tmp_path, frame)[1] == [0, 6, 7, 11, 14, 21, 29]


def test_example_level_privacy_takes_the_strict_split_and_an_added_site_finds_its_rows(tmp_path):
    patients(300).assign(site=["a", "b", "c"] * 100).to_csv(tmp_path / "all.csv", index=False)
    task = {"name": "table", "data": str(tmp_path / "all.csv"), "client_column": "site", "target": "y"}
    privacy = {
        "unit": "example",
        "epsilon": 8,
        "delta": 1e-5,
        "clip": 1,
        "disclose": ["summaries"],
        "rounds": 2,
    }
    run = tmp_path / "run"
    fedtide.simulate(
        {"rounds": 1, "task": task, "clients": {"names": ["a", "b"]}, "privacy": privacy}, out=run
    )
    assert '"split": "strict hash"' in (run / "agreement.json").read_text()
    roster.add(run, "c")
    assert fedtide.simulate(run, overrides={"rounds": 2}, resume=True).never_counted == []


@pytest.mark.parametrize("cells", [["2024-01-13", "2024-02-14"], ["yes", "no", "unknown"], ["1", "2", "-"]])
def test_one_odd_cell_among_categories_moves_no_other_row(tmp_path, cells):
    def training(frame):
        frame.to_csv(path := tmp_path / "a.csv", index=False)
        options = Options(clients=["a"], seed=0, data=path, target="y", categorical="code")
        return set(SiteFiles(options).rows_of("a", "strict hash").training.tolist())

    frame = patients(121).assign(code=[*cells * (120 // len(cells)), "later"])
    assert training(frame) - {120} == training(frame[:120])


def site_of(folder, frame, unit, change, **own):
    """The examples that a site with its `own` options counts, if the server's agreement has this change."""
    _, _, agreement = survey(folder, {"a": frame}, holdout=0.2, features=[*frame.columns.drop("y")])
    task = make_task(clients=["a"], seed=0, data=folder / "a.csv", target="y", **own)
    layout = initial_model(task.build(agreement), 0, None)[0].describe()
    terms = {"unit": unit, "epsilon": 8, "delta": 1e-5, "clip": 1, "turns": 1, "disclose": ["counts"]}
    setup = Setup("run", 0, 1, "single", {}, layout, agreement | change, False, "", privacy=terms)
    handlers = Handlers(task, {}, "cpu", SitePolicy(folder=SiteFolder(folder / "site")))
    return read_json(handlers.setup("a", write_json(vars(setup)), RecordDict()))["examples"]


@pytest.mark.parametrize("split", ["hash", "shuffle", "strict hash"])
def test_a_site_under_example_level_privacy_keeps_the_strict_split_whatever_it_is_sent(
    tmp_path, split, caplog
):
    frame = patients(15)
    strict, asked = (len(sides(tmp_path, frame, rule)[0]) for rule in ("strict hash", split))
    assert (strict == asked) == (split == "strict hash")
    assert site_of(tmp_path, frame, "client", {"split": split}) == asked
    assert site_of(tmp_path, frame, "example", {"split": split}) == strict
    assert ("holds rows out by their hash" in caplog.text) == (split != "strict hash")


@pytest.mark.parametrize(
    ("unit", "own", "column"),
    [
        ("client", {"ignore": "dose"}, "dose"),
        ("client", {"features": ["dose", "seen", "address"]}, "ward"),
        ("example", {}, "address"),
    ],
)
def test_a_site_does_not_train_on_a_column_that_its_own_options_leave_out(tmp_path, unit, own, column):
    frame = patients(40).assign(address=["hill", "shore"] * 20)
    with pytest.raises(fedtide.InputError, match=f"learns from the column '{column}'"):
        site_of(tmp_path, frame, unit, {}, **own)
