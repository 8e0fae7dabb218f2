import json
import math
import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedtide import InputError, simulate
from fedtide.analysis.bounds.formulas import Assumptions, StronglyConvex, error_floor, stationarity
from fedtide.cli import app
from fedtide_strategies.recipes import fedavg
from support import bowls, quadratics

PROBLEM = Assumptions(2.0, 1.0, 4.0, 3.0, clients=11, per_round=1, steps=5, batch_size=16, rounds=1000)


def arguments(**changes):
    options = {name: value for name, value in (vars(PROBLEM) | changes).items() if value is not None}
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def printed(*words):
    result = CliRunner().invoke(app, ["bound", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def bound(**changes):
    """The JSON, and the text, which may never leave out what a bound is not."""
    text = printed(*arguments(**changes))
    assert "do not predict accuracy" in text
    return json.loads(printed(*arguments(**changes), "--json")), text


class Waves:
    """f_n(x) = Σ a x²/2 + w cos x + t_n · x, with noise of a known variance on each sample's gradient.

    The clients differ by their tilts t_n alone, so ζ², σ² and L = max a + w hold at every x. With w above a
    it is not convex, and below it has μ = min a − w. The mean tilt is 0, so f is even.
    """

    def __init__(self, random, clients, wave):
        self.random, self.wave, self.curvature = random, wave, random.uniform(1, 2, 2)
        tilts = random.normal(size=(clients, 2)) * random.choice([0, 0.3, 3])
        self.tilts, self.sigma_squared = tilts - tilts.mean(0), random.choice([0, 0.1, 30])
        line = np.linspace(-5, 5, 20001)[:, None]
        self.lowest = self._parts(line).min(0).sum()

    def _parts(self, x):
        return self.curvature * x**2 / 2 + self.wave * np.cos(x)

    def gap(self, x):
        return self._parts(x).sum(-1) - self.lowest

    def gradient(self, x):
        return self.curvature * x - self.wave * np.sin(x)

    def path(self, problem, lr, start):
        """256 runs at once, as the parts of one long vector, since the bounds are on expectations.

        The tilts are dealt anew in each round, which gives each run a uniform cohort of its own. Pairs of
        runs from ±start with the same draws cancel most of the remaining luck.
        """
        algorithm = quadratics.algorithm(fedavg(), problem.clients, problem.per_round)
        path = [np.tile([start, -start], (128, 1))]
        state = algorithm.init(quadratics.weights(path[0].ravel()))
        everybody, target = np.ones(problem.clients, bool), np.full(problem.clients, 1 / problem.clients)
        for _ in range(problem.rounds):
            plan = algorithm.plan(state, everybody, target)
            deals = self.random.random((problem.clients, 128)).argsort(0).repeat(2, 1)
            y = np.tile(path[-1], (problem.per_round, 1, 1))
            for _ in range(problem.steps):
                noise = self.random.normal(0, math.sqrt(self.sigma_squared / 2 / problem.batch_size), y.shape)
                noise[:, 1::2] = noise[:, ::2]
                y = y - lr * (self.gradient(y) + self.tilts[deals[plan.asked]] + noise)
            updates = map(quadratics.update, (y - path[-1]).reshape(problem.per_round, -1))
            state = algorithm.commit(state, plan, dict(zip(plan.asked.tolist(), updates, strict=True))).state
            path.append(state.model.parameters.numpy().reshape(-1, 2))
        return np.array(path)


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 8]), st.sampled_from([0.0, 0.5, 3.0]))
def test_fedavg_converges_within_both_bounds(seed, steps, wave):
    random = np.random.default_rng(seed)
    clients = int(random.integers(1, 9))
    waves, start = Waves(random, clients, wave), random.normal(size=2) * random.choice([0.01, 3])
    problem = Assumptions(
        smoothness=waves.curvature.max() + wave,
        zeta_squared=waves.tilts.var(0).sum(),
        sigma_squared=waves.sigma_squared,
        gap=waves.gap(start),
        clients=clients,
        per_round=int(random.integers(1, clients + 1)),
        steps=steps,
        batch_size=random.choice([1, 8]),
        rounds=30,
    )
    mu, non_convex = waves.curvature.min() - wave, stationarity(problem)
    lr = (error_floor(problem).limit if mu > 0 else non_convex.limit) * random.choice([0.1, 0.5, 1])
    paths = waves.path(problem, lr, start)
    assert (waves.gradient(paths[:-1]) ** 2).sum(-1).mean() <= non_convex.total(lr)
    if mu > 0:
        gaps = [StronglyConvex(problem, mu, lr).gap(rounds) for rounds in range(problem.rounds + 1)]
        assert np.all(waves.gap(paths).mean(1) <= np.array(gaps) + 1e-12)


