import shutil
from pathlib import Path

import pytest

import fedtide

EXAMPLE = Path(__file__).parents[2] / "examples/own_method"


def test_it_is_named_in_the_file_and_resumes_with_its_state_after_a_move(tmp_path):
    whole = fedtide.simulate(EXAMPLE, overrides={"rounds": 12}, out=tmp_path / "whole")
    fedtide.simulate(EXAMPLE, overrides={"rounds": 5}, out=tmp_path / "run")
    moved = shutil.copytree(EXAMPLE, tmp_path / "moved")
    resumed = fedtide.simulate(moved, overrides={"rounds": 12}, out=tmp_path / "run", resume=True)
    assert resumed.metrics == whole.metrics


def test_it_is_compared_with_its_keys_on_a_grid(tmp_path):
    names, grid = ["mifa", "method.py:nesterov_mifa"], {"strategy.momentum": [0.0, 0.5]}
    rows = fedtide.compare(EXAMPLE, names, grid=grid, overrides={"rounds": 20}, out=tmp_path, jobs=1).rows
    mifa, without, with_momentum = (row["loss"] for row in rows)
    assert without == pytest.approx(mifa)
    assert with_momentum < mifa
