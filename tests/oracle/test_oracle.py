"""On experiments drawn at random, the model is at the optimum or the run says that it is not.

FEDTIDE_ORACLE_DRAWS=2000 runs that many draws, and FEDTIDE_ORACLE_SEED is the seed of the first.
"""

import os

import pytest

from support.oracle import outcome
from support.oracle_draws import drawn

FIRST = int(os.environ.get("FEDTIDE_ORACLE_SEED", 0))
DRAWS = int(os.environ.get("FEDTIDE_ORACLE_DRAWS", 40))
BATCH = 100
MOST_FALSE_ALARMS = 0.05


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("first", range(FIRST, FIRST + DRAWS, BATCH))
def test_a_run_is_right_or_is_incomplete_for_a_cause(first, tmp_path_factory):
    seeds = range(first, min(first + BATCH, FIRST + DRAWS))
    outcomes = {seed: outcome(drawn(seed), tmp_path_factory.mktemp("draw")) for seed in seeds}
    faults = {seed: found.fault for seed, found in outcomes.items() if found and found.fault}
    false_alarms = [seed for seed, fault in faults.items() if fault == "incomplete without cause"]
    assert faults.keys() == set(false_alarms), faults
    assert len(false_alarms) <= MOST_FALSE_ALARMS * len(seeds)


def test_the_oracle_catches_a_method_that_follows_whoever_is_online(tmp_path):
    draw = drawn(0)
    draw.keys = {key: value for key, value in draw.keys.items() if not key.startswith("availability")}
    draw.keys |= {"strategy.name": "fedavg", "availability.leave": {f"0-{draw.count // 2}": 5}}
    draw.trace = None
    assert outcome(draw, tmp_path).fault == "complete and wrong"
