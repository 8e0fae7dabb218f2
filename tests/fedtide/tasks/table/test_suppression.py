"""A small count is hidden if another table, in which it differs, makes the site send the very same things."""

import json
from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.tasks.table.suppression import Minimum, safe_parts, suppress
from support.tables import described, sent


def told(counts, least=5):
    ends = np.cumsum([0, *counts.values()])
    cells = {key: np.arange(*ends[at : at + 2]) for at, key in enumerate(counts)}
    shown, others, merged = suppress(cells, Minimum(least))
    return tuple((key, len(rows)) for key, rows in shown.items()), len(others), tuple(merged)


@pytest.mark.parametrize(("common", "rare"), [("a", "r"), ("ab", "r"), ("ab", None), ("abc", "r")])
def test_whoever_knows_the_rule_still_cannot_tell_a_rare_count(common, rare):
    possible, largest = defaultdict(set), 11
    for *sizes, few in product(*[range(1, largest + 12)] * len(common), range(1, 5)):
        possible[told(dict(zip(common, sizes, strict=True)) | {rare: few})].add(few)
    for sizes in product(range(1, largest), repeat=len(common)):
        for few in 1, 4:
            seen = told(dict(zip(common, sizes, strict=True)) | {rare: few})
            # A site of two to four rows tells nothing at all.
            assert len(possible[seen]) > 1 or sum(sizes) + few < 5, (sizes, few)


def test_only_as_much_is_hidden_as_the_rare_cells_need():
    assert told({"a": 60, "b": 40}) == ((("a", 60), ("b", 40)), 0, ())
    assert told({"a": 60, "b": 40, "c": 2}) == ((("a", 60),), 42, ("b",))
    assert told({"a": 60, "b": 40, "c": 2, "d": 3}) == ((("a", 60), ("b", 40)), 5, ())
    assert told({None: 7, "a": 60, "c": 2}) == (((None, 7),), 62, ("a",))
    assert told({None: 60, "c": 2}) == ((), 62, (None,))


def test_a_part_is_hidden_if_the_rest_would_be_too_small():
    parts = {"large": np.arange(50), "middle": np.arange(9), "small": np.arange(2)}
    assert safe_parts(parts, np.arange(0), lambda rows: not 0 < len(rows) < 5) == {"large"}


def column_of(counts):
    return [value for value, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("rare", "common"),
    [("rare", ["a", "b"]), (None, ["a", "b"]), (7, [0, 1]), (None, [0, 1]), ("unknown", ["yes", "no"])],
)
def test_nothing_that_a_site_sends_depends_on_a_rare_count(tmp_path, rare, common):
    def everything(few):
        x = column_of({common[0]: 40, rare: few, common[1]: 20 - few})
        frame = pd.DataFrame({"x": x, "dose": np.arange(60) / 7, "y": [0, 1] * 30})
        return json.dumps(sent(tmp_path, frame, holdout=0))

    assert len({everything(few) for few in (1, 2, 3, 4)}) == 1
    assert "rare" not in everything(4)


def test_nothing_that_a_site_sends_depends_on_a_rare_labels_count(tmp_path):
    frames = [pd.DataFrame({"x": ["a", "b"] * 20, "y": column_of({1: few, 0: 40 - few})}) for few in (1, 4)]
    first, second = (sent(tmp_path, frame, holdout=0) for frame in frames)
    assert first == second


def test_nothing_that_a_site_sends_depends_on_a_small_cell_under_one_label(tmp_path):
    def everything(few):
        y = column_of({"ill": few, "well": 20 - few}) + column_of({"ill": 20 - few, "well": 10 + few})
        x = column_of({1: 20, 2: 30, 3: 40})
        return sent(tmp_path, pd.DataFrame({"x": x, "y": y + ["ill", "well"] * 20}), holdout=0)

    assert everything(1) == everything(4)
    assert everything(1)["description"]["by_target"]["ill"]["columns"]["x"]["counts"] == {"3": 20}


