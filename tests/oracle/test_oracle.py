"""On experiments drawn at random, the model is at the optimum or the run says that it is not.

FEDTIDE_ORACLE_DRAWS=2000 runs that many draws, and FEDTIDE_ORACLE_SEED is the seed of the first.
"""

import os
from collections import Counter

import pytest

from support.oracle import outcome
from support.oracle_draws import drawn

FIRST = int(os.environ.get("FEDTIDE_ORACLE_SEED", 0))
DRAWS = int(os.environ.get("FEDTIDE_ORACLE_DRAWS", 25))
BATCH = 100
MOST_WITHOUT_CAUSE = 0.05
MOST_ADMITTED_MISSES = 0.02
"""Of runs that are wrong and say so, though nothing that was drawn excuses them."""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("first", range(FIRST, FIRST + DRAWS, BATCH))
def test_a_run_is_right_or_is_incomplete_for_a_cause(first, tmp_path_factory):
    seeds = range(first, min(first + BATCH, FIRST + DRAWS))
    outcomes = {seed: outcome(drawn(seed), tmp_path_factory.mktemp("draw")) for seed in seeds}
    faults = {seed: found.fault for seed, found in outcomes.items() if found and found.fault}
    counts = Counter(faults.values())
    assert not counts["complete and wrong"], faults
    assert counts["wrong without cause"] <= MOST_ADMITTED_MISSES * len(seeds), faults
    assert len(faults) <= MOST_WITHOUT_CAUSE * len(seeds), faults


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(20148, id="stale updates in the warm-up"),
        pytest.param(21958, id="half leave before they are drawn"),
        pytest.param(21126, id="DP-SGD in sums on long shifts"),
        pytest.param(30227, id="a shift leaves under the defence"),
    ],
)
def test_a_rare_draw_is_not_complete_and_wrong(seed, tmp_path):
    assert outcome(drawn(seed), tmp_path).fault is None


def test_the_oracle_catches_a_method_that_follows_whoever_is_online(tmp_path):
    draw = drawn(0)
    draw.keys = {key: value for key, value in draw.keys.items() if not key.startswith("availability")}
    draw.keys |= {"strategy.name": "fedavg", "availability.leave": {f"0-{draw.count // 2}": 5}}
    draw.trace = None
    assert outcome(draw, tmp_path).fault == "complete and wrong"
