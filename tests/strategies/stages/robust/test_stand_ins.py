"""`auto` with `attackers`, round by round."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedtide_proto.messages.training import LocalWork
from fedtide_strategies.recipes import auto
from fedtide_strategies.round import Base
from fedtide_strategies.stages.robust.filter import kept_weights
from support.quadratics import Quadratics, algorithm, update, weights

HONEST, LIARS, SIZE = 16, 3, 30
CENTRES = np.random.default_rng(0).normal(size=(HONEST, SIZE)) * np.geomspace(1, 0.02, SIZE)
TARGET = np.full(HONEST + LIARS, 1 / (HONEST + LIARS))
QUIET = np.eye(SIZE)[-1]
"""A direction in which the honest clients hardly differ."""


def shifts(round):
    return np.arange(HONEST) // 4 == round // 5 % 4


def attacked(lie, online=shifts, rounds=160, attackers=LIARS):
    """The results of a run from 1. `lie` gives each liar's update, or None if they are away."""
    rule = algorithm(auto(attackers).replace(screening=None), HONEST + LIARS, HONEST + LIARS, steps=1, lr=0.2)
    state, results = rule.init(weights(np.ones(SIZE))), []
    for round in range(rounds):
        x, present = state.model.parameters.numpy(), online(round)
        lies = lie(round, x, 0.2 * (CENTRES - x))
        plan = rule.plan(state, np.append(present, [lies is not None] * LIARS), TARGET)
        replies = {n: update(0.2 * (CENTRES[n] - x)) for n in np.flatnonzero(present).tolist()}
        if lies is not None:
            replies |= {n: update(own) for n, own in enumerate(np.broadcast_to(lies, (LIARS, SIZE)), HONEST)}
        results.append(rule.commit(state, plan, replies))
        state = results[-1].state
    return results


def error(results):
    return np.linalg.norm(results[-1].state.average.parameters.numpy() - CENTRES.mean(0))


SPREAD = np.linalg.norm(CENTRES, axis=1).mean()
ATTACKS = {
    "against the mean": lambda round, x, true: -10 * true.mean(0),
    "a steady push": lambda round, x, true: 2 * QUIET,
    "a push under real updates": lambda round, x, true: true[:LIARS] + 2 * QUIET,
    "toward a model of their own": lambda round, x, true: 5 - x,
    "in the last rounds": lambda round, x, true: true[:LIARS] if round < 150 else 1e9 * QUIET,
    "coming only at the end": lambda round, x, true: 1e9 * QUIET if round > 156 else None,
    "one reply that stands in for ever": lambda round, x, true: None if round else 1e9 * QUIET,
    "every other round": lambda round, x, true: 1e9 * QUIET if round % 2 else None,
}


@pytest.mark.parametrize("name", ATTACKS)
def test_the_model_stays_near_the_honest_optimum_under_an_attack_that_ruins_plain_auto(name):
    assert error(attacked(ATTACKS[name])) < SPREAD / 3 < error(attacked(ATTACKS[name], attackers=0))


def test_a_tiny_stand_in_cannot_hold_the_model_where_it_was():
    def once(round, x, true):
        return -1e-9 * true.mean(0) if round == 20 else None

    assert error(attacked(once)) < SPREAD / 3


def test_a_long_night_with_only_attackers_online_does_not_ruin_the_model():
    def days(round):
        return shifts(round) & (round < 100)

    assert error(attacked(ATTACKS["a push under real updates"], days, 400)) < 0.3 * SPREAD


def test_the_model_does_not_move_until_the_attackers_are_outvoted():
    results = attacked(lambda *_: QUIET, lambda round: np.arange(HONEST) < round, 6)
    assert [result.notes.update_norm > 0 for result in results] == [False] * (LIARS + 1) + [True] * 2


def test_the_notes_say_whose_weight_was_lowered_and_influence_ignores_it():
    notes = attacked(ATTACKS["a steady push"])[-1].notes
    assert min(notes.lowered[n] for n in range(HONEST, HONEST + LIARS)) > 0.9
    assert np.mean([notes.lowered[n] for n in range(HONEST)]) < 0.2
    assert np.ptp(list(notes.influence.values())) < 1e-12 < len(notes.influence) - HONEST


def test_the_stored_products_are_those_of_the_stand_ins():
    memory = attacked(ATTACKS["every other round"], rounds=50)[-1].state.stages["aggregation"]["memory"]
    np.testing.assert_allclose(memory["products"], memory["stand_ins"] @ memory["stand_ins"].T, atol=1e-9)


def test_identical_clients_take_fedavgs_steps_at_any_step_size():
    def work(number):
        return LocalWork(number, 1, "full", 0.5 / number)

    played = Quadratics(np.zeros((5, 1)), np.ones(5)).rounds(
        algorithm(auto(1), 5, 5, work=work), [1.0], np.ones((9, 5))
    )
    assert played[-1][2].model.parameters.item() == pytest.approx(np.prod(1 - 0.5 / np.arange(1, 10)))


def test_a_late_update_counts_only_for_what_the_model_has_not_done_since():
    rule, target = algorithm(auto(1), 3, 3), np.full(3, 1 / 3)
    state = rule.init(weights([0.25]))
    plan, replies = rule.plan(state, np.ones(3, bool), target), dict.fromkeys(range(3), update([1.0]))
    late = dict.fromkeys(replies, Base(1, torch.zeros(1).double()))
    assert rule.commit(state, plan, replies, late=late).state.model.parameters.item() == pytest.approx(1.0)


def test_the_stand_ins_of_a_grown_roster_go_on_acting():
    problem, rule = Quadratics(np.array([[0.0], [1], [2], [3], [4]]), np.ones(5)), algorithm(auto(1), 3, 3)
    state = rule.grow(problem.rounds(rule, [0.0], np.ones((50, 3)))[-1][2], 2)
    online = np.repeat([[0, 0, 0, 1, 1], [1, 1, 1, 0, 0]] * 20, 3, 0)
    played = problem.rounds(replace(rule, clients=5, per_round=5), state, online)
    assert played[0][1].notes.lowered.keys() == set(range(5))
    assert played[-1][2].average.parameters.item() == pytest.approx(2, abs=0.6)


@pytest.mark.parametrize("seed", range(20))
def test_the_filter_takes_a_bounded_weight_and_first_from_a_far_group(seed):
    random = np.random.default_rng(seed)
    count, size = random.integers(7, 60), random.choice([1, 3, 100])
    liars, vectors = (
        random.integers(1, count // 5 + 1),
        random.normal(size=(count, size)) * 10.0 ** random.integers(-9, 9),
    )
    vectors[:liars] += 30 * np.abs(vectors).max()
    products, target = vectors @ vectors.T, np.full(count, 1 / count)
    kept = kept_weights(products, products, np.zeros((3, count)), target, liars)
    assert liars / count < 1 - kept.sum() < 2.5 * liars / count
    assert ((kept >= 0) & (kept <= target)).all()
    assert kept[:liars].sum() < 0.1 * liars / count