def test_the_bound_for_one_step_is_reached_by_the_hardest_quadratic():
    """With γ = 1/L, a round lands on the cohort's optimum, where |∇f|² is the cohort's own error."""
    random, lr = np.random.default_rng(0), 1.0
    bowl = quadratics.Quadratics(random.normal(size=(6, 2)), np.ones(6))
    algorithm = quadratics.algorithm(fedavg(), 6, 2, steps=1, lr=lr)
    path = quadratics.path(bowl.rounds(algorithm, bowl.centres.mean(0), np.ones((1000, 6))))
    problem = Assumptions(1.0, bowl.centres.var(0).sum(), 0.0, 0.0, 6, 2, 1, math.inf, 1000)
    measured = ((path - bowl.centres.mean(0)) ** 2).sum(1).mean()
    assert measured == pytest.approx(stationarity(problem).total(lr), rel=0.1)


@pytest.mark.parametrize("clients", range(1, 8))
def test_a_cohorts_variance_is_chi_zeta_squared_by_enumeration(clients):
    gradients = np.random.default_rng(clients).normal(size=(clients, 3))
    for size in range(1, clients + 1):
        means = np.array([np.mean(cohort, 0) for cohort in combinations(gradients, size)])
        chi = replace(PROBLEM, clients=clients, per_round=size).chi
        assert ((means - gradients.mean(0)) ** 2).sum(1).mean() == pytest.approx(chi * gradients.var(0).sum())


magnitudes = st.floats(-8, 8).map(lambda power: 10**power)
or_zero = st.just(0.0) | magnitudes


@given(magnitudes, or_zero, or_zero, magnitudes, st.sampled_from([1, 2, 50]), st.integers(1, 11))
def test_no_step_of_a_numerical_search_beats_the_best(smoothness, zeta, sigma, gap, steps, cohort):
    curve = stationarity(Assumptions(smoothness, zeta, sigma, gap, 11, cohort, steps, 16, 1000))
    grid = curve.limit * np.logspace(-16, 0, 40001)
    values, best = curve.total(grid), curve.best_step()
    assert best == pytest.approx(grid[values.argmin()], rel=1e-3)
    assert curve.holds(best)
    assert curve.total(best) <= values.min() * (1 + 1e-12)


@given(st.floats(1e-9, 0.0125), st.floats(1e-6, 10))
def test_the_rounds_to_a_target_are_the_fewest(lr, above_floor):
    convex = StronglyConvex(PROBLEM, 0.5, lr)
    target = convex.floor + above_floor
    rounds = convex.rounds_to(target)
    assert convex.gap(rounds) <= target * (1 + 1e-12)
    assert rounds == 0 or convex.gap(rounds - 1) > target * (1 - 1e-12)
    assert convex.rounds_to(convex.floor) is None
    assert replace(convex, lr=convex.step_with_floor(target)).floor == pytest.approx(target)


def test_every_term_is_as_worked_by_hand():
    result, text = bound(lr=0.01, mu=0.5, target=1, rounds=100)
    # L = 2, γ = 0.01, I = 5, χ = 1, ζ² = 1, σ²/b = 1/4, m = 1, D = 3.
    a = {
        "sampling": 2 * 0.01 * 5,
        "gradient_noise": 2 * 0.01 / 4,
        "noise_drift": 5 * 4 * 1e-4 * 4 / 4,
        "heterogeneity_drift": 10 * 4 * 1e-4 * 16,
    }
    terms = {"start": 4 * 3 / (0.01 * 5 * 100)} | {name: 4 * value for name, value in a.items()}
    assert result["non_convex"]["terms"] == pytest.approx(terms)
    assert result["non_convex"]["bound"] == pytest.approx(sum(terms.values()))
    rate, floor, convex = 1 - 0.01 * 5 * 0.5 / 2, 2 * sum(a.values()) / 0.5, result["strongly_convex"]
    assert convex["bound"] == pytest.approx(rate**100 * 3 + floor * (1 - rate**100))
    rounds = next(t for t in range(1000) if rate**t * 3 + floor * (1 - rate**t) <= 1)
    assert convex["rounds_to_target"] == rounds
    assert f"from round {rounds} on" in text
    assert not result["outside_assumptions"]
    assert "estimate" not in text


def test_one_step_takes_the_tighter_form_and_its_wider_limit():
    result, text = bound(steps=1, lr=0.5, mu=1)
    assert result["non_convex"]["bound"] == pytest.approx(2 * 3 / (0.5 * 1000) + 2 * 0.5 * (1 + 1 / 4))
    assert result["strongly_convex"]["bound"] is None
    assert "tighter" in text


def test_too_large_a_step_has_no_guarantee():
    result, text = bound(lr=0.0126, mu=1, target=2)
    assert result["non_convex"]["bound"] is result["strongly_convex"]["rounds_to_target"] is None
    assert text.count("No guarantee") == 2
    assert bound(lr=0.0125)[0]["non_convex"]["bound"]


@pytest.mark.parametrize("target", [0, 0.1])
def test_a_target_under_the_floor_has_no_guarantee(target):
    result, text = bound(lr=0.01, mu=0.5, target=target)
    assert result["strongly_convex"]["rounds_to_target"] is None
    assert f"No guarantee of {target}" in text


