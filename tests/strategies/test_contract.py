"""What holds for every recipe."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from fedtide_strategies.state import State
from support import fleets
from support.methods import METHODS, ROBUST
from support.quadratics import Quadratics, algorithm, bits, named, path, weights

CLIENTS, ROUNDS, START = 10, 48, [1.0, -2.0]
PROBLEM = Quadratics.drawn(np.random.default_rng(0), CLIENTS)

every_method = pytest.mark.parametrize("name", METHODS)
every_mean = pytest.mark.parametrize("name", [name for name in METHODS if name not in ROBUST])


@pytest.mark.parametrize("period", [3, "auto"])
@every_method
def test_a_round_depends_on_the_saved_state_and_the_set_of_replies_alone(name, period):
    random = np.random.default_rng(1)
    online = fleets.groups(random, ROUNDS, CLIENTS, cycle=6, count=3)
    online[:, -1] = False
    online[np.arange(ROUNDS) % 6 == 2] = False
    targets = random.dirichlet(np.ones(CLIENTS), ROUNDS // 4).repeat(4, 0)
    first = algorithm(named(name, period), CLIENTS, 2, warmup=2)
    state = first.init(weights(START))
    for reachable, target in zip(online, targets, strict=True):
        before = bits(state.to_tree())
        plan = first.plan(state, reachable, target)
        replies = PROBLEM.replies(state, plan, lost=random.choice(CLIENTS, 2).tolist())
        sent = bits({str(n): reply.delta for n, reply in replies.items()})
        outcome = first.commit(state, plan, dict(sorted(replies.items())))
        after = outcome.state
        assert bits(state.to_tree()) == before
        assert bits({str(n): reply.delta for n, reply in replies.items()}) == sent

        resumed = algorithm(named(name, period), CLIENTS, 2, warmup=2)
        loaded = State.from_tree(deepcopy(state.to_tree()))
        plan_again = resumed.plan(loaded, reachable, target)
        assert plan_again.asked.tolist() == plan.asked.tolist()
        outcome_again = resumed.commit(loaded, plan_again, replies)
        after_again = outcome_again.state
        assert bits(after_again.to_tree()) == bits(after.to_tree())
        assert (outcome_again.weights, outcome_again.notes.imbalance) == (
            outcome.weights,
            outcome.notes.imbalance,
        )
        state = after
    assert plan.round.learnt_cycle == (6 if period == "auto" and not name.startswith("auto") else None)


@every_method
def test_the_order_of_replies_does_not_change_a_bit(name):
    rule, target = algorithm(named(name, 2), CLIENTS, 7), np.full(CLIENTS, 1 / CLIENTS)
    state = rule.init(weights(START))
    for _ in range(6):
        plan = rule.plan(state, np.ones(CLIENTS, bool), target)
        replies = sorted(PROBLEM.replies(state, plan).items())
        backwards = rule.commit(state, plan, dict(replies[::-1])).state
        state = rule.commit(state, plan, dict(replies)).state
        assert bits(backwards.to_tree()) == bits(state.to_tree())


@pytest.mark.parametrize("cause", ["offline", "lost"])
@every_method
def test_a_round_without_replies_moves_the_model_only_by_closing_a_window(name, cause):
    busy = np.repeat(np.arange(12)[:, None] < 6, CLIENTS, 1)
    online, lost = (busy, None) if cause == "offline" else (busy | True, ~busy)
    played = PROBLEM.rounds(algorithm(named(name, 4), CLIENTS, 2), START, online, lost=lost)
    moved = np.diff(path(played), axis=0, prepend=[START]).any(1)
    windowed = name in ("amplified", "amplified-scaffold", "wait-for-all")
    assert moved[:6].any()
    assert moved[6:].tolist() == [False, windowed, False, False, False, False]
    assert [(outcome.weights, outcome.notes.update_norm) for _, outcome, _ in played[6:]] == [({}, 0)] * 6


@every_mean
def test_a_roster_that_grows_gives_the_newcomer_its_share(name):
    problem, rule = (
        Quadratics(PROBLEM.centres[:3], np.ones(3)),
        algorithm(named(name, 1), 2, 2, steps=1, lr=0.3),
    )
    state = rule.grow(problem.rounds(rule, START, np.ones((20, 2)))[-1][2], 1)
    played = problem.rounds(replace(rule, clients=3, per_round=3), state, np.ones((300, 3)))
    np.testing.assert_allclose(path(played)[-1], problem.centres.mean(0), atol=0.1)


@every_method
def test_nothing_that_a_forgotten_client_sent_goes_on_acting(name):
    rule, online = algorithm(named(name, 1), 3, 3), np.tile([1, 1, 0], (3, 1))
    paths = []
    for centre in 0.0, 100.0:
        problem = Quadratics(np.array([[1.0, 1], [2, 0], [centre, 0]]), np.ones(3))
        first = problem.rounds(rule, START, [[0, 0, 1]])[-1][2]
        # Only the model, which the server's optimiser moves on from, may still show that round.
        stages = {slot: own for slot, own in first.stages.items() if slot != "optimizer"}
        state = rule.forget(replace(first, model=weights(START), stages=stages), 2)
        paths.append(path(problem.rounds(rule, state, online)))
    np.testing.assert_allclose(*paths, atol=1e-9)


@every_mean
def test_the_model_follows_a_target_that_changes(name):
    targets = np.array([[0.7, 0.2, 0.1], [0.0, 0.2, 0.8]])
    problem = Quadratics(PROBLEM.centres[:3], np.ones(3))
    keys = {"server_lr": 0.2} if name in ("fedadam", "fedyogi") else {}
    rule = algorithm(named(name, 1, **keys), 3, 3, steps=1, lr=0.3)
    models = path(problem.rounds(rule, START, np.ones((600, 3)), targets.repeat(300, 0)))
    np.testing.assert_allclose(models[[299, 599]], targets @ problem.centres, atol=1e-3)
