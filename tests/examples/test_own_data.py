"""The starting files and the examples for one's own data, used as their comments say."""

import re
import runpy
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch

import fedtide
from fedtide.cli.init import write_templates

ROOT = Path(__file__).parents[2]


def copied(name, tmp_path):
    return shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=shutil.ignore_patterns("runs"))


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = copied("tabular_sites", tmp_path_factory.mktemp("examples"))
    runpy.run_path(str(folder / "make_sites.py"))
    return folder


def test_the_starting_files_learn_unchanged(tmp_path):
    experiment, _ = write_templates(tmp_path / "new" / "trial")
    result = fedtide.simulate(experiment, out=tmp_path / "run", workers=1)
    assert result.metrics["averaged_accuracy"] > 0.9  # Guessing gives 0.25.


@pytest.mark.parametrize("name", ["experiment.toml", "task.py"])
def test_init_writes_nothing_beside_a_file_of_the_same_name(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(fedtide.InputError, match=f"{name} exists"):
        write_templates(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_tabular_sites_train_alike_in_one_process_and_in_several_and_predict(hospitals, tmp_path):
    experiment, short = hospitals / "experiment.toml", {"rounds": 20}
    simulated = fedtide.simulate(experiment, overrides=short, out=tmp_path / "simulated", workers=1)
    networked = fedtide.run(experiment, overrides=short, out=tmp_path / "networked", processes=2)
    torch.testing.assert_close(networked.state_dict(), simulated.state_dict())

    new = hospitals / "new_patients.csv"
    predicted = fedtide.predict(networked.directory, new).prediction
    assert (predicted == pd.read_csv(new).diagnosis).mean() >= 0.9  # The larger class is 63% of the data.


def test_the_quickstarts_table_experiment_runs(hospitals, tmp_path):
    page = (ROOT / "docs/tutorials/quickstart.md").read_text("utf-8")
    text = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    shutil.copytree(hospitals / "sites", tmp_path / "sites")
    (tmp_path / "experiment.toml").write_text(text)
    result = fedtide.simulate(tmp_path / "experiment.toml", out=tmp_path / "run", workers=1)
    assert result.rounds == tomllib.loads(text)["rounds"]
    assert result.metrics["averaged_accuracy"] > 0.9


def test_the_custom_model_learns_from_text_and_reports_its_own_metric(tmp_path):
    folder = copied("custom_model", tmp_path)
    result = fedtide.simulate(folder / "experiment.toml", out=tmp_path / "run", workers=1)
    assert result.metrics["averaged_top_two"] >= result.metrics["averaged_accuracy"] > 0.9

    task = runpy.run_path(str(folder / "task.py"))["make_task"]()
    model = task.model()
    model.load_state_dict(result.state_dict(averaged=True))
    inputs, topics = task.collate([("my flight ticket is late", 0), ("spicy soup recipe", 1)])
    assert model(**inputs).argmax(1).tolist() == topics.tolist()
