from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedtide_proto.messages.probe import ProbeMetrics, Reading, Sketches
from fedtide_server.jobs.probe_estimates import RoundWeights, Sample


def sample(gradients, clients, target, local=None):
    local = gradients if local is None else local
    readings = {
        n: Reading(
            Sketches(*map(torch.tensor, (gradients[n], local[n], gradients[n]))), ProbeMetrics(0, 0, 0, 1, 0)
        )
        for n in clients
    }
    return Sample(readings, target)


def drawn_rounds(random, clients, count):
    return [
        RoundWeights(random.choice(clients, 2, replace=False), random.uniform(0, 1, 2)) for _ in range(count)
    ]


def true_delta(gradients, target, rounds, period):
    weights = np.array([np.bincount(clients, q, len(target)) for clients, q, _ in rounds])
    windows = weights[len(rounds) % period :].reshape(-1, period, len(target)).mean(1)
    return np.mean(((windows @ (gradients - target @ gradients)) ** 2).sum(1))


@given(st.integers(0, 2**32), st.integers(2, 8), st.integers(1, 7))
def test_a_probe_of_everybody_is_exact_for_any_target(seed, clients, period):
    random = np.random.default_rng(seed)
    gradients, target = 100 + random.normal(size=(clients, 3)), random.dirichlet(np.ones(clients))
    rounds, mean = drawn_rounds(random, clients, 7), target @ gradients
    whole = sample(gradients, range(clients), target)
    assert whole.constants()["zeta_squared"] == pytest.approx(target @ ((gradients - mean) ** 2).sum(1))
    assert whole.constants()["gradient_squared"] == pytest.approx(mean @ mean)
    assert whole.participation(rounds, period) == pytest.approx(
        (true_delta(gradients, target, rounds, period), 0)
    )


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_mean_over_all_samples_of_clients_is_the_rosters_value(size):
    gradients, target = np.random.default_rng(0).normal(size=(7, 3)), np.full(7, 1 / 7)
    found = [sample(gradients, chosen, target).constants() for chosen in combinations(range(7), size)]
    assert np.mean([f["zeta_squared"] for f in found]) == pytest.approx(gradients.var(0).sum())
    assert np.mean([f["gradient_squared"] for f in found]) == pytest.approx((gradients.mean(0) ** 2).sum())


def test_a_sample_gives_the_participation_error_of_a_cycle_and_its_standard_error():
    random, target = np.random.default_rng(0), np.full(100, 0.01)
    gradients = np.repeat(random.normal(size=(5, 20)), 20, 0) + random.normal(size=(100, 20))
    rounds = [
        RoundWeights(20 * (t // 4 % 5) + random.choice(20, 5, False), np.full(5, 0.2)) for t in range(40)
    ]
    found = np.array(
        [
            sample(gradients, random.choice(100, 30, False), target).participation(rounds, 4)
            for _ in range(200)
        ]
    )
    truth = true_delta(gradients, target, rounds, 4)
    assert found[:, 0].mean() == pytest.approx(truth, rel=0.03)
    assert np.sqrt(np.mean(found[:, 1] ** 2)) == pytest.approx(found[:, 0].std(), rel=0.25)


def test_local_steps_that_only_change_the_pace_are_no_drift():
    gradients, target = np.random.default_rng(0).normal(size=(4, 3)), np.full(4, 0.25)
    assert sample(gradients, range(4), target, 0.3 * gradients).constants()["drift_squared"] == pytest.approx(
        0
    )
    # Two clients whose gradients cancel, and whose local steps, of the same total length, do not.
    bent = sample(np.array([[5.0], [-5.0]]), range(2), np.full(2, 0.5), np.array([[7.0], [-1.0]]))
    assert bent.constants()["drift_squared"] == pytest.approx(3**2)
