import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedtide.tasks.table import make_task
from fedtide_proto.errors import InputError
from support.tables import features_of, site, survey, tensors


def test_sites_with_one_class_each_share_labels_categories_and_scaling(tmp_path):
    frames = {"a": site("well"), "b": site("ill", 10, ward="north")}
    data = tensors(tmp_path, frames)
    dose = np.concatenate([frame.dose for frame in frames.values()])
    wards = pd.get_dummies(pd.concat(frames.values()).ward).to_numpy()
    expected = np.column_stack([(dose - dose.mean()) / dose.std(), wards])
    assert torch.cat([data["a"][0], data["b"][0]]).numpy() == pytest.approx(expected, abs=1e-6)
    assert data["a"][1].tolist() == [1] * 20
    assert data["b"][1].tolist() == [0] * 20


@given(
    st.lists(st.lists(st.integers(-1000, 1000), min_size=6, max_size=7, unique=True), min_size=1, max_size=3)
)
def test_the_scale_is_that_of_the_pooled_rows(tmp_path_factory, parts):
    parts = [np.array(part) + 1e9 for part in [*parts, range(6)]]
    frames = {f"s{n}": pd.DataFrame({"x": part, "y": part / 7}) for n, part in enumerate(parts)}
    _, _, agreement = survey(tmp_path_factory.getbasetemp(), frames)
    pooled = np.concatenate(parts)
    assert agreement["features"][0]["scale"] == pytest.approx(
        {"mean": pooled.mean(), "deviation": pooled.std()}
    )


def test_a_site_that_spells_everything_differently_gives_the_same_tensors(tmp_path):
    days = pd.date_range("2024-01-05", periods=20)
    clean = site([1, 0] * 10, smoker=[1, 0, 0, 0] * 5, seen=days, code=[1, 2] * 10)
    other = clean.assign(
        y=["TRUE", "false"] * 10,
        ward=[" East", "WEST "] * 10,
        smoker=["Yes", "no", "No", "no"] * 5,
        seen=days.strftime("%d/%m/%Y"),
        code=["01", "2,0"] * 10,
        remark="extra",
    )
    text = "Export\n\n" + other.iloc[:, ::-1].rename(columns=str.upper).to_csv(sep=";", decimal=",")
    data = tensors(tmp_path, {"a": clean, "b": text, "c": clean}, categorical=["code"])
    assert data["a"][0].shape == (20, 7)
    assert all(map(torch.equal, data["a"], data["b"]))


def test_one_file_a_folder_and_a_pattern_give_the_same_rows(tmp_path):
    frames = {"1": site("ill"), "2": site("well", 3)}
    expected = tensors(tmp_path, frames, holdout=0.2)
    (folder := tmp_path / "folder").mkdir()
    frames["1"].to_parquet(folder / "1.parquet")
    frames["2"].to_csv(folder / "2.CSV")
    pd.concat([frames["1"].assign(Site=1.0), frames["2"].assign(Site=2.0)]).to_csv(tmp_path / "all.csv")
    for options in {"data": folder}, {"data": tmp_path / "all.csv", "client_column": "site"}:
        data = tensors(tmp_path, frames, holdout=0.2, **options)
        assert all(torch.equal(data[id][part], expected[id][part]) for id in frames for part in (0, 1))


def test_no_row_shows_in_a_summary(tmp_path):
    large = site(
        np.arange(120) * 1000 + 777,
        rows=120,
        fullName=[f"Secret{n % 4}" for n in range(120)],
        note=[f"secret remark {n % 60}" if n < 100 else "secret" for n in range(120)],
        town=["Oslo"] * 116 + ["Secretville"] * 4,
        rare=[98765.0] + [None] * 119,
    )
    single = large[:1].assign(dose=4321.5, y=55555, ward="secret ward")
    _, summaries, agreement = survey(tmp_path, {"large": large, "single": single})
    sent = json.dumps(summaries).lower()
    assert not [text for text in ["secret", "98765", "4321.5", "55555", "119777", "29.75"] if text in sent]
    assert [feature["name"] for feature in agreement["features"]] == ["dose", "town", "ward"]
    assert set(agreement["left_out"]) == {"fullName", "note", "rare"}


def test_ids_are_features_only_when_asked_for(tmp_path):
    frames = {"a": site([0, 1] * 10, store_id=[7, 9] * 10, has_phone=["yes", "no"] * 10)}
    for options, names in [
        ({}, ["dose", "has_phone", "ward"]),
        ({"categorical": ["store_id"], "ignore": "Ward"}, ["dose", "has_phone", "store_id"]),
        ({"features": ["store_id"]}, ["store_id"]),
    ]:
        assert [feature["name"] for feature in survey(tmp_path, frames, **options)[2]["features"]] == names


