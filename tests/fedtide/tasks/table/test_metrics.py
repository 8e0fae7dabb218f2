import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedtide
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.sites import SiteFiles


@pytest.fixture
def rows(tmp_path):
    """Sites a and b have both classes, and c has one. Many rows have equal inputs, and so equal scores."""
    draw = np.random.default_rng(0)
    dose = draw.integers(0, 9, 3000)
    frame = pd.DataFrame({"dose": dose, "y": (dose + draw.normal(0, 3, 3000) > 4).astype(int)})
    frame["site"] = np.where((frame.y == 0) & (frame.index < 200), "c", draw.choice(["a", "b"], 3000))
    frame.sort_values("y").to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def simulate(rows, **options):
    task = {"name": "table", "data": str(rows), "client_column": "site", "target": "y"} | options
    experiment = {"rounds": 2, "task": task, "clients": {"names": ["a", "b", "c"]}}
    result = fedtide.simulate(experiment, out=rows.parent / "run", workers=1)
    return result.metrics, fedtide.predict(result.directory, rows).probability_1, pd.read_csv(rows).y


def test_the_auc_of_a_test_file_is_that_of_all_its_rows(rows):
    metrics, scores, labels = simulate(rows, test_file=str(rows))
    assert metrics["averaged_auc"] == pytest.approx(roc_auc_score(labels, scores.round(5)))


def test_the_site_auc_is_the_mean_over_the_sites_that_have_both_classes(rows):
    metrics, scores, labels = simulate(rows)
    files = SiteFiles(Options(clients=["a", "b", "c"], seed=0, data=rows, client_column="site", target="y"))
    held_out = [files.rows_of(client).held_out for client in "ab"]
    expected = np.mean([roc_auc_score(labels[own], scores.round(5)[own]) for own in held_out])
    assert metrics["averaged_site_auc"] == pytest.approx(expected)
