"""`start_from` a run whose clients agreed on labels and scales."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedtide


def rows(count, shift=0.0, wards=("east", "west", "north")):
    draw = np.random.default_rng(count)
    dose = draw.normal(shift, 1 + shift, count)
    return pd.DataFrame(
        {"dose": dose, "ward": draw.choice(wards, count), "y": dose + draw.normal(size=count) > 0}
    )


def simulate(folder, name, frame, task=(), **keys):
    frame.to_csv(path := folder / f"{name}.csv", index=False)
    table = {"name": "table", "data": str(path), "target": "y", **dict(task)}
    experiment = {"rounds": 5, "task": table, "clients": {"names": ["site"]}}
    return fedtide.simulate(experiment, overrides=keys, out=folder / name, workers=1).directory


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("first"), "first", rows(400))


@pytest.mark.parametrize(("file", "averaged"), [("", False), ("best.safetensors", None)])
def test_other_sites_start_from_the_same_predictions(first, tmp_path, file, averaged):
    other = rows(100, shift=2, wards=("west", "south"))
    second = simulate(tmp_path, "second", other, start_from=str(first / file), **{"local.lr": 1e-9})
    before, after = fedtide.predict(first, other, averaged=averaged), fedtide.predict(second, other)
    np.testing.assert_allclose(after.probability_True, before.probability_True, atol=1e-5)
    old, new = (json.loads((run / "agreement.json").read_text())["regularisation"] for run in (first, second))
    assert new["linear_decay"] / old["linear_decay"] == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize(
    ("frame", "task", "message"),
    [
        (rows(100).drop(columns="ward"), {}, "'ward', which is missing at site"),
        (rows(100), {"ignore": "ward"}, "'ward', which task.ignore"),
        (rows(100), {"target": "ward"}, "predicts 'y'"),
        (rows(100), {"model": "linear"}, "hidden layer"),
        (rows(100).eval("dose = dose + 1000"), {}, "'dose' is far from"),
    ],
)
def test_sites_or_options_that_the_model_does_not_fit_are_refused(first, tmp_path, frame, task, message):
    with pytest.raises(fedtide.InputError, match=message):
        simulate(tmp_path, "second", frame, task, start_from=str(first))


def test_a_model_without_its_agreement_is_refused(first, tmp_path):
    with pytest.raises(fedtide.InputError, match=r"agreement\.json"):
        simulate(tmp_path, "second", rows(100), start_from=shutil.copy(first / "model.safetensors", tmp_path))


def test_a_surveyed_task_of_ones_own_keeps_its_agreement_too(tmp_path):
    def labels_after(name, labels, **keys):
        task = fedtide.SurveyedTask(
            describe=lambda client: {"labels": labels},
            agree=lambda summaries: summaries["0"],
            build=lambda agreed: fedtide.Task(
                model=lambda: nn.Linear(1, 2),
                loss=nn.CrossEntropyLoss(),
                client_data=lambda client: [(torch.ones(1), agreed["labels"].index("cat"))],
            ),
        )
        fedtide.simulate({"rounds": 1, "clients": {"count": 1}, **keys}, task=task, out=tmp_path / name)
        return json.loads((tmp_path / name / "agreement.json").read_text())["labels"]

    labels_after("first", ["cat", "dog"])
    assert labels_after("second", ["dog", "cat"], start_from=str(tmp_path / "first")) == ["cat", "dog"]


def test_validation_uses_all_rows_only_of_sites_that_the_model_has_never_seen(first, tmp_path):
    def scored(name, start, id, rounds=0, **keys):
        keys |= {"start_from": str(start), "rounds": rounds, "clients.names": [id]}
        return fedtide.load(simulate(tmp_path, name, rows(100), **keys)).sites.examples[id]

    assert scored("new", first, "other") == 100
    assert scored("again", tmp_path / "new", "other") == 100
    assert scored("old", first, "site") < 35
    assert scored("trained", first, "other", rounds=1) < 35
    assert scored("after", tmp_path / "trained", "site") < 35
    further = fedtide.simulate(tmp_path / "new", overrides={"rounds": 1}, resume=True)
    assert further.sites.examples["other"] < 35