def test_a_missing_number_is_the_mean_with_a_flag_and_a_missing_target_drops_the_row(tmp_path, caplog):
    frame = pd.DataFrame({"x": [1, 3] * 5 + ["n/a", "-", 50], "y": ["none", "mild"] * 6 + [""]})
    inputs, targets = tensors(tmp_path, {"a": frame})["a"]
    assert inputs.tolist() == [[-1, 0], [1, 0]] * 5 + [[0, 1]] * 2
    assert targets.tolist() == [1, 0] * 6
    assert "left out: 14" in caplog.text


def test_held_out_rows_are_apart_from_training_and_from_the_scale(tmp_path):
    task, _, agreement = survey(tmp_path, {"a": site([0, 1] * 15, rows=30)}, holdout=None)
    built = task.build(agreement)
    training, held_out = (load("a").tensors[0][:, 0] for load in (built.client_data, built.client_test_data))
    assert (len(training), len(held_out)) == (22, 8)
    assert len(set(training.tolist()) | set(held_out.tolist())) == 30
    assert training.mean() == pytest.approx(0, abs=1e-6)


def test_the_server_needs_only_its_test_file(tmp_path):
    _, summaries, agreement = survey(tmp_path, {"a": site("ill"), "b": site("well")})
    site(["WELL", "ill"], rows=2).to_csv(test := tmp_path / "test.csv")
    server = make_task(clients=["a", "b"], seed=0, data=tmp_path / "elsewhere", target="y", test_file=test)
    assert server.agree(dict(reversed(summaries.items()))) == agreement | {
        "keep_best": "averaged_loss",
        "own_tests": None,
    }
    built = server.build(server.agree(summaries))
    inputs, targets = built.test_data().tensors
    assert built.model().eval()(inputs).shape == (2, 2)
    assert targets.tolist() == [1, 0]
    assert built.client_test_data is None


@pytest.mark.parametrize(
    ("values", "options", "classes"),
    [
        ([10, 2], {}, ["2", "10"]),
        ([100, 200], {"kind": "classification"}, ["100", "200"]),
        ([0, 1], {"kind": "regression"}, []),
        ([0.5, 1], {}, []),
        (range(100, 120), {}, []),
        (["NA", "EU"], {"classes": ["NA", "EU", "SA"]}, ["NA", "EU", "SA"]),
    ],
)
def test_the_kind_of_problem(tmp_path, values, options, classes):
    task, _, agreement = survey(tmp_path, {"a": site((list(values) * 10)[:20])}, **options)
    assert agreement["classes"] == classes
    assert len(task.build(agreement).client_data("a")) == 20


