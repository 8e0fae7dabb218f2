"""A change of the step size is advised only if the curves give evidence for it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedtide
from fedtide.experiment.loading import parse_settings
from support.ledgers import advised, diagnosed, printed, problems, write_run

EVERYBODY = np.ones((40, 4), bool)


def with_losses(folder, test, train, span=3, more=lambda number: {}):
    def fields(record):
        number = record["round"]
        metrics = {"loss": test[number - 1], "averaged_loss": np.mean(test[max(0, number - span) : number])}
        extra = more(number)
        return extra | {"train_loss": train[number - 1], "metrics": metrics | extra.get("metrics", {})}

    return diagnosed(write_run(folder, EVERYBODY, fields=fields))


@pytest.mark.parametrize("drift", [0.0, -0.03, 0.03])
def test_a_loss_that_only_wanders_gets_no_step_size(tmp_path, drift):
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(0, 0.008, (2, 40))
        diagnosis = with_losses(tmp_path, 0.54 + np.linspace(0, drift, 40) + noise[0], 0.5 + noise[1])
        assert advised(diagnosis) == []
        assert "slow" not in problems(diagnosis)


def test_a_loss_that_creeps_down_to_the_end_gets_a_larger_one(tmp_path):
    diagnosis = with_losses(tmp_path, np.linspace(0.7, 0.62, 40), np.linspace(0.7, 0.62, 40))
    assert (problems(diagnosis), advised(diagnosis)) == (["slow"], ["local.lr=0.15"])


@pytest.mark.parametrize("change", ["a site is added", "a site first evaluates"])
def test_losses_over_other_sites_are_not_compared(tmp_path, change):
    def more(number):
        if change == "a site is added":
            return {"metrics": {"coverage": 1.0}, "changes": {"added": ["4"]} if number == 15 else None}
        return {"metrics": {"coverage": 0.5 if number < 15 else 1.0}}

    losses = np.r_[np.linspace(0.8, 0.5, 14), 9 + 3 * 0.5 ** np.arange(26)]
    diagnosis = with_losses(tmp_path, losses, losses, 1, more)
    assert diagnosis["learning"] == "learnt"


def table_run(folder, settings):
    """The AUC of the model that is delivered and of pooled regression, on other rows."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(4_000, 15))
    target = random.random(4_000) < 1 / (1 + np.exp(-inputs @ random.normal(0, 0.3, 15)))
    rows = pd.DataFrame(inputs).add_prefix("x").assign(y=target.astype(int))
    folder.mkdir()
    rows[:1_000].assign(site=np.arange(1_000) % 4).to_csv(folder / "rows.csv", index=False)
    task = {"name": "table", "data": str(folder / "rows.csv"), "client_column": "site", "target": "y"}
    experiment = {"rounds": 30, "task": task, "clients": {"count": 4}}
    fedtide.simulate(experiment, overrides=settings, out=folder / "run", workers=1)
    pooled = LogisticRegression().fit(inputs[:1_000], target[:1_000]).decision_function(inputs[1_000:])
    own = fedtide.predict(folder / "run", rows[1_000:]).iloc[:, -1]
    return roc_auc_score(target[1_000:], own), roc_auc_score(target[1_000:], pooled)


def test_a_table_that_matches_pooled_regression_gets_no_advice(tmp_path):
    own, pooled = table_run(tmp_path / "table", {})
    assert own > pooled - 0.01
    run = tmp_path / "table/run"
    assert (problems(diagnosed(run)), advised(diagnosed(run))) == ([], [])
    assert "Model Best model, which `fedtide predict` uses: loss" in printed(run)


def test_the_step_size_that_a_slow_table_is_advised_raises_its_auc(tmp_path):
    slow = {"local.lr": 0.001, "local.steps": 2}
    before, _ = table_run(tmp_path / "before", slow)
    advice = parse_settings(advised(diagnosed(tmp_path / "before/run")))
    assert table_run(tmp_path / "after", slow | advice)[0] > before + 0.02
