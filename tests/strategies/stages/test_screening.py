"""Whom screening sets aside, on clients with the loss |x − centre|² / 2."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide_strategies.round import Miss, Missed
from fedtide_strategies.stages.screening import Screening
from support.quadratics import Quadratics, algorithm, named, path, update, weights


def play(centres, start, online, name="auto", ratio=10):
    problem = Quadratics(np.array(centres, float)[:, None], np.ones(len(centres)))
    rule = algorithm(named(name).replace(screening=Screening(ratio)), len(centres), len(centres), lr=0.2)
    return problem.rounds(rule, [start], online)


def aside(played):
    return [result.set_aside.tolist() for _, result, _ in played]


class Fleet:
    """Four clients under MIFA, whose replies are made by hand."""

    def __init__(self, buffers=()):
        self.rule = algorithm(named("mifa").replace(screening=Screening()), 4, 4)
        self.state = self.rule.init(weights([1], buffers))

    def round(self, *updates, missed=None):
        plan = self.rule.plan(self.state, np.ones(4, bool), np.full(4, 0.25))
        replies = {
            n: own if not isinstance(own, int | float) else update([own]) for n, own in enumerate(updates)
        }
        result = self.rule.commit(self.state, plan, replies, missed)
        moved, self.state = (result.state.model.parameters - self.state.model.parameters).item(), result.state
        return result.set_aside.tolist(), pytest.approx(moved)


@pytest.mark.parametrize("start", [-3, 0])
def test_an_honest_minority_keeps_its_pull_while_the_others_converge(start):
    played = play([0] * 9 + [10], start, np.ones((200, 10)))
    assert not any(aside(played))
    assert path(played)[-1] == pytest.approx(1)


def test_a_shift_that_returns_to_a_converged_model_is_counted():
    assert not any(
        aside(play([0, 0, 10, 10], 3, np.repeat([[1, 1, 0, 0], [0, 0, 1, 1]] * 2, 80, 0), "fedavg"))
    )


@given(st.lists(st.floats(1, 9.9), min_size=1, max_size=8), st.randoms())
def test_clients_whose_first_updates_are_within_the_ratio_are_never_set_aside(centres, random):
    online = [[True] * len(centres)] + [[random.random() < 0.4 for _ in centres] for _ in range(30)]
    assert not any(aside(play(centres, 0, online, "fedavg")))


@pytest.mark.parametrize("name", ["auto", "fedavg", "mifa", "scaffold"])
def test_two_far_clients_are_kept_out_from_round_one(name):
    played = play([1, 2, 3, 500, -800], 0, np.ones((150, 5)), name)
    assert aside(played) == [[3, 4]] * 150
    assert path(played)[-1] == pytest.approx(2, abs=1e-3)


def test_a_larger_ratio_lets_a_far_client_in():
    assert path(play([1, 2, 3, 498], 0, np.ones((80, 4)), ratio=1000))[-1] == pytest.approx(126)


def test_a_far_client_that_is_first_and_alone_does_not_reach_the_model():
    played = play([1e4, 1, 2, 3], 0.5, np.tile(np.eye(4), (30, 1)).repeat(2, 0), "fedavg")
    assert played[0][1].missed[0].reason == Missed.UNCONFIRMED
    assert aside(played)[-1] == [0]
    assert abs(path(played)).max() < 3


@given(st.permutations(range(5)), st.sampled_from([0, 0.5]), st.sampled_from(["auto", "fedavg", "mifa"]))
def test_who_is_set_aside_does_not_depend_on_who_came_first(order, start, name):
    online = np.tile(np.eye(5)[order].repeat(2, 1).repeat(4, 0), (6, 1))
    played = play([45, 50, 1, 1.5, 2, 2.5, 1, 2, 3, 2], start, online, name)
    assert aside(played)[-1] == [0, 1]
    assert abs(path(played)[20:]).max() < 4


def test_a_few_far_clients_that_were_drawn_first_from_a_large_shift_are_found():
    online = np.tile(np.repeat(np.eye(4), 25, 1).repeat(10, 0), (8, 1))
    problem = Quadratics(np.r_[np.full(25, 40.0), np.linspace(1, 3, 75)][:, None], np.ones(100))
    played = problem.rounds(algorithm(named("auto"), 100, 5, lr=0.2), [0.5], online)
    assert aside(played)[-1] == list(range(25))
    assert path(played)[-1] == pytest.approx(2, abs=0.05)


def test_a_ladder_of_ever_larger_clients_does_not_raise_the_bound():
    played = play([1] * 7 + [3, 9, 27, 81, 243], 0, np.ones((60, 12)))
    assert aside(played) == [[9, 10, 11]] * 60
    assert path(played)[-1] == pytest.approx(19 / 9)


def test_a_newcomer_at_a_converged_model_is_counted():
    online = np.ones((30, 5))
    online[:10, 4] = 0
    assert not any(aside(play([5, 5.001, 4.999, 5, 8], 5, online)))


def test_a_minority_that_is_drawn_before_the_majority_has_converged_is_counted():
    problem = Quadratics(np.r_[np.zeros(5), np.full(95, 10.0)][:, None], np.ones(100))
    assert not any(aside(problem.rounds(algorithm(named("auto"), 100, 2, lr=0.2), [0], np.ones((150, 100)))))


def test_a_loss_that_sums_over_a_large_clients_examples_is_no_fault():
    assert Fleet().round(1, 1, 1, update([500], examples=5000, loss=500)) == ([], 125.75)


def test_a_stored_update_stops_acting_at_once_and_a_repaired_client_comes_back_ever_more_slowly():
    fleet = Fleet()
    assert fleet.round(1, 1, 1, 2) == ([], 1.25)
    assert fleet.round(1, 1, 1, 50) == ([3], 0.75)
    assert fleet.round(1, 1, 1, 2) == ([], 1.25)
    assert fleet.round(1, 1, 1, missed={3: Miss(Missed.NON_FINITE, "")}) == ([3], 0.75)
    assert [fleet.round(1, 1, 1, 2) for _ in range(2)] == [([3], 0.75), ([], 1.25)]


@pytest.mark.parametrize("far", [update([1], [1e4, -math.inf]), update([1], [1, -math.inf], loss=1e4)])
def test_buffers_and_losses_are_screened_too(far):
    assert Fleet([1, -math.inf]).round(*[update([1], [1, -math.inf])] * 3, far) == ([3], 0.75)


def test_an_update_that_is_longer_because_it_took_more_steps_is_counted():
    longer = update([100])
    object.__setattr__(longer, "steps", 300)
    assert Fleet().round(1, 1, 1, longer) == ([], 25.75)


def test_far_clients_that_are_most_of_those_heard_so_far_are_found_later():
    played = play(
        [45, 50, 55, 60, 1, 2, 3, 1, 2, 3], 0.1, np.tile(np.eye(5).repeat(2, 1).repeat(4, 0), (6, 1))
    )
    assert aside(played)[-1] == [0, 1, 2, 3]
    assert path(played)[-1] == pytest.approx(2, abs=0.01)


def test_a_few_far_clients_with_a_head_start_do_not_speak_for_the_newcomers():
    online = np.ones((150, 100))
    online[:9, 5:] = 0
    problem = Quadratics(np.r_[np.full(5, 90.0), np.linspace(1, 3, 95)][:, None], np.ones(100))
    assert aside(problem.rounds(algorithm(named("auto"), 100, 2, lr=0.2), [0], online))[-1] == [0, 1, 2, 3, 4]