def test_regression_errors_are_in_the_targets_units(tmp_path):
    prices = np.arange(20) * 1000.5
    task, _, agreement = survey(tmp_path, {"a": site(prices)})
    built = task.build(agreement)
    _, targets = built.client_data("a").tensors
    the_mean = torch.zeros_like(targets)
    assert built.metrics["mae"](the_mean, targets) == pytest.approx(np.abs(prices - prices.mean()).mean())
    assert built.metrics["mse"](the_mean, targets) == pytest.approx(prices.var())


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_regression_on_many_correlated_columns_is_stable_at_the_default_step(tmp_path, model):
    draw = np.random.default_rng(0)
    frames = {}
    for client, rows, shift in ("a", 200, 0), ("far", 40, 4), ("single", 1, 1):
        x = draw.normal(shift, 1, (rows, 1)) + 0.3 * draw.normal(size=(rows, 60))
        frames[client] = pd.DataFrame(x).add_prefix("x").assign(y=x.sum(1))
    task, _, agreement = survey(tmp_path, frames, model=model, holdout=0.2)
    built = task.build(agreement)
    for client in frames:
        torch.manual_seed(0)
        network = built.model()
        optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
        inputs, targets = built.client_data(client).tensors
        for _ in range(50):
            optimizer.zero_grad()
            built.loss(network(inputs), targets).backward()
            optimizer.step()
        if client != "single":
            inputs, targets = built.client_test_data(client).tensors
        assert built.loss(network.eval()(inputs), targets) < 0.25  # Guessing the mean gives 1.


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (site("well", dose="high"), {}, "'dose' holds numbers at a but text at b"),
        (
            site("well", dose=["about 3", *range(19)]),
            {},
            "b.csv, row 2, column 'dose': 'about 3' is not a num",
        ),
        (site("well", dose=[*range(19), np.inf]), {}, "b.csv, row 21, column 'dose': 'inf' is infinite"),
        (site("well", dose="01/02/2024"), {}, "b.csv, row 2.*task.day_first"),
        ("dose;ward;y\n1.250;east;well\n", {}, "b.csv, row 2.*task.decimal"),
        (site("well").drop(columns="dose"), {}, "'dose' is missing at b"),
        (site(1), {}, "numbers at b but text at a"),
        (site("well", dose="95%"), {}, "'dose' has a % sign at b but none at a"),
        (site("well", dose=["95%", "90"] * 10), {}, "b.csv, row 3, column 'dose': '90' has no % sign"),
        (site("well"), {"categories": {"wart": ["east"]}}, "task.categories names 'wart'"),
        (site("ILL"), {}, "needs 2 to 1,000 labels, but has 1"),
        (site(""), {}, "no row of client 'b' has a value"),
        (site([f"name {n}" for n in range(20)]), {}, "20 different values in 20 rows"),
        (site("well"), {"kind": "regression"}, "a.csv, row 2, column 'y': 'ill' is not a number"),
        (site("well"), {"target": "wart"}, "a.csv has no column 'wart'. Did you mean 'ward'"),
        (site("well"), {"ignore": ["dos"]}, "task.ignore names 'dos'.*Did you mean 'dose'"),
        (site("well"), {"features": ["Y"]}, "is the target"),
        (site("well"), {"min_rows": 21}, "No column is left"),
        (site("well"), {"client_column": "ward"}, "no row for client 'a'.*east, west"),
    ],
)
def test_sites_that_cannot_agree_are_told_why(tmp_path, other, options, message):
    with pytest.raises(InputError, match=message):
        survey(tmp_path, {"a": site("ill"), "b": other}, **options)


def test_a_target_that_may_be_codes_or_a_quantity_is_asked_about(tmp_path):
    with pytest.raises(InputError, match=r"Set task\.kind"):
        survey(tmp_path, {"a": site([100, 200] * 10)})


def test_one_file_for_all_needs_a_client_column(tmp_path):
    with pytest.raises(InputError, match="every client would train on the same rows"):
        survey(tmp_path, {"a": site("ill"), "b": site("well")}, data=tmp_path / "a.csv")


def test_a_site_with_another_target_is_refused_early_or_late(tmp_path):
    task, _, agreement = survey(tmp_path, {"a": site([0, 1] * 10)})
    other = make_task(clients=["a"], seed=0, data=tmp_path / "a.csv", target="ward")
    with pytest.raises(InputError, match="target is 'ward' at a but 'y' on the server"):
        task.agree({"a": other.describe("a")})
    with pytest.raises(InputError, match="predicts 'y', not 'ward'"):
        other.build(agreement)


def test_a_summary_of_another_task_is_refused(tmp_path):
    task, _, _ = survey(tmp_path, {"a": site([0, 1] * 10)})
    with pytest.raises(InputError, match="summary of 'a' is not that of a table task"):
        task.agree({"a": {"words": 3}})


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (site(["ill"] * 19 + ["unsure"]), r"late\.csv, row 21, column 'y': 'unsure'.*task\.classes"),
        (site("ill", ward=1), r"late\.csv, row 2, column 'ward': '1' is none of this run's categories"),
    ],
)
def test_a_late_site_that_does_not_fit_is_told_why(tmp_path, late, message):
    task, _, agreement = survey(tmp_path, {"a": site("ill"), "b": site("well")})
    late.to_csv(tmp_path / "late.csv", index=False)
    with pytest.raises(InputError, match=message):
        task.build(agreement).client_data("late")


PRICES = site(np.arange(20) * 10.5)


@pytest.mark.parametrize("rows", [",,1995\n", ",Total,1995\n,Average,99.75\n", ",,1995\n,Mean,99.75\n"])
def test_a_spreadsheets_sums_are_left_out_with_a_notice(tmp_path, rows, caplog):
    clean = tensors(tmp_path, {"a": PRICES})["a"]
    assert all(map(torch.equal, clean, tensors(tmp_path, {"a": PRICES.to_csv(index=False) + rows})["a"]))
    assert "left out: 22" in caplog.text


