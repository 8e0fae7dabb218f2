import runpy
from pathlib import Path

import numpy as np
import pytest

import fedtide
from support import bowls
from support.processes import ledger

STAGES = Path(__file__).parents[2] / "examples/own_stages/stages.py"
EXPERIMENT = bowls.experiment([[0.0], [1.0], [2.0]], 6, clients={"per_round": 1})


def test_the_stages_work_from_python_or_a_file_and_their_state_survives_a_resume(tmp_path):
    stages = runpy.run_path(str(STAGES))
    own = {"selection": stages["RarestFirst"](), "weighting": stages["RecentRate"]()}
    lines = ledger(fedtide.simulate(EXPERIMENT, out=tmp_path / "objects", **own).directory)
    assert sorted(line["asked"][0] for line in lines[:3]) == ["0", "1", "2"]
    assert list(lines[2]["weights"].values()) == pytest.approx([1 / 3 / 0.99**2])

    named = {f"strategy.{slot}": f"{STAGES}:{type(stage).__name__}" for slot, stage in own.items()}
    fedtide.simulate(EXPERIMENT, overrides=named | {"rounds": 2}, out=tmp_path / "named")
    resumed = fedtide.simulate(EXPERIMENT, overrides=named, out=tmp_path / "named", resume=True)
    assert [line["weights"] for line in ledger(resumed.directory)] == [line["weights"] for line in lines]


def test_a_selection_that_breaks_the_rules_is_refused(tmp_path):
    class Greedy(fedtide.Selection):
        def select(self, state, round):
            return np.flatnonzero(round.reachable)

    with pytest.raises(fedtide.InputError, match=r"Greedy.*at most 1 different"):
        fedtide.simulate(EXPERIMENT, selection=Greedy(), out=tmp_path)
