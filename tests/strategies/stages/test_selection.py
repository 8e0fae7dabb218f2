from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide_strategies.round import Declared
from fedtide_strategies.stages.selection import Balanced
from support import fleets
from support.quadratics import Quadratics, algorithm, named


def play(recipe, online, per_round, target=None, lost=None, **settings):
    clients = online.shape[1]
    problem = Quadratics.drawn(np.random.default_rng(0), clients)
    return problem.rounds(
        algorithm(recipe, clients, per_round, steps=1, **settings), [0, 0], online, target, lost
    )


def asked(played):
    """A rounds × clients table."""
    return np.array([np.isin(range(len(plan.round.target)), plan.asked) for plan, _, _ in played])


def windows(played):
    return [(plan.round.window_start, plan.round.number) for plan, _, _ in played if plan.round.closes_window]


@given(st.integers(1, 4), st.integers(1, 6), st.integers(1, 6), st.integers(1, 5), st.integers(0, 99))
def test_turns_in_a_window_are_as_equal_as_their_number_allows(groups, size, per_round, stay, seed):
    cycle, per_round = groups * stay, min(per_round, size)
    online = fleets.groups(np.random.default_rng(seed), 3 * cycle, groups * size, cycle, groups)
    table = asked(play(named("cycle-scheduled", cycle), online, per_round, seed=seed))
    turns = table.reshape(3, cycle, -1).sum(1)
    assert (table.sum(1) == per_round).all()
    assert np.abs(turns - per_round * stay / size).max() < 1


def test_equal_turns_realise_an_unequal_target():
    random = np.random.default_rng(0)
    online, target = fleets.groups(random, 24, 12, 12, 3), random.dirichlet(np.ones(12))
    played = play(named("cycle-scheduled"), online, 3, target, declared=Declared(cycle=12))
    assert [outcome.notes.imbalance for _, outcome, _ in played[11::12]] == pytest.approx([0, 0], abs=1e-20)


def test_imbalance_is_that_of_the_windows_mean_weights():
    played = play(named("fedavg", 2), np.array([[1, 0, 0], [1, 1, 0]]), 2, [0.5, 0.25, 0.25])
    mean_weights = np.array([1 + 2 / 3, 1 / 3, 0]) / 2
    expected = ((mean_weights - [0.5, 0.25, 0.25]) ** 2 / [0.5, 0.25, 0.25]).sum()
    assert [outcome.notes.imbalance for _, outcome, _ in played] == [None, pytest.approx(expected)]


def test_the_longest_wait_carries_over_from_one_window_to_the_next():
    table = asked(play(named("cycle-scheduled", 2), np.ones((14, 7)), 1))
    assert (table.reshape(2, 7, 7).sum(1) == 1).all()


def test_a_late_joiner_takes_its_share_from_then_on_and_no_more():
    online = np.ones((100, 10), bool)
    online[:60, 0] = False
    turns = asked(play(named("cycle-scheduled", 100), online, 2))[60:].sum(0)
    assert np.abs(turns - 8).max() <= 1


def test_a_client_that_never_replies_is_asked_at_most_twice_as_often():
    lost = np.tile(np.arange(6) == 0, (70, 1))
    assert (
        asked(play(named("cycle-scheduled", 70), np.ones((70, 6)), 1, lost=lost)).sum(0).tolist()
        == [20] + [10] * 5
    )


def test_uniform_selection_is_even_over_the_reachable_and_follows_the_seed():
    online = np.tile(np.arange(6) < 5, (500, 1))
    table = asked(play(named("fedavg"), online, 1, over_select=1))
    assert (table.sum(1) == 2).all()
    assert table.mean(0) == pytest.approx([0.4] * 5 + [0], abs=0.07)
    assert (asked(play(named("fedavg"), online[:20], 2)) == table[:20]).all()
    assert (asked(play(named("fedavg"), online[:20], 2, seed=1)) != table[:20]).any()


class Unaware(Balanced):
    def select(self, state, round):
        return super().select(state, replace(round, learnt_cycle=None))


def test_with_a_learnt_cycle_those_who_leave_first_go_first():
    # Four clients are there for a third of each cycle of 12. Eight more are always there, and can wait.
    online = (np.arange(96)[:, None] % 12 < 4) | (np.arange(12) < 8)
    recipe = named("cycle-scheduled", "auto")
    assert (asked(play(recipe, online, 2))[-12:].sum(0) == 2).all()
    assert (asked(play(recipe.replace(selection=Unaware()), online, 2))[-12:].sum(0) != 2).any()


@pytest.mark.parametrize("seed", range(4))
def test_a_learnt_cycle_changes_no_turn_of_groups_that_do_not_overlap(seed):
    online = fleets.groups(np.random.default_rng(seed), 120, 17 + seed, cycle=15 + seed, count=3)
    recipe = named("cycle-scheduled", "auto")
    played = play(recipe, online, 2)
    assert played[-1][2].stages["selection"]["usual"]
    assert (asked(played) == asked(play(recipe.replace(selection=Unaware()), online, 2))).all()


def test_a_late_joiner_does_not_jump_the_queue_of_a_learnt_cycle():
    online = (np.arange(132)[:, None] % 24 < 12) == (np.arange(12) < 6)
    online[:120, 0] = False
    played = play(named("cycle-scheduled", "auto"), online, 2)
    assert played[120][0].round.learnt_cycle == 24
    turns = asked(played)[120:, 0]
    assert abs(turns.sum() - 12 * 2 / 6) <= 1
    assert not turns[:3].all()


@pytest.mark.parametrize(
    ("period", "settings", "expected"),
    [
        (None, {}, [(1, 4), (5, 8), (9, 12)]),
        (None, {"declared": Declared(cycle=6)}, [(1, 6), (7, 12)]),
        (5, {"declared": Declared(cycle=6)}, [(1, 5), (6, 10)]),
        (5, {"warmup": 7}, [(1, 5), (6, 7), (8, 12)]),
        ("auto", {"declared": Declared(cycle=6)}, [(1, 4), (5, 8), (9, 12)]),
    ],
)
def test_a_window_lasts_the_period_or_the_declared_cycle_or_a_turn_for_everybody(period, settings, expected):
    assert windows(play(named("fedavg", period), np.ones((12, 7)), 2, **settings)) == expected


@pytest.mark.parametrize(("cycle", "length"), [(15, 15), (4, 12)])
def test_an_automatic_window_is_whole_cycles_with_a_turn_for_everybody(cycle, length):
    online = fleets.groups(np.random.default_rng(0), 90, 20, cycle, 4)
    lengths = [end - start + 1 for start, end in windows(play(named("fedavg", "auto"), online, 2))]
    assert (lengths[0], lengths[-2:]) == (10, [length, length])
