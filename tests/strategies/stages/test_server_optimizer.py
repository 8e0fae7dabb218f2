import numpy as np
import pytest

from fedtide_strategies.recipes import RECIPES
from fedtide_strategies.stages.server_optimizer import Adam, Momentum
from support.quadratics import Quadratics, algorithm, named, path

PROBLEM, START = Quadratics.drawn(np.random.default_rng(0), 4), [1.0, -2.0]
ONLINE = np.random.default_rng(1).random((30, 4)) < 0.4


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_it_follows_the_published_rule_and_rests_in_rounds_with_no_replies(name):
    assert not ONLINE.any(1).all()
    x, m, v, expected = np.array(START), 0, 1e-6, []
    for online in ONLINE:
        if online.any():
            d = np.mean([-0.05 * PROBLEM.gradient(n, x) for n in np.flatnonzero(online)], 0)
            m = 0.9 * m + (d if name == "fedavgm" else 0.1 * d)
            v = v - 0.01 * d**2 * np.sign(v - d**2) if name == "fedyogi" else 0.99 * v + 0.01 * d**2
            x = x + 0.3 * (m if name == "fedavgm" else m / (np.sqrt(v) + 1e-3))
        expected.append(x)
    played = PROBLEM.rounds(algorithm(named(name, server_lr=0.3), 4, 4, steps=1), START, ONLINE)
    np.testing.assert_allclose(path(played), expected)


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in ("fedavgm", "fedadam", "fedyogi")])
def test_an_optimiser_that_only_doubles_the_step_equals_a_doubled_local_step_under_any_method(name):
    def run(recipe, lr):
        return path(PROBLEM.rounds(algorithm(recipe, 4, 2, steps=1, lr=lr), START, ONLINE))

    doubled = named(name, 3).replace(optimizer=Momentum(lr=2, beta=0))
    if name == "auto":  # It fits its decay to the updates, so only the end is alike.
        np.testing.assert_allclose(run(doubled, 0.05)[-1], run(named(name, 3), 0.1)[-1], atol=0.2)
    else:
        np.testing.assert_allclose(run(doubled, 0.05), run(named(name, 3), 0.1), atol=1e-12)


def test_with_a_held_model_the_optimiser_steps_once_a_window_on_the_sum():
    held = algorithm(named("wait-for-all", 4).replace(optimizer=Adam(0.1)), 4, 1)
    together = algorithm(named("fedadam", server_lr=0.1), 4, 4)
    windows = path(PROBLEM.rounds(held, START, np.ones((20, 4))))[3::4]
    np.testing.assert_allclose(windows, path(PROBLEM.rounds(together, START, np.ones((5, 4)))))
