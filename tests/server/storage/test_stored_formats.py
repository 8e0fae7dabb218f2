"""Run directories that earlier releases wrote. A new format adds a folder, and never changes an old one."""

import shutil
from pathlib import Path

import pytest

import fedtide
from fedtide.report import write_report

STORED = sorted((Path(__file__).parent / "stored").glob("format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_is_reported_on_and_resumed(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert write_report([run]).exists()
    resumed = fedtide.simulate(run, overrides={"rounds": 12}, resume=True)
    whole = fedtide.simulate(stored, overrides={"rounds": 12}, out=tmp_path / "whole")
    # Not the same bits, for the stored rounds ran on another machine.
    assert resumed.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-4)
    assert resumed.metrics["averaged_loss"] == pytest.approx(whole.metrics["averaged_loss"], rel=1e-4)