@pytest.mark.parametrize("rows", [40, 300])
def test_the_means_of_whole_numbers_do_not_show_how_many_are_missing(tmp_path, rows):
    age = np.random.default_rng(0).integers(20, 90, rows).astype(float)
    y = np.arange(rows) % 2
    age[:3] = np.nan
    summary = sent(tmp_path, pd.DataFrame({"age": age + 10 * y, "ward": "east", "y": y}), holdout=0)
    whole = summary["description"]["columns"]["age"]
    parts = [own["columns"]["age"] for own in summary["description"]["by_target"].values()]
    assert [own["missing"] for own in (whole, *parts)] == [None] * 3
    assert whole["histogram"]["counts"][0] is None
    assert summary["columns"][0]["moments"]["count"] == rows
    assert whole["mean"] == pytest.approx(np.nanmean(age + 10 * y), abs=2.5 / rows)
    # For each number of gaps, some whole sum gives the same mean.
    step = 0.05 if rows == 40 else 0.01
    for count in range(rows - 4, rows):
        assert abs(round(whole["mean"] * count) / count - whole["mean"]) <= step / 2
    assert whole["mean"] == summary["columns"][0]["moments"]["mean"] == pytest.approx(round(whole["mean"], 2))


def test_the_summary_and_the_description_do_not_differ_by_a_single_held_out_value(tmp_path):
    frame = pd.DataFrame(
        {"rarely": [1.5, 7.25, 3.1, 9.9, 4.2, 8.8, 6.4, 2.7] + [None] * 52, "y": [0, 1] * 30}
    )
    summary = sent(tmp_path, frame.assign(dose=np.arange(60) / 7), holdout=0.2)
    rarely, dose = (own["moments"]["mean"] for own in summary["columns"])
    assert rarely == pytest.approx(frame.rarely.mean(), abs=0.1)
    assert dose != pytest.approx(summary["description"]["columns"]["dose"]["mean"])


@given(st.integers(0, 2**32), st.integers(5, 120), st.sampled_from([3, 5, 10]))
def test_no_count_and_no_remainder_is_small(tmp_path_factory, seed, rows, least):
    draw = np.random.default_rng(seed)

    def skewed(values):
        return draw.choice(np.array(values, object), rows, p=draw.dirichlet(np.full(len(values), 0.5)))

    age = np.where(skewed([0, 1]) == 1, np.nan, draw.integers(0, 99, rows))
    frame = pd.DataFrame({"age": age, "code": skewed([1, 2, 3, None]), "ward": skewed([*"abcd", None])})
    frame = frame.assign(y=skewed(["ill", "well", "unsure"]), dose=draw.normal(size=rows))
    options = {"min_rows": least, "classes": ["ill", "well", "unsure"]}
    site = described(tmp_path_factory.getbasetemp(), {"a": frame}, **options)["a"]
    if site["rows"] is None:
        assert rows < least
        return
    numbers = [rows - sum(part["rows"] for part in site["by_target"].values())]
    for part in site, *site["by_target"].values():
        for name, own in part["columns"].items():
            counts = [*own.get("counts", {}).values(), *own.get("histogram", {}).get("counts", ())]
            known = [count for count in (own["missing"], *counts) if count is not None]
            numbers += [*known, part["rows"] - sum(known)]
            for code, count in own.get("counts", {}).items() if part is not site else ():
                by_label = (each["columns"][name]["counts"][code] for each in site["by_target"].values())
                numbers += [count, site["columns"][name]["counts"][code] - sum(by_label)]
    assert not [number for number in numbers if 0 < number < least]


def test_one_persons_many_rows_count_as_one(tmp_path):
    frame = pd.DataFrame({"who": np.arange(120) // 6, "ward": ["secret"] * 12 + ["east"] * 108})
    frame = frame.assign(y=[0, 1] * 60, level=np.r_[np.arange(12) + 0.123, [np.nan] * 108])
    assert "secret" in json.dumps(sent(tmp_path, frame))
    summary = sent(tmp_path, frame, group_column="who")
    assert "secret" not in json.dumps(summary)
    assert summary["description"]["columns"]["level"]["mean"] is summary["columns"][1]["moments"] is None
