"""The table in which `auto` remembers each client of a small model."""

from dataclasses import replace

import numpy as np
import pytest

from fedtide_proto.messages.training import LocalWork
from fedtide_strategies.recipes import auto
from fedtide_strategies.stages import cohorts, table_step
from fedtide_strategies.stages.response import Response, Work
from support import points
from support.points import point
from support.quadratics import Quadratics, algorithm, path

AUTO = auto().replace(screening=None)


def shifts(rounds, clients, groups=3, stay=10):
    return (np.arange(rounds)[:, None] // stay % groups) == np.arange(clients) * groups // clients


def bowls(clients, dimensions=3):
    centres = (
        np.random.default_rng(0).normal(size=(clients, dimensions)) + np.linspace(0, 8, clients)[:, None]
    )
    return Quadratics(centres, np.ones(clients))


def memory(played):
    return played[-1][2].stages["aggregation"]


@pytest.mark.parametrize("clients", [32, 34, 300])
def test_half_of_any_roster_is_stood_in_for(clients, tmp_path):
    half, cohort = clients // 2, {"per_round": min(clients, 34)}
    tables = {"availability": {"leave": {f"{half}-{clients - 1}": 28}}, "local": {"steps": 2, "lr": 0.1}}
    result = points.simulate(tmp_path, [0] * half + [10] * half, 50, clients=cohort, **tables)
    assert (point(result), result.verdict) == (pytest.approx(5, abs=0.02), "complete")


@pytest.mark.parametrize("large", [False, True])
def test_a_client_that_was_seen_only_in_the_warm_up_is_stood_in_for(large, tmp_path):
    tables = {"warmup": {"rounds": 28}, "availability": {"leave": {"2": 29}}}
    result = points.simulate(tmp_path, [0, 2, 10], 50, large=large, **tables)
    assert (point(result), result.verdict) == (pytest.approx(4, abs=0.02), "complete")


@pytest.mark.parametrize("more", [{}, {"server": {"memory_budget_gb": 1e-12}}], ids=["table", "sums"])
def test_a_heavy_client_gets_its_whole_share(more, tmp_path):
    tables = {"clients": {"per_round": 4, "target": "examples"}, "local": {"steps": 1, "lr": 0.1}}
    result = points.simulate(tmp_path, [10] + [0] * 32, 150, [320] + [10] * 32, **tables, **more)
    assert (point(result), result.verdict) == (pytest.approx(5, abs=0.1), "complete")


def test_one_update_is_enough_to_stand_in_at_any_model_and_step_size():
    problem, online = bowls(4), np.ones((80, 4), bool)
    online[1:, 0] = False
    rule = algorithm(AUTO, 4, 4, work=lambda t: LocalWork(t, 5, "full", 0.3 * 0.95**t))
    assert path(problem.rounds(rule, [-20, 5, 0], online))[-1] == pytest.approx(
        problem.centres.mean(0), abs=0.05
    )


def test_a_small_shift_does_not_outweigh_a_large_one_that_is_mostly_undrawn():
    problem = Quadratics(np.r_[np.zeros(270), np.full(30, 10.0)][:, None], np.ones(300))
    online = (np.arange(30)[:, None] // 5 % 2 == 0) == (np.arange(300) < 270)
    assert path(problem.rounds(algorithm(AUTO, 300, 2, lr=0.2), [3], online))[-1] == pytest.approx(
        1, abs=0.05
    )


def test_the_fit_finds_the_curvature_from_unequal_work():
    random, response = np.random.default_rng(0), Response()
    for _ in range(3):
        optimum, before, now = random.normal(size=(3, 4, 2))
        earlier, work = (Work(random.uniform(0.01, 0.1, 4), random.integers(1, 30, 4)) for _ in range(2))
        old, new = (
            (1 - (1 - 1.7 * w.lr) ** w.steps)[:, None] * (optimum - x)
            for w, x in [(earlier, before), (work, now)]
        )
        response = response.after(new, work, old, earlier, now - before)
    assert (response.curvature, response.is_exact) == (pytest.approx(1.7, rel=0.005), True)


def test_a_flat_direction_is_not_held_back_by_a_fit_to_the_stiff_one():
    problem = Quadratics(bowls(3, 2).centres, np.tile([1.0, 0.03], (3, 1)))
    played = problem.rounds(algorithm(AUTO, 3, 1, lr=0.2), [-300, 0], shifts(400, 3, stay=3))
    assert memory(played)["response"]["refuted"]
    assert path(played)[-1] == pytest.approx(problem.centres.mean(0), abs=0.05)


def test_an_unpredictable_step_solves_the_documented_equation(monkeypatch):
    monkeypatch.setattr(table_step, "_MOST_ITERATIONS", 100)
    monkeypatch.setattr(table_step, "_CLOSE_ENOUGH", 1e-9)
    problem = bowls(4, 100)
    x, after = path(
        problem.rounds(algorithm(AUTO, 4, 4, steps=1, lr=0.1), np.zeros(100), [[1] * 4, [1, 0, 0, 0]])
    )
    h, delta = 0.1 * problem.centres, 0.1 * (problem.centres[0] - x)
    slope, cosine = h[0] @ x / (h[0] @ h[0]) * h[0], (delta @ h[0]) ** 2 / (delta @ delta * (h[0] @ h[0]))
    decay = min(1, max(slope @ (h[0] - delta) / (slope @ slope), min(0.4, 4 * (1 - cosine))))
    left = np.maximum(0, 1 - decay * (h @ after) / (h * h).sum(1))
    assert after - x == pytest.approx(4 * (delta + left[1:] @ h[1:]) / 4, rel=1e-6)


def test_a_forgotten_client_is_in_no_row():
    problem, rule = bowls(40), algorithm(AUTO, 40, 2)
    [(plan, _, state)] = problem.rounds(rule, [0, 0, 0], np.ones((1, 40)))
    table = rule.forget(state, plan.asked[0]).stages["aggregation"]["table"]
    assert np.flatnonzero(table["updates"].any(1)).tolist() == [plan.asked[1]]


def test_the_memory_moves_between_its_forms_without_a_jolt(monkeypatch):
    problem, rule = bowls(90), algorithm(AUTO, 90, 30, lr=0.1)
    played = problem.rounds(rule, [0, 0, 0], shifts(60, 90))
    for values, has_table in (0, False), (2**18, True):
        monkeypatch.setattr(cohorts, "TABLE_VALUES", values)
        played = problem.rounds(replace(rule), played[-1][2], shifts(30, 90))
        assert bool(memory(played)["table"]) == has_table
        assert abs(path(played) - problem.centres.mean(0)).max() < 0.1


@pytest.mark.parametrize(
    ("clients", "cohort", "values"), [(250, 10, 2**18), (60, 3, 0)], ids=["table", "own"]
)
def test_a_long_sweep_does_not_make_the_model_oscillate(clients, cohort, values, monkeypatch):
    monkeypatch.setattr(cohorts, "TABLE_VALUES", values)
    centres = np.random.default_rng(0).normal(0, 0.1, (clients, 100)) + (np.arange(clients) % 2)[:, None]
    rule = algorithm(AUTO, clients, cohort, steps=1, lr=0.4)
    played = Quadratics(centres, np.ones(clients)).rounds(rule, np.tile([1, 0], 50), np.ones((250, clients)))
    assert np.linalg.norm(path(played)[-50:] - centres.mean(0), axis=1).max() < 0.1


def test_undrawn_clients_are_represented_by_those_that_are_online_as_often(tmp_path):
    tables = {"availability": {"kind": "bernoulli", "groups": 2, "probability": [0.9, 0.2]}}
    result = points.simulate(tmp_path, [0] * 150 + [10] * 150, 50, clients={"per_round": 4}, **tables)
    assert len(result.never_counted) > 100
    assert point(result) == pytest.approx(5, abs=0.5)
