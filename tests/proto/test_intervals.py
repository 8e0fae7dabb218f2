import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_auc_score

from fedtide_proto import intervals
from fedtide_proto.score_counts import ScoreCounts, exact_auc

ROWS = st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=60)


def coverage(found, true):
    return np.mean([low <= true <= high for low, high in found])


@pytest.mark.parametrize("count", [25, 50])
def test_a_skewed_mean_is_covered_95_times_in_100(count):
    samples = np.random.default_rng(0).normal(size=(1500, count)) ** 2
    assert 0.93 < coverage((intervals.of_mean(own, np.ones(count)) for own in samples), 1) < 0.98


def test_an_auc_is_covered_95_times_in_100():
    positive = np.arange(40) < 12
    samples = np.random.default_rng(0).normal(size=(600, 40)) + 1.5 * positive
    found = (intervals.of_auc(exact_auc(own, positive), 12, 28) for own in samples)
    assert 0.93 < coverage(found, norm.cdf(1.5 / 2**0.5)) < 0.98


@pytest.mark.parametrize("successes", [0, 7, 20])
def test_a_share_has_wilsons_interval(successes):
    expected = binomtest(successes, 20).proportion_ci(method="wilson")
    assert intervals.of_share(successes / 20, 20) == pytest.approx(tuple(expected), abs=1e-6)


@given(ROWS, st.integers(1, 8))
def test_bins_hold_every_row_or_none_and_never_a_few(rows, least):
    scores, positive = map(np.array, zip(*rows, strict=True))
    bins = ScoreCounts.of(scores, positive, np.arange(len(rows)), 0.5, least).bins
    assert bins.sum(0).tolist() == ([(~positive).sum(), positive.sum()] if len(rows) >= least else [0, 0])
    assert all(size == 0 or size >= least for size in bins.sum(1))


@given(ROWS.filter(lambda rows: len({label for _, label in rows}) == 2))
def test_the_auc_is_scikit_learns(rows):
    scores, positive = map(np.array, zip(*rows, strict=True))
    assert exact_auc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))


def test_calibration_shows_scores_that_are_too_high():
    draw = np.random.default_rng(0)
    scores = draw.uniform(0.22, 1, 5000)
    counts = ScoreCounts.of(scores, draw.random(5000) < scores - 0.2, np.arange(5000), 0.5, 5)
    assert counts.metrics()["calibration_error"][0] == pytest.approx(0.2, abs=0.02)
    assert [point["score"] - point["rate"] for point in counts.calibration()] == pytest.approx(
        [0.2] * 8, abs=0.06
    )
