"""Turn limits and the noisy mean, and an audit that tries to tell whether one client took part."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import linalg, stats

from fedtide_proto.errors import InputError
from fedtide_strategies.privacy.accounting import Mechanism, epsilon_of
from fedtide_strategies.privacy.adaptive_clip import COUNT_SHARE, AdaptiveNoisyMean
from fedtide_strategies.privacy.noise import CorrelatedNoise, TurnBounds
from fedtide_strategies.privacy.recipes import CycleFilter
from fedtide_strategies.privacy.stages import NoisyMean, TurnLimits
from fedtide_strategies.recipes import Recipe
from support.quadratics import algorithm, update, weights


def private(mechanism, clients, cohort, clip=1.0, kind=NoisyMean):
    recipe = Recipe(turns=TurnLimits(mechanism.limits), noise=kind(mechanism, clip, cohort))
    return algorithm(recipe, clients, cohort)


def noiseless(rounds=5, separation=1, turns=5):
    return Mechanism(TurnBounds(rounds, separation, turns), CorrelatedNoise(), 0.0)


def play(method, state, deltas, target=None):
    everybody = np.ones(method.clients, bool)
    plan = method.plan(state, everybody, everybody / method.clients if target is None else np.array(target))
    return method.commit(state, plan, {n: deltas[n] for n in plan.asked.tolist() if n in deltas})


def test_updates_are_clipped_and_divided_by_the_cohort_however_few_reply():
    method = private(noiseless(), 4, 4)
    deltas = {
        0: update([30, 40], [9.0], [9]),
        1: update([0.1, 0], [9.0], [9]),
        2: update([np.inf, 1], [9.0], [9]),
    }
    model = play(method, method.init(weights([0, 0], [1.0], [2])), deltas).state.model
    assert model.parameters.tolist() == pytest.approx([0.7 / 4, 0.8 / 4])
    assert (model.float_buffers.tolist(), model.int_buffers.tolist()) == ([1.0], [2])


def test_an_uneven_target_is_followed_with_no_weight_above_one():
    method = private(noiseless(), 2, 2)
    result = play(method, method.init(weights([0, 0])), {0: update([5, 0]), 1: update([0, 5])}, [0.8, 0.2])
    assert result.state.model.parameters.tolist() == pytest.approx([0.8, 0.2])


def test_a_round_with_no_replies_still_releases_its_noise():
    method = private(replace(noiseless(), deviation=3.0), 2, 2, clip=0.5)
    model = play(method, method.init(weights(np.zeros(20_000))), {}).state.model
    assert model.parameters.std() == pytest.approx(3 * 0.5 / 2, rel=0.04)


def test_a_forgotten_client_does_not_get_its_turns_back():
    method = private(noiseless(turns=1), 2, 2)
    state = play(method, method.init(weights([0])), {0: update([1])}).state
    assert play(method, method.forget(state, 0), {}).plan.asked.tolist() == [1]


@pytest.mark.parametrize("limits", [{"turns": 1}, {"separation": 2}, {"rounds": 1}])
def test_the_noisy_mean_releases_nothing_beyond_the_limits_whoever_was_asked(limits):
    method = algorithm(Recipe(noise=NoisyMean(noiseless(**limits), 1.0, 1)), 1, 1)
    state = play(method, method.init(weights([0])), {0: update([1])}).state
    with pytest.raises(InputError, match="limits on turns"):
        play(method, state, {0: update([1])})


def test_the_secret_buffers_go_with_the_last_round():
    method = private(Mechanism(TurnBounds(2, 1, 1), CorrelatedNoise((0.9,), (0.5,)), 1.0), 1, 1)
    first = play(method, method.init(weights([0])), {}).state
    assert first.stages["noise"]
    assert not play(method, first, {}).state.stages["noise"]


def whitening(noise, rounds):
    pairs = list(zip(noise.decays, noise.scales, strict=True))
    column = [1.0] + [sum(scale * decay**t for decay, scale in pairs) for t in range(rounds - 1)]
    return np.tril(linalg.toeplitz(column))


def epsilon_bound(says_planted, runs=700, confidence=1 - 1e-6):
    """A lower bound on ε, as a test's two error rates bound μ (Nasr et al., 2023, arXiv 2302.07956)."""
    errors = sum(says_planted(0) for _ in range(runs)), sum(not says_planted(1e6) for _ in range(runs))
    mu = -sum(stats.norm.ppf(stats.beta.ppf(confidence, wrong + 1, runs - wrong)) for wrong in errors)
    return epsilon_of(max(0.0, mu), 1e-5)


