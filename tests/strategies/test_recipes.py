"""Each published method against its rule in plain NumPy, and the answers that are known in closed form."""

import math

import numpy as np
import pytest

from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from fedtide_strategies.recipes import RECIPES, Recipe
from fedtide_strategies.stages.selection import Balanced, Uniform
from fedtide_strategies.stages.weighting import Weighting
from support.quadratics import REQUIRED_KEYS, Quadratics, algorithm, named, path

N, ROUNDS, PERIOD, STEPS, START = 7, 45, 4, 3, np.array([1.0, -2.0])
ETA, MU, BETA = (REQUIRED_KEYS[key] for key in ("amplification", "mu", "beta"))
RATES = np.linspace(0.1, 0.8, N)


def lr(t):
    return 0.06 * 0.98**t


def train(problem, n, x, t, mu=0.0, shift=0.0):
    """The client's update, and its mean raw gradient."""
    y, gradients = x, []
    for _ in range(STEPS):
        gradients.append(problem.gradient(n, y))
        y = y - lr(t) * (gradients[-1] + mu * (y - x) + shift)
    return y - x, np.mean(gradients, 0)


def mean_gap(earlier, n, cutoff=None):
    gaps, length = [], 0
    for replied in earlier:
        length += 1
        if n in replied or length == cutoff:
            gaps, length = [*gaps, length], 0
    return np.mean(gaps or 1)


def share(p, n, replied, earlier):
    return p[n] / p[replied].sum()


def mean(p, n, replied, earlier):
    return p[n] * N / len(replied)


def target(p, n, replied, earlier):
    return p[n]


def by_rate(p, n, replied, earlier):
    return p[n] / RATES[n]


def by_gap(cutoff):
    return lambda p, n, replied, earlier: p[n] * mean_gap(earlier, n, cutoff)


def expected(problem, targets, cohorts, warmup, q, beta=0, eta=1, mu=0, refresh=None, hold=False):
    """The model after each round. Control variates change every `refresh` rounds."""
    x = x0 = START
    h, c, pending, gradients = np.zeros((N, 2)), np.zeros((N, 2)), 0, {}
    for t, (p, replied) in enumerate(zip(targets, cohorts, strict=True), 1):
        if t <= warmup:
            x = x0 = x + sum(share(p, n, replied, []) * train(problem, n, x, t)[0] for n in replied)
            yield x
            continue
        d = beta * p @ h if replied else 0
        for n in replied:
            delta, gradient = train(problem, n, x, t, mu, p @ c - c[n])
            d = d + q(p, n, replied, cohorts[: t - 1]) * (delta - beta * h[n])
            h[n] = delta
            gradients.setdefault(n, []).append(gradient)
        x, pending = (x, pending + d) if hold else (x + d, 0)
        if (t - warmup) % PERIOD == 0:
            x = x0 = x0 + eta * (x - x0) + pending
            pending = 0
        if refresh and (t - warmup) % refresh == 0:
            for n in list(gradients):
                c[n] = np.mean(gradients.pop(n), 0)
        yield x


RULES = [
    ("fedavg", {}, {"q": share}),
    ("horvitz-thompson", {"probabilities": RATES.tolist()}, {"q": by_rate}),
    ("horvitz-thompson", {}, {"q": by_gap(None)}),
    ("amplified", {}, {"q": mean, "eta": ETA}),
    ("cycle-scheduled", {}, {"q": mean}),
    ("wait-for-all", {}, {"q": target, "hold": True}),
    ("fedprox", {}, {"q": share, "mu": MU}),
    ("scaffold", {}, {"q": share, "refresh": 1}),
    ("amplified-scaffold", {}, {"q": share, "refresh": PERIOD, "eta": ETA}),
    ("fedau", {}, {"q": by_gap(None)}),
    ("fedau", {"cutoff": 3}, {"q": by_gap(3)}),
    ("fedvarp", {}, {"q": share, "beta": 1}),
    ("mifa", {}, {"q": target, "beta": 1}),
    ("fedstale", {"probabilities": RATES.tolist()}, {"q": by_rate, "beta": BETA}),
    ("fedstale", {}, {"q": by_gap(None), "beta": BETA}),
]


def irregular(recipe, warmup=0, equal=False):
    """A run with uneven rates, empty rounds, lost replies, a falling step size and a target that changes."""
    random = np.random.default_rng(5)
    problem = Quadratics.drawn(random, N)
    online = (random.random((ROUNDS, N)) < RATES) & (random.random((ROUNDS, 1)) < 0.85)
    targets = np.full((ROUNDS, N), 1 / N) if equal else random.dirichlet(np.ones(N), 3).repeat(15, 0)
    rule = algorithm(recipe, N, 3, warmup=warmup, work=lambda t: LocalWork(t, STEPS, "full", lr(t)))
    return problem, targets, problem.rounds(rule, START, online, targets, random.random((ROUNDS, N)) < 0.2)