@pytest.mark.parametrize("rows", ["47.5,,1995\n", "47.5,,1995\n2.375,,99.75\n"])
def test_an_unlabelled_sum_is_refused_unless_it_may_be_chance(tmp_path, rows):
    with pytest.raises(InputError, match="row 22, column 'y': '1995' is the sum of the rows above"):
        survey(tmp_path, {"a": PRICES.to_csv(index=False) + rows})
    assert survey(tmp_path, {"a": site([1] * 5 + [5], rows=6)})[2]["classes"] == ["1", "5"]


@pytest.mark.parametrize("words", [["Y", "n"], ["Ja", "Nein"], ["oui", "non"]])
@pytest.mark.parametrize("options", [{}, {"classes": ["N", "Y"]}, {"categorical": "smoker"}])
@pytest.mark.parametrize("other", [["yes", "no"], [1, 0]])
def test_short_and_foreign_answers_are_yes_and_no(tmp_path, words, options, other):
    frames = {id: site(own * 10, smoker=own * 10) for id, own in {"a": words, "b": other}.items()}
    data = tensors(tmp_path, frames, **options)
    assert all(map(torch.equal, data["a"], data["b"]))
    assert data["a"][1].tolist() == [1, 0] * 10
    assert len(data["a"][0][:, 1].unique()) == 2


def test_n_is_a_category_among_other_letters(tmp_path):
    frames = {"a": site("N", ward="N"), "b": site(["N", "S"] * 10, ward=["N", "S"] * 10)}
    data = tensors(tmp_path, frames)
    assert data["a"][0][0, 1:].tolist() == data["b"][0][0, 1:].tolist() == [1, 0]
    assert data["a"][1][0] == data["b"][1][0] != data["b"][1][1]


def test_sites_that_share_no_label_are_asked_about(tmp_path):
    frames = {"a": site(["ill", "well"] * 10), "b": site(["I", "W"] * 10), "c": site(["ill", "well"] * 10)}
    with pytest.raises(InputError, match=r"ill, well at a but I, W at b.*task\.classes"):
        survey(tmp_path, frames)
    assert len(survey(tmp_path, frames, classes=["ill", "well", "I", "W"])[2]["classes"]) == 4
    assert len(survey(tmp_path, frames | {"c": site(["ill", "W"] * 10)})[2]["classes"]) == 4


def test_serial_numbers_are_left_out_but_counts_are_not(tmp_path):
    ids = ["No.", "Nr", "Case number", "Record No", "Patient #", "NHS number", "Row", "Pat.-Nr."]
    counts = ["number of visits", "No. of children", "copy number", "SNR"]
    columns = {name: np.arange(20) % 7 for name in ids + counts} | {"entry": np.r_[511:521, 500:510]}
    frames = {"a": site([0, 1] * 10, **columns)}
    assert set(survey(tmp_path, frames)[2]["left_out"]) == {*ids, "entry"}
    assert list(features_of(survey(tmp_path, frames, features="entry")[2])) == ["entry"]


def test_a_small_site_holds_nothing_out_and_a_run_without_metrics_says_why(tmp_path, caplog):
    task, _, agreement = survey(tmp_path, {"a": site("ill", rows=7), "b": site("well", rows=23)}, holdout=0.2)
    assert [len(task.build(agreement).client_test_data(client)) for client in "ab"] == [0, 6]
    assert "no evaluation metrics" not in caplog.text
    survey(tmp_path, {"a": site([0, 1] * 10)}, holdout=0.05)
    assert "no evaluation metrics" in caplog.text


def test_one_odd_value_stays_at_its_site_but_a_rare_flag_is_learnt_from(tmp_path):
    frames = {"a": site([0, 1] * 10, drug=[137.5] + [0] * 19, flag=[1] + [0] * 19)}
    task, summaries, agreement = survey(tmp_path, frames)
    for column in summaries["a"]["columns"][-2:]:
        assert column["moments"] == {"count": 20, "mean": 0, "variance": 0}
    assert "task.min_rows" in agreement["left_out"]["drug"]
    assert task.build(agreement).client_data("a").tensors[0][:, 1].tolist() == [2] + [0] * 19


def test_small_sites_keep_categories_that_are_declared(tmp_path):
    frames = {"a": site([0, 1] * 4, rows=8)}
    assert "task.categories, or lower task.min_rows" in survey(tmp_path, frames)[2]["left_out"]["ward"]
    inputs, _ = tensors(tmp_path, frames, categories={"Ward": ["West", "East"]})["a"]
    assert inputs[:2, 1:].tolist() == [[1, 0], [0, 1]]