@pytest.mark.parametrize(
    ("changes", "case", "lr"),
    [
        ({"zeta_squared": 0, "batch_size": " Full"}, "no_error", 1 / 80),
        ({"zeta_squared": 0, "sigma_squared": 0, "gap": 0}, "no_error", 1 / 80),
        ({"steps": 1, "per_round": 11, "sigma_squared": 0}, "no_error", 1 / 2),
        ({"rounds": 1}, "capped", 1 / 80),
        ({"gap": 0}, "no_gap", None),
        # With everybody in a round and no noise c₁ = 0, so γ³ = c₀ / 2c₂.
        ({"per_round": 11, "sigma_squared": 0}, "root", pytest.approx((12 / 5000 / 5120) ** (1 / 3))),
    ],
)
def test_the_best_step_in_degenerate_cases(changes, case, lr):
    best = bound(**changes)[0]["best_step"]
    assert (best["case"], best["lr"]) == (case, lr)


@given(st.lists(st.sampled_from([1e-30, 1.0, 1e30]), min_size=7, max_size=7), st.sampled_from([1, 10**12]))
def test_the_most_extreme_values_allowed_give_finite_numbers(values, count):
    names = "smoothness", "zeta_squared", "sigma_squared", "gap", "lr", "target", "amplification"
    counts = dict.fromkeys(("steps", "rounds", "period", "clients"), count)
    result, _ = bound(**dict(zip(names, values, strict=True)), **counts, mu=1e-30)
    assert 0 < result["best_step"]["bound"] < math.inf


@pytest.mark.parametrize(
    ("lr", "factor", "period", "met"),
    [
        (1 / 1200, 6, 10, [True, True, True]),
        (1 / 1199, 1, 10, [False, True, True]),
        (1 / 1200, 6.1, 10, [True, False, True]),
        (1e-6, 2, 501, [True, True, False]),
    ],
)
def test_each_condition_of_amplification(lr, factor, period, met):
    part = bound(lr=lr, amplification=factor, period=period, per_round=4)[0]["amplification"]
    assert [condition["met"] for condition in part["conditions"]] == met
    assert (part["met"], part["speed_up"]) == (all(met), 4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"smoothness": 0}, "--smoothness"),
        ({"zeta_squared": -1}, "--zeta-squared"),
        ({"sigma_squared": "nan"}, "--sigma-squared"),
        ({"gap": "inf"}, "--gap"),
        ({"lr": 0}, "--lr"),
        ({"steps": 0}, "--steps"),
        ({"rounds": 10**400}, "--rounds"),
        ({"batch_size": "2.5"}, "--batch-size"),
        ({"per_round": 12}, "above --clients"),
        ({"mu": 3}, "above the smoothness"),
        ({"target": 1}, "Add --mu"),
        ({"amplification": 2}, "Add --period"),
        ({"gap": None, "steps": None}, "needs --gap, --steps"),
    ],
)
def test_bad_values_are_refused_by_name(changes, words):
    with pytest.raises(InputError, match=words):
        printed(*arguments(**changes))


def test_a_probed_run_gives_its_constants_as_estimates(tmp_path):
    tables = {
        "task": {"curvatures": [2.0] * 3, "start": [3.0]},
        "clients": {"per_round": 2},
        "probes": {"every": 2},
    }
    simulate(bowls.experiment([[-1.0], [0.0], [1.0]], 4, **tables), out=tmp_path)
    result = json.loads(printed(tmp_path, "--json", "--rounds", 50))
    assert result["constants"] == pytest.approx(
        vars(Assumptions(2, 8 / 3, 0, 9 + 2 / 3, 3, 2, 2, 4, 50)) | {"chi": 1 / 4}, rel=1e-5
    )
    assert (result["non_convex"]["lr"], result["outside_assumptions"]) == (0.05, [])
    assert "This is an estimate" in printed(tmp_path)


def test_a_run_outside_the_assumptions_is_told_so(tmp_path):
    tables = {
        "strategy": {"name": "amplified", "amplification": 2.0},
        "availability": {"kind": "cycle", "groups": 2, "rounds_online": 2},
        "clients": {"per_round": 1, "target": [1.0, 3.0]},
        "local": {"momentum": 0.5},
    }
    simulate(bowls.experiment([[-1.0], [1.0]], 4, **tables), out=tmp_path)
    with pytest.raises(InputError, match=r"--smoothness.*probes\.every"):
        printed(tmp_path)
    constants = "--smoothness=1", "--zeta-squared=1", "--sigma-squared=0", "--gap=1"
    text = printed(tmp_path, *constants)
    assert all(
        word in text for word in ("Outside", "amplified", "balanced", "offline", "unequally", "momentum")
    )
    part = json.loads(printed(tmp_path, *constants, "--json"))["amplification"]
    # The heavier client, alone in a round, gets q = 3/4 × 2.
    assert (part["period"], part["amplification"], part["speed_up"]) == (4, 2, pytest.approx(1 / 1.5**2))


def test_constants_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from fedtide.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "bound", *arguments()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