def test_every_published_recipe_has_a_rule_to_be_held_to():
    assert {name for name, _, _ in RULES} == set(RECIPES) - {
        "auto",
        "fedavgm",
        "fedadam",
        "fedyogi",
        "fedbuff",
        *("median", "trimmed-mean", "krum"),  # Held to theirs in stages/robust/test_published.py.
    }


@pytest.mark.parametrize("warmup", [0, 6])
@pytest.mark.parametrize(("name", "keys", "rule"), RULES, ids=[" ".join([r[0], *r[1]]) for r in RULES])
def test_a_recipe_follows_its_rule(name, keys, rule, warmup):
    problem, targets, played = irregular(named(name, PERIOD, **keys), warmup)
    cohorts = [list(outcome.weights) for _, outcome, _ in played]
    assert {len(replied) for replied in cohorts} == {0, 1, 2, 3}
    np.testing.assert_allclose(
        path(played), list(expected(problem, targets, cohorts, warmup, **rule)), atol=1e-12
    )


def test_an_amplification_of_one_is_fedavg_with_the_same_selection():
    *_, amplified = irregular(named("amplified", PERIOD, amplification=1), equal=True)
    *_, fedavg = irregular(named("fedavg", PERIOD).replace(selection=Balanced()), equal=True)
    np.testing.assert_allclose(path(amplified), path(fedavg), atol=1e-14)


def test_wait_for_all_counts_each_client_once_a_window_and_asks_again_after_a_loss():
    problem, lost = Quadratics.drawn(np.random.default_rng(0), 4), np.zeros((8, 4), bool)
    lost[0] = True
    played = problem.rounds(algorithm(named("wait-for-all", 4), 4, 2), START, np.ones((8, 4)), lost=lost)
    for window in played[:4], played[4:]:
        assert sorted(n for _, outcome, _ in window for n in outcome.weights) == [0, 1, 2, 3]
        assert window[-1][1].notes.imbalance == 0


class Wavy(Quadratics):
    """f(w) = w²/2 ± (sin w + cos w)/4"""

    def gradient(self, client, y):
        return y + (-1) ** client * 0.25 * (np.cos(y) - np.sin(y))


def test_local_steps_drift_from_the_optimum_and_scaffold_does_not():
    def run(name, steps, rounds):
        rule = algorithm(named(name), 2, 2, steps, lr=0.04)
        return path(Wavy(None, None).rounds(rule, [0], np.ones((rounds, 2))))[:, 0]

    assert run("fedavg", 1, 1)[0] == 0
    drifting = run("fedavg", 2, 250)
    assert drifting[0] == pytest.approx(-0.04 * 0.25 * math.sin(0.04 * 0.25), rel=1e-9)
    assert drifting[-1] == pytest.approx(-0.00127554998, abs=1e-11)
    assert run("scaffold", 2, 250)[-1] == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("recipe", "settles"), [(named("fedavg"), 1), (named("horvitz-thompson", probabilities=0.5), 0.2)]
)
def test_the_weighting_decides_which_objective_is_optimised(recipe, settles):
    problem, rule = Quadratics(np.array([[0], [2]]), np.ones(2)), algorithm(recipe, 2, 1, steps=1, lr=0.05)
    models = path(problem.rounds(rule, [0.6], np.ones((1_500, 2)), [0.9, 0.1]))
    # Three standard errors of the mean of 1,400 draws between 0 and 2.
    assert models[100:].mean() == pytest.approx(settles, abs=0.08)


def test_amplification_gets_closer_on_a_cycle_than_any_step_size_alone():
    problem = Quadratics(np.array([[-1, 0], [1, 0], [0, math.sqrt(3)]]), np.ones(3))

    def distance(step, amplification):
        rule = algorithm(named("amplified", 3, amplification=amplification), 3, 1, steps=5, lr=step)
        return math.dist(
            path(problem.rounds(rule, [1, 2], np.tile(np.eye(3), (5, 1))))[-1], problem.centres.mean(0)
        )

    assert distance(0.005, 10) == pytest.approx(0.0194, abs=5e-5)
    assert min(distance(step, 1) for step in np.geomspace(0.005, 0.99, 40)) == pytest.approx(0.21, abs=0.01)


@pytest.mark.parametrize("chosen", [[0, 0], [0, 1, 2], [3], [4], [-1]])
def test_a_selection_that_breaks_its_contract_is_refused(chosen):
    class Broken(Uniform):
        def select(self, state, round):
            return chosen

    with pytest.raises(InputError, match="Broken chose"):
        Wavy(None, None).rounds(algorithm(Recipe(selection=Broken()), 4, 2), [0], [[1, 1, 1, 0]])


@pytest.mark.parametrize("given", [[1.0], [0.5, math.nan]])
def test_a_weighting_that_breaks_its_contract_is_refused(given):
    class Broken(Weighting):
        def weigh(self, state, round, counted):
            return given

    with pytest.raises(InputError, match="one finite number"):
        Wavy(None, None).rounds(algorithm(Recipe(weighting=Broken()), 2, 2), [0], [[1, 1]])
