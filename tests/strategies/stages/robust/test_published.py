import statistics

import numpy as np
import pytest

from support.quadratics import algorithm, named, update, weights


def committed(name, rows, **keys):
    """Each row is a reply's update and its float buffers."""
    rule = algorithm(named(name, **keys), 12, 12)
    state = rule.init(weights(np.zeros(3), np.zeros(3), [7]))
    plan = rule.plan(state, np.arange(12) < len(rows), np.arange(1, 13) / 78)
    return rule.commit(state, plan, {n: update(row, row, [9 if n else 10**9]) for n, row in enumerate(rows)})


def trimmed_mean(rows, cut):
    return [statistics.mean(sorted(column)[cut : len(column) - cut]) for column in rows.T]


def krum(rows, attackers):
    def score(n):
        distances = sorted(((rows[n] - other) ** 2).sum() for other in np.delete(rows, n, 0))
        return sum(distances[: len(rows) - attackers - 2])

    return rows[min(range(len(rows)), key=score)]


@pytest.mark.parametrize(
    ("replies", "trimmed", "krums"), [(1, 0, 0), (4, 1, 0), (6, 2, 1), (7, 3, 2), (12, 3, 3)]
)
def test_each_rule_is_as_published_with_the_largest_f_that_the_round_bears(replies, trimmed, krums):
    for seed in range(5):
        rows = np.random.default_rng(seed).standard_t(2, (replies, 3))
        expected = {
            "median": [statistics.median(column) for column in rows.T],
            "trimmed-mean": trimmed_mean(rows, trimmed),
            "krum": krum(rows, krums),
        }
        for name, row in expected.items():
            result = committed(name, rows, attackers=3)
            np.testing.assert_allclose(result.state.model.parameters, row)
            np.testing.assert_allclose(
                result.state.model.float_buffers, expected["trimmed-mean"] if name == "krum" else row
            )
            assert result.weights == dict.fromkeys(range(replies), 1 / replies)


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum"])
def test_one_huge_reply_moves_neither_the_model_nor_its_counters(name):
    model = committed(name, np.array([[1e150] * 3, *[[1.0, 2, 3]] * 4])).state.model
    assert (model.parameters.tolist(), model.int_buffers.tolist()) == ([1, 2, 3], [9])
