"""The accountant and the noise, against published values, dp-accounting and plain matrices."""

import itertools

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, get_epsilon_gaussian
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from fedtide_proto import secret_randomness
from fedtide_strategies.privacy import noise as blt
from fedtide_strategies.privacy.accounting import Mechanism, epsilon_of, mu_of
from fedtide_strategies.privacy.noise import CorrelatedNoise, TurnBounds, fit

GOOGLES = CorrelatedNoise(
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)
LIMITS = st.builds(TurnBounds, st.integers(1, 11), st.integers(1, 12), st.integers(1, 5))


def matrix(noise, rounds):
    pairs = list(zip(noise.decays, noise.scales, strict=True))
    column = [1.0] + [sum(scale * decay**t for decay, scale in pairs) for t in range(rounds - 1)]
    return np.tril(linalg.toeplitz(column))


@pytest.mark.parametrize(("epsilon", "mu"), [(1, 0.268051), (4, 0.924931), (8, 1.666031)])
def test_epsilon_and_mu_have_the_known_values(epsilon, mu):
    assert mu_of(epsilon, 1e-5) == pytest.approx(mu, abs=1e-6)
    assert epsilon_of(mu, 1e-5) == pytest.approx(epsilon, abs=1e-5)


def test_the_sensitivity_is_the_one_that_google_publishes():
    assert GOOGLES.sensitivities(TurnBounds(100, 50, 2))[-1] ** 2 / 2 == pytest.approx(3.17226586, abs=1e-8)


def test_the_fit_reaches_the_known_errors():
    limits = TurnBounds(2052, 342, 6)
    assert CorrelatedNoise().error(limits) == pytest.approx(111.0, abs=0.05)
    assert blt._fit(1, limits).error(limits) == pytest.approx(11.57, abs=0.005)
    assert fit(limits).error(limits) == pytest.approx(10.81, abs=0.005)
    assert len(fit(limits).decays) == 2


def test_clients_that_may_take_every_turn_get_independent_noise():
    assert fit(TurnBounds(200, 1, 200)) == CorrelatedNoise()


@given(st.floats(0.01, 200), st.floats(1e-12, 0.01))
def test_a_calibrated_run_spends_its_budget_and_no_more_by_dp_accounting(epsilon, delta):
    limits = TurnBounds(30, 7, 3)
    mechanism = Mechanism.calibrated(limits, epsilon, delta)
    worst = matrix(mechanism.noise, 30)[:, [0, 7, 14]].sum(1)
    for rounds in 1, 8, 30:
        theirs = get_epsilon_gaussian(mechanism.deviation / np.linalg.norm(worst[:rounds]), delta)
        assert mechanism.epsilon_after(rounds, delta) == pytest.approx(theirs, rel=1e-6, abs=1e-9)
    assert epsilon * 0.9999 < mechanism.epsilon_after(30, delta) <= epsilon
    assert Mechanism.from_json(mechanism.to_json()) == mechanism


def test_independent_noise_agrees_with_composing_each_turn_in_dp_accounting():
    mechanism = Mechanism(TurnBounds(50, 1, 12), CorrelatedNoise(), deviation=4.0)
    theirs = PLDAccountant(value_discretization_interval=1e-3).compose(GaussianDpEvent(4.0), 12)
    assert mechanism.epsilon_after(50, 1e-5) == pytest.approx(theirs.get_epsilon(1e-5), abs=1e-3)


@given(LIMITS)
def test_no_pattern_of_turns_exceeds_the_sensitivity_and_one_reaches_it(limits):
    for noise in fit(limits), GOOGLES:
        patterns = [
            list(turns)
            for count in range(1, limits.turns + 1)
            for turns in itertools.combinations(range(limits.rounds), count)
            if all(np.diff(turns) >= limits.separation)
        ]
        whole = matrix(noise, limits.rounds)
        columns = np.array([whole[:, turns].sum(1) for turns in patterns])
        assert noise.sensitivities(limits) == pytest.approx(np.sqrt((columns**2).cumsum(1)).max(0))


@pytest.mark.parametrize("noise", [CorrelatedNoise((0.9,), (-0.1,)), CorrelatedNoise((0.9, 0.5), (0.6, 0.6))])
def test_noise_whose_worst_case_is_not_known_is_refused(noise):
    with pytest.raises(ValueError, match="not known"):
        noise.sensitivities(TurnBounds(5, 1, 2))


@pytest.mark.parametrize("noise", [CorrelatedNoise(), GOOGLES])
def test_the_buffers_apply_the_inverse_of_the_matrix(noise):
    fresh, buffers, released = torch.eye(20, dtype=torch.float64), [], []
    for row in fresh:
        value, buffers = noise.step(buffers, row)
        released.append(value.numpy())
    inverse = np.linalg.inv(matrix(noise, 20))
    np.testing.assert_allclose(released, inverse, atol=1e-12)
    mechanism = Mechanism(TurnBounds(20, 5, 2), noise, deviation=3.0)
    assert mechanism.noise_in_model(mechanism.limits.rounds, {1: 1}) == pytest.approx(
        3 * np.linalg.norm(inverse.sum(0))
    )


def test_secret_noise_is_normal_and_no_seed_repeats_it():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(secret_randomness.normal(100_000, 2.5).numpy())
    assert stats.kstest(draws[0], stats.norm(0, 2.5).cdf).pvalue > 1e-9
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.02


def test_secret_noise_cannot_be_traced_back_to_the_bits_of_one_draw():
    """The known test inverts the distribution function, and looks for the grid of the uniform draws."""

    def on_grid(noise):
        places = torch.special.ndtr(noise[noise < -3]) * 2**52 - 0.5
        return ((places - places.round()).abs() < 0.05).double().mean()

    assert on_grid(torch.special.ndtri(secret_randomness.uniform(200_000))) > 0.9
    assert on_grid(secret_randomness.normal(200_000, 1.0)) < 0.3


@pytest.mark.parametrize("noise", [CorrelatedNoise(), GOOGLES])
def test_the_noise_in_the_model_follows_each_rounds_divisor(noise):
    divisors = np.r_[[4.0] * 6, [20.0] * 3, [7.0] * 6]
    expected = 3 * np.linalg.norm(1 / divisors @ np.linalg.inv(matrix(noise, 15)))
    mechanism = Mechanism(TurnBounds(20, 5, 2), noise, deviation=3.0)
    assert mechanism.noise_in_model(15, {1: 4.0, 7: 20.0, 10: 7.0}) == pytest.approx(expected)
