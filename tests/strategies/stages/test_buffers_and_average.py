import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedtide_strategies.round import Declared
from fedtide_strategies.stages.model_average import RunningAverage
from support import fleets
from support.quadratics import Quadratics, algorithm, named, path, update, weights

TARGET = np.array([0.1, 0.3, 0.6])


@pytest.mark.parametrize(
    "recipe", [named("amplified", 1, amplification=10), named("horvitz-thompson", probabilities=0.025)]
)
def test_buffers_take_a_convex_average_whatever_happens_to_the_parameters(recipe):
    rule, huge = algorithm(recipe.replace(average=RunningAverage(0.5)), 3, 2), 2**60 + 1
    state = rule.init(weights([0], [1, -math.inf, 0.1], [huge]))
    plan = rule.plan(state, np.array([True, True, False]), TARGET)
    replies = {
        0: update([1], [0.2, -math.inf, 0.1], [huge + 1]),
        1: update([1], [0.6, -math.inf, 0.1], [huge + 5]),
    }
    state = rule.commit(state, plan, replies).state
    assert state.model.parameters.item() > 5
    assert state.model.float_buffers.tolist() == [pytest.approx(0.25 * 0.2 + 0.75 * 0.6), -math.inf, 0.1]
    assert state.average.float_buffers.tolist() == [pytest.approx((1 + 0.5) / 2), -math.inf, 0.1]
    for model in state.model, state.average:
        assert (model.int_buffers.dtype, model.int_buffers.item()) == (torch.int64, huge + 4)


def test_buffers_stay_finite_when_only_clients_with_no_weight_reply():
    rule = algorithm(named("fedavg"), 3, 2)
    state = rule.init(weights([0], [1]))
    plan = rule.plan(state, np.array([True, True, False]), np.array([0.0, 0, 1]))
    state = rule.commit(state, plan, {0: update([1], [2]), 1: update([1], [4])}).state
    assert state.model.parameters.item() == 0
    assert 1 <= state.model.float_buffers.item() <= 4


def test_steps_too_small_for_float32_add_up():
    rule = algorithm(named("fedavg"), 1, 1, dtype=torch.float32)
    state, tiny = (
        rule.init(weights([1]).to(torch.float32)),
        replace(update([0]), delta=torch.tensor([2.0**-30])),
    )
    for _ in range(8):
        state = rule.commit(state, rule.plan(state, np.ones(1, bool), np.ones(1)), {0: tiny}).state
    assert state.model.parameters.item() == 1 + 2**-27


def run(recipe, **settings):
    random = np.random.default_rng(0)
    online = fleets.groups(random, 150, 6, cycle=6, count=3) & (np.arange(150) % 6 > 0)[:, None]
    return Quadratics.drawn(random, 6).rounds(algorithm(recipe, 6, 2, **settings), [1, 2], online)


@pytest.mark.parametrize(
    ("recipe", "settings", "rate"),
    [
        (named("fedavg"), {}, lambda t: min(1, 20 / t)),
        (named("fedavg"), {"declared": Declared(cycle=6)}, lambda t: max(1 / t, min(1 / 6, 20 / t))),
        (named("fedavg").replace(average=RunningAverage(0.01)), {}, lambda t: 0.01),
    ],
)
def test_the_running_average_follows_its_rate_and_never_feeds_back(recipe, settings, rate):
    played, average = run(recipe, **settings), np.array([1.0, 2.0])
    for t, (_, _, state) in enumerate(played, 1):
        average += rate(t) * (state.model.parameters.numpy() - average)
        np.testing.assert_allclose(state.average.parameters, average, atol=1e-12)
    assert (path(played) == path(run(recipe.replace(average=RunningAverage(1))))).all()


def test_the_running_average_spans_a_learnt_cycle():
    (_, _, before), (_, _, after) = run(named("fedavg", "auto"))[58:60]
    expected = before.average.parameters + (after.model.parameters - before.average.parameters) / 6
    torch.testing.assert_close(after.average.parameters, expected)
