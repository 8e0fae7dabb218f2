import json

import numpy as np
import pandas as pd
import pytest
from flwr.app import RecordDict

import fedtide
from fedtide.tasks.table import make_task
from fedtide_client.survey import summary_for
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.survey import with_detail
from support.tables import described, sent, site


def patients(seed, rows=200):
    draw = np.random.default_rng(seed)
    y = draw.choice(["ill", "well"], rows)
    level = np.where(np.arange(rows) % 5, draw.normal(5 + 2 * (y == "ill")), np.nan)
    ward, stage = draw.choice(["East", "West"], rows), draw.integers(1, 4, rows)
    return pd.DataFrame({"id": range(rows), "level": level, "ward": ward, "stage": stage, "y": y})


def test_the_figures_are_those_of_all_the_sites_rows(tmp_path):
    frame = patients(0)
    own = described(tmp_path, {"a": pd.concat([frame, frame[:7].assign(y=None)])})["a"]
    assert (own["rows"], own["unlabelled"], list(own["columns"])) == (200, 7, ["y", "level", "ward", "stage"])
    for part, rows in [(own, frame), *((own["by_target"][y], rows) for y, rows in frame.groupby("y"))]:
        columns = part["columns"]
        assert part["rows"] == len(rows)
        assert columns["ward"]["counts"] == rows.ward.value_counts().to_dict()
        assert columns["stage"]["counts"] == rows.stage.astype(str).value_counts().to_dict()
        for name in "level", "stage":
            expected = [rows[name].isna().sum(), rows[name].mean(), rows[name].std()]
            assert [columns[name][key] for key in ("missing", "mean", "deviation")] == pytest.approx(expected)
    histogram = own["columns"]["level"]["histogram"]
    assert len(histogram["edges"]) > 3
    bins = pd.cut(frame.level, [-np.inf, *histogram["edges"], np.inf], right=False)
    assert histogram["counts"] == bins.value_counts(sort=False).tolist()


def test_a_quantity_is_split_at_an_edge_of_its_histogram(tmp_path):
    frame = site(np.arange(100) * 1.5, rows=100)
    own = described(tmp_path, {"a": frame})["a"]
    assert own["columns"]["y"]["histogram"]["edges"] == [50, 100]
    assert {label: part["rows"] for label, part in own["by_target"].items()} == {"< 50": 34, ">= 50": 66}


def test_sites_that_spell_differently_stand_side_by_side(tmp_path):
    frame = patients(0)
    other = frame.assign(ward=frame.ward.str.lower(), y=frame.y.str.upper()).rename(columns=str.upper)
    sites = described(
        tmp_path, {"a": frame, "b": "Export\n" + other.to_csv(sep=";", decimal=",", index=False)}
    )
    assert sites["a"] == sites["b"]


def test_a_site_under_min_rows_tells_no_figure(tmp_path):
    own = described(tmp_path, {"a": patients(0, 4)})["a"]
    assert (own["rows"], own["by_target"], own["columns"]["level"]) == (
        None,
        {},
        {"content": "numbers", "missing": None},
    )


@pytest.mark.parametrize(
    ("detail", "terms", "options", "parts"),
    [
        ("summary", Terms(), {}, []),
        ("profile", Terms(), {"describe": True}, ["profile"]),
        ("description", Terms(), {}, ["profile", "description"]),
        ("description", Terms(), {"describe": False}, ["profile"]),
        ("description", Terms("example", disclose=["summaries"]), {}, []),
        ("description", Terms(secure_aggregation=True, disclose=["summaries"]), {}, []),
        ("description", Terms("example", disclose=["descriptions"]), {}, ["profile", "description"]),
    ],
)
def test_a_site_sends_what_is_asked_for_and_what_it_allows(tmp_path, detail, terms, options, parts):
    everything = sent(tmp_path, patients(0))
    task = make_task(clients=["a"], seed=0, data=tmp_path, target="y", **options)
    withheld = {part: None for part in ("profile", "description") if part not in parts}
    assert summary_for(task, "a", with_detail(RecordDict(), detail), terms) == everything | withheld


