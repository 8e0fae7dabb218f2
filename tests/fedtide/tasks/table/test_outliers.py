import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from fedtide_proto.errors import InputError
from support.tables import survey, tensors


def clinics(count, rows=40):
    draw = np.random.default_rng(0)
    return {
        f"s{number}": pd.DataFrame(
            {
                "weight": draw.normal(75, 12, rows).round(2),
                "fever": draw.normal(37.5, 0.8, rows).round(2),
                "cost": draw.lognormal(5, 0.8, rows).round(2),
                "y": draw.normal(120, 15, rows).round(2),
            }
        )
        for number in range(count)
    }


@pytest.mark.parametrize(
    ("count", "column", "factor", "shift"),
    [
        (8, "weight", 1000, 0),
        (8, "weight", 0.001, 0),
        (8, "weight", 2.2, 0),
        (8, "weight", 0, -999),
        (8, "fever", 1.8, 32),
        (8, "cost", 100, 0),
        (8, "cost", 0.01, 0),
        (3, "y", 1 / 18, 0),
        (2, "weight", 1000, 0),
    ],
)
def test_a_site_in_another_unit_is_named_unless_accepted(tmp_path, count, column, factor, shift):
    frames = clinics(count)
    frames["s1"][column] = frames["s1"][column] * factor + shift
    message = rf"^Column '{column}' has a mean of \S+ at s1, but.*accept_outliers = \[\"{column}\"\]"
    with pytest.raises(InputError, match=message):
        survey(tmp_path, frames)
    assert len(tensors(tmp_path, frames, accept_outliers=column.upper())["s1"][0]) == 40


def test_sites_with_the_same_mistake_do_not_hide_each_other(tmp_path):
    frames = clinics(8)
    for client in "s2", "s5", "s6":
        frames[client].weight *= 1000
    with pytest.raises(InputError, match=r"at s2, \S+ at s5, \S+ at s6, but"):
        survey(tmp_path, frames)


def test_a_late_site_and_a_test_file_are_compared_too(tmp_path):
    frames = clinics(3)
    frames["s0"].assign(weight=frames["s0"].weight * 1000).to_csv(late := tmp_path / "late.csv", index=False)
    task, _, agreement = survey(tmp_path, frames, test_file=late)
    for load in task.build(agreement).test_data, lambda: task.build(agreement).client_data("late"):
        with pytest.raises(InputError, match=r"late\.csv, column 'weight' is far from"):
            load()
    task, _, agreement = survey(tmp_path, frames, accept_outliers=["weight"])
    assert len(task.build(agreement).client_data("late")) == 40


def test_sites_that_differ_as_real_ones_do_are_accepted(tmp_path):
    frames = clinics(6)
    for number, frame in enumerate(frames.values()):
        frame["beds"] = 10**number
        frame["seen"] = pd.date_range(f"{2000 + number**2}-01-01", periods=40)
        frame["female"] = 1 if number == 0 else np.arange(40) % 8 == 0
    frames["s0"].weight /= 3  # A children's hospital.
    frames["s1"].cost = 0  # Not recorded.
    assert len(survey(tmp_path, frames)[2]["features"]) == 6


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
@pytest.mark.parametrize("count", [2, 3, 10])
def test_sites_that_are_sorted_by_the_target_are_accepted(tmp_path, name, count):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame.sort_values("target")
    parts = np.array_split(np.arange(len(frame)), count)
    frames = {f"s{number}": frame.iloc[rows] for number, rows in enumerate(parts)}
    classes = None if name == "diabetes" else frame.target.unique().tolist()
    assert survey(tmp_path, frames, target="target", classes=classes)[2]["sites"] == sorted(frames)