def audited_epsilon(mechanism):
    """By the best test of a client that is always online and sends huge updates."""
    method, (rounds, separation, turns) = private(mechanism, 2, 2), mechanism.limits
    whiten = whitening(mechanism.noise, rounds)
    signal = whiten[:, : separation * turns : separation].sum(1)

    def says_planted(planted):
        state, path = method.init(weights([0, 0])), [0.0]
        for _ in range(rounds):
            state = play(method, state, {0: update([planted, 0]), 1: update([0, 1])}).state
            path.append(state.model.parameters[0].item())
        return signal @ whiten @ (2 * np.diff(path)) > signal @ signal / 2

    return epsilon_bound(says_planted)


def test_an_audit_finds_less_than_the_stated_epsilon_and_more_once_the_noise_is_halved():
    mechanism = Mechanism.calibrated(TurnBounds(5, 2, 2), epsilon=5, delta=1e-5)
    assert mechanism.noise.decays
    assert 0.5 < audited_epsilon(mechanism) < 5
    assert audited_epsilon(replace(mechanism, deviation=mechanism.deviation / 2)) > 5


@pytest.mark.parametrize("median", [1e-3, 0.3, 50])
def test_the_adaptive_clip_finds_the_median_norm(median):
    method = private(noiseless(100, 1, 100), 21, 21, 0.1, AdaptiveNoisyMean)
    state = method.init(weights([0]))
    for _ in range(60):
        state = play(method, state, {n: update([median * 1.2 ** (n - 10)]) for n in range(21)}).state
    assert state.stages["noise"]["clip"] == pytest.approx(median, rel=0.2)


def adaptive_path(mechanism, planted):
    """What each round adds to the model and to the count, as an observer of the clip norms can work out."""
    method = private(mechanism, 2, 2, 0.1, AdaptiveNoisyMean)
    state, seen = method.init(weights([0])), []
    noise = mechanism.deviation / COUNT_SHARE**0.5 / 2
    for number in range(1, mechanism.limits.rounds):
        result = play(method, state, {0: update([planted]), 1: update([0])})
        before, after = state.stages["noise"].get("clip", 0.1), result.state.stages["noise"]["clip"]
        step = (result.state.model.parameters - state.model.parameters).item()
        rate = 1 / (1 + number / 10) / max(1, noise / 0.25)
        count = 2 * np.log(after / before) / rate + len(result.weights) / 2
        seen.append([2 * step / before * (1 - COUNT_SHARE) ** 0.5, count * COUNT_SHARE**0.5])
        state = result.state
    return np.array(seen)


def test_under_the_adaptive_clip_a_client_adds_a_vector_of_norm_one_to_the_model_and_the_count_together():
    assert np.linalg.norm(adaptive_path(noiseless(), 1e6), axis=1) == pytest.approx(1)
    assert adaptive_path(noiseless(), 0) == pytest.approx(0, abs=1e-8)


def test_an_audit_of_the_model_and_the_clip_norms_finds_less_than_the_stated_epsilon():
    mechanism = Mechanism.calibrated(TurnBounds(3, 2, 2), epsilon=5, delta=1e-5)
    direction = np.sqrt([1 - COUNT_SHARE, COUNT_SHARE])
    # The last round leaves no clip norm, so the run gets a fourth, in which nobody can take part.
    mechanism = replace(mechanism, limits=TurnBounds(4, 2, 2))
    signal = (whiten := whitening(mechanism.noise, 3))[:, ::2].sum(1)

    def audit(mechanism):
        return epsilon_bound(
            lambda planted: (
                signal @ whiten @ adaptive_path(mechanism, planted) @ direction > signal @ signal / 2
            )
        )

    assert 0.5 < audit(mechanism) < 5
    assert audit(replace(mechanism, deviation=mechanism.deviation / 2)) > 5


def filtered(directions, cycle):
    stage, state, steps = CycleFilter(lr=1.0), {}, []
    for number, direction in enumerate(torch.tensor(directions)):
        step, state = stage.step(state, SimpleNamespace(learnt_cycle=cycle(number)), direction)
        steps.append(step.numpy())
    return np.array(steps)


@pytest.mark.parametrize("cycle", [2, 5, 40])
def test_the_cycle_filter_removes_what_repeats_and_gives_every_round_the_same_total_weight(cycle):
    """The first column swings about 1. Each of the others is 1 in a single round."""
    rounds = np.arange(30 * cycle)
    swing = 1 + 3 * np.cos(2 * np.pi * rounds / cycle + 1)
    steps = filtered(np.c_[swing, np.eye(len(rounds), cycle)], lambda number: cycle)
    assert steps[-cycle:, 0] == pytest.approx(1, abs=1e-6)
    assert steps[:, 1:].sum(0) == pytest.approx(1, abs=1e-6)


def test_the_cycle_filter_does_nothing_without_a_cycle_and_follows_one_that_changes():
    directions = 1 + np.cos(2 * np.pi * np.arange(400) / 12)[:, None]
    steps = filtered(directions, lambda number: None if number < 10 else 4 if number < 30 else 12)
    assert (steps[:10] == directions[:10]).all()
    assert steps[-12:] == pytest.approx(1, abs=1e-6)
