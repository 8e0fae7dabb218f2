import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

import fedtide
from fedtide import predict
from support.tables import site, survey


def points(rows, target, features=4):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(rows, features))
    return pd.DataFrame(x).add_prefix("x").assign(y=target(x, draw.normal(size=rows)))


def trained(folder, frame, steps):
    """The default model after full-batch steps on the task's loss, and the inputs."""
    task, _, agreement = survey(folder, {"a": frame})
    built = task.build(agreement)
    inputs, targets = built.client_data("a").tensors
    torch.manual_seed(0)
    model = built.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        built.loss(model(inputs), targets).backward()
        optimizer.step()
    return model.eval(), inputs


@pytest.mark.parametrize(
    ("rows", "options", "size"),
    [
        (40, {}, ("linear", 64)),
        (160, {}, ("mlp", 20)),
        (1000, {}, ("mlp", 64)),
        (1000, {"hidden": 100}, ("mlp", 100)),
        (1000, {"model": "linear"}, ("linear", 64)),
        (40, {"regularisation": 0}, ("mlp", 64)),
    ],
)
def test_the_size_follows_from_the_rows_of_all_sites(tmp_path, rows, options, size):
    half = site([0, 1] * (rows // 4), rows=rows // 2)
    agreement = survey(tmp_path, {"a": half, "b": half}, **options)[2]
    assert (agreement["model"], agreement["hidden"]) == size


def test_with_few_rows_the_optimum_is_logistic_regression(tmp_path):
    frame = points(45, lambda x, noise: np.digitize(x[:, 0] + noise, [-0.5, 0.5]))
    model, inputs = trained(tmp_path, frame, 600)
    expected = LogisticRegression(tol=1e-8).fit(inputs.double(), frame.y).predict_proba(inputs)
    assert model(inputs).softmax(1).detach().numpy() == pytest.approx(expected, abs=1e-3)


def test_with_few_rows_the_optimum_is_ridge_regression(tmp_path):
    frame = points(45, lambda x, noise: x[:, 0] + noise, features=9)
    model, inputs = trained(tmp_path, frame, 600)
    standard = (frame - frame.mean()) / frame.std(ddof=0)
    x = standard.drop(columns="y")
    assert model(inputs)[:, 0].tolist() == pytest.approx(Ridge().fit(x, standard.y).predict(x), abs=1e-3)


def test_long_training_does_not_memorise_noise(tmp_path):
    frame = points(120, lambda x, noise: noise > 0, features=15)
    model, inputs = trained(tmp_path, frame, 1500)
    linear = LogisticRegression().fit(inputs, frame.y).score(inputs, frame.y)
    assert (model(inputs).argmax(1).numpy() == frame.y).mean() < linear + 0.1 < 0.9


def test_the_hidden_layer_learns_what_no_line_can(tmp_path):
    frame = points(400, lambda x, noise: x[:, 0] * x[:, 1] > 0)
    model, inputs = trained(tmp_path, frame, 400)
    assert (model(inputs).argmax(1).numpy() == frame.y).mean() > 0.9  # A line gives about 0.5.


def test_only_training_adds_the_penalty(tmp_path):
    task, _, agreement = survey(tmp_path, {"a": points(200, lambda x, noise: noise > 0)})
    built = task.build(agreement)
    inputs, targets = built.client_data("a").tensors
    model = built.model().eval()
    plain = torch.nn.functional.cross_entropy(model(inputs), targets)
    assert built.loss(model(inputs), targets) == plain < built.loss(model.train()(inputs), targets)


@pytest.mark.parametrize("source", ["experiment.toml", "run"])
def test_a_run_of_version_0_1_predicts_and_resumes_with_the_model_that_it_recorded(tmp_path, source):
    """The expected values are those that version 0.1 gave."""
    folder = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")
    predictions = fedtide.predict(folder / "run", folder / "rows.csv")
    assert predictions.probability_ill[:3].tolist() == pytest.approx([0.511253, 0.571179, 0.740441], abs=1e-5)
    result = fedtide.simulate(
        folder / source, overrides={"rounds": 6}, out=folder / "run", resume=True, workers=1
    )
    assert result.metrics["loss"] == pytest.approx(0.401933, abs=1e-5)
    assert not (folder / "run" / "best.safetensors").exists()


def test_the_model_with_the_lowest_held_out_loss_is_kept_and_predicts(tmp_path):
    rows = points(100, lambda x, noise: x[:, 0] + noise > 0, features=15)
    rows[:50].to_csv(tmp_path / "a.csv", index=False)
    (test := rows[50:]).to_csv(tmp_path / "test.csv", index=False)
    files = {"data": str(tmp_path / "a.csv"), "test_file": str(tmp_path / "test.csv")}
    experiment = {
        "task": {"name": "table", "target": "y", "regularisation": 0, **files},  # So that it overfits.
        "clients": {"count": 1},
        "local": {"lr": 0.2},
    }
    result = fedtide.simulate(experiment, overrides={"rounds": 30}, out=tmp_path / "run", workers=1)

    def loss(**which):
        return log_loss(test.y, fedtide.predict(tmp_path / "run", test, **which).probability_True)

    losses = result.history["averaged_loss"]
    assert [loss(), loss(averaged=True)] == pytest.approx([losses.min(), losses.iloc[-1]], rel=1e-4)
    assert loss() < 0.9 * loss(averaged=True)


def test_the_summary_leads_with_the_model_that_predicts(fedtide, tmp_path):
    rows = points(100, lambda x, noise: x[:, 0] + noise > 0, features=15)
    rows[:50].to_csv(tmp_path / "a.csv", index=False)
    (test := rows[50:]).to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "experiment.toml").write_text(
        'rounds = 30\nclients.count = 1\nlocal.lr = 0.2\n[task]\nname = "table"\ntarget = "y"\n'
        'regularisation = 0\ndata = "a.csv"\ntest_file = "test.csv"'
    )
    lead = fedtide("simulate", "experiment.toml", "--out", "run").succeeds().partition("Objective   ")[2]
    loss = log_loss(test.y, predict(tmp_path / "run", test).probability_True)
    assert lead.splitlines()[1].split(None, 2)[:2] == ["Best", "model"]
    assert f"loss {loss:.4g}," in lead.splitlines()[1]