@pytest.fixture
def study(tmp_path):
    for at, id in enumerate("abc"):
        frame = patients(at)
        frame.assign(stage=0 if id == "c" else frame.stage).to_csv(tmp_path / f"{id}.csv", index=False)
    task = {"name": "table", "data": str(tmp_path), "target": "y"}
    return {"rounds": 0, "task": task, "clients": {"names": list("abc")}}


def read(result, name):
    return json.loads((result.directory / f"{name}.json").read_text())


def test_no_rounds_describe_the_sites_alike_in_a_simulation_and_with_processes(study, tmp_path, caplog):
    simulated = fedtide.simulate(study, out=tmp_path / "simulated")
    real = fedtide.run(study, out=tmp_path / "real", processes=1)
    for result in simulated, real, fedtide.load(real.directory):
        assert (result.rounds, result.verdict, result.never_counted) == (0, "complete", [])
        assert read(result, "description") == read(simulated, "description")
        assert [own["rows"] for own in read(result, "description").values()] == [200] * 3
        assert [(own["column"], own["sites"]) for own in read(result, "warnings")] == [("stage", ["c"])]
        assert not list(result.directory.glob("*.safetensors"))
    assert "'stage' is always 0 at c" in caplog.text


def test_what_would_stop_training_is_a_warning_when_only_looking(study, tmp_path):
    patients(1).assign(level=lambda own: own.level * 1000).to_csv(tmp_path / "b.csv", index=False)
    stop, *_ = read(fedtide.simulate(study, out=tmp_path / "look"), "warnings")
    assert stop["kind"] == "stops"
    assert "'level' has a mean of" in stop["message"]


def test_a_training_run_warns_and_describes_only_if_asked(study, tmp_path):
    plain = fedtide.simulate(study, overrides={"rounds": 1}, out=tmp_path / "plain")
    assert [own["sites"] for own in read(plain, "warnings")] == [["c"]]
    assert not (plain.directory / "description.json").exists()
    asked = fedtide.simulate(study, overrides={"rounds": 1, "task.describe": True}, out=tmp_path / "asked")
    assert list(read(asked, "description")) == ["a", "b", "c"]
    with pytest.raises(InputError, match="holds a run that has trained"):
        fedtide.simulate(study, out=plain.directory, resume=True)


def test_a_description_is_not_overwritten_but_training_can_follow_it(study, tmp_path):
    look = fedtide.simulate(study, out=tmp_path / "look")
    with pytest.raises(InputError, match="already holds a run"):
        fedtide.simulate(study, out=look.directory)
    assert fedtide.simulate(look.directory, overrides={"rounds": 2}, resume=True).rounds == 2
    assert len(read(look, "description")) == 3


def test_under_privacy_a_description_and_the_comparison_need_disclosing(study, tmp_path):
    study["privacy"] = {"secure_aggregation": True, "disclose": ["summaries"]}
    with pytest.raises(InputError, match=r'privacy\.disclose = \["summaries", "descriptions"\]'):
        fedtide.simulate(study, out=tmp_path / "refused")
    fedtide.simulate(study, overrides={"rounds": 1}, out=tmp_path / "quiet")
    assert not (tmp_path / "quiet/warnings.json").exists()
    study["privacy"]["disclose"].append("descriptions")
    assert len(read(fedtide.simulate(study, out=tmp_path / "told"), "warnings")) == 1


@pytest.mark.parametrize("changes", [{"task": {"name": "digits"}}, {"task.describe": False}])
def test_no_rounds_with_nothing_to_describe_or_evaluate_are_refused(study, changes):
    study |= {"task": changes.pop("task", study["task"])}
    with pytest.raises(InputError, match="rounds = 0 trains nothing"):
        fedtide.simulate(study, overrides=changes)


def test_a_few_values_show_as_nearly_all_missing_and_many_rare_ones_keep_their_mean(tmp_path):
    frame = site([0, 1] * 20, rows=40, few=[1, 2] + [None] * 38, tail=[0] * 32 + [1, 2, 3, 4] * 2)
    columns = described(tmp_path, {"a": frame})["a"]["columns"]
    assert (columns["few"]["missing"], columns["few"]["merged_missing"]) == (None, True)
    assert [columns["tail"][key] for key in ("counts", "mean", "deviation")] == [{"0": 32}, 0.5, None]
