from copy import deepcopy
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide_strategies.periods import history
from support import fleets
from support.quadratics import bits


def observed(online):
    return reduce(history.observe, online, history.init(online.shape[1]))


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 40)), min_size=2, max_size=6), st.integers(0, 99)
)
def test_unequal_groups_with_unequal_turns_give_their_cycle_exactly(groups, offset):
    sizes, stays = zip(*groups, strict=True)
    turn, group = (np.repeat(range(len(groups)), counts) for counts in (stays, sizes))
    online = turn[(np.arange(max(3 * len(turn), 16)) + offset) % len(turn), None] == group
    assert history.cycle_of(online) == len(turn)


@pytest.mark.parametrize("cycle", [2, 3, 7, 20, 97, 500, 1_009])
def test_two_clean_cycles_are_enough_for_a_fleet(cycle):
    online = fleets.groups(np.random.default_rng(0), 2 * cycle, 250, cycle)
    assert history.cycle_of(online) == cycle
    assert history.cycle_of(online[: cycle * 3 // 2]) is None


@pytest.mark.parametrize("clients", [1, 2, 100_000])
def test_one_client_is_enough_to_make_a_cycle(clients):
    online = np.ones((69, clients), bool)
    online[:, -1] = np.arange(69) % 23 < 9
    assert history.cycle_of(online) == 23


def test_the_longest_cycle_is_found_clean_and_with_drop_outs():
    random, rounds = np.random.default_rng(0), 4 * history.LONGEST
    assert history.cycle_of(fleets.groups(random, rounds // 2 + 7, 10, history.LONGEST)) == history.LONGEST
    assert history.cycle_of(fleets.thinned(random, rounds, 10, history.LONGEST)) == pytest.approx(
        history.LONGEST, 0.1
    )


def test_an_outage_and_a_leaver_cost_no_precision():
    online = fleets.groups(np.random.default_rng(0), 5_000, 50, 1_003)
    online[1_500:1_530], online[2_700:, 3] = False, False
    assert history.cycle_of(online) == 1_003


@pytest.mark.parametrize("fleet", fleets.NOISY)
@pytest.mark.parametrize("cycle", [5, 24, 170])
def test_a_noisy_cycle_is_found_within_a_tenth_and_never_as_a_multiple(fleet, cycle):
    for seed in range(3):
        online = fleet(np.random.default_rng(seed), 25 * cycle, 100, cycle)
        assert history.cycle_of(online) == pytest.approx(cycle, rel=0.1)


def test_a_replayed_trace_gives_the_day_inside_it():
    assert history.cycle_of(np.tile(fleets.diurnal(np.random.default_rng(0), 14 * 24, 100, 24), (4, 1))) == 24


def test_one_flickering_client_does_not_hide_the_fleets_cycle():
    online = fleets.thinned(np.random.default_rng(0), 1_000, 50, 100, rate=0.95)
    online[:, 0] = np.arange(1_000) % 2
    assert history.cycle_of(online) == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize("fleet", fleets.ACYCLIC)
@pytest.mark.parametrize("clients", [5, 250])
def test_no_cycle_is_found_where_there_is_none(fleet, clients):
    for seed, rounds in enumerate([0, 1, 40, 100, 200, 400, 800, 1_600]):
        assert history.cycle_of(fleet(np.random.default_rng(seed), 1_600, clients)[:rounds]) is None


def test_a_cycle_is_learnt_soon_after_its_second_repeat_then_relearnt_then_forgotten():
    random = np.random.default_rng(0)
    state = observed(fleets.groups(random, 47, 20, 20))
    assert history.learnt(state) == 20
    state = reduce(history.observe, fleets.groups(random, 600, 20, 35), state)
    assert history.learnt(state) == 35
    state = reduce(history.observe, fleets.always(random, 4_000, 20), state)
    assert history.learnt(state) is None


def test_observing_writes_into_no_state_and_resumes_to_the_same_bits():
    state = history.init(70)
    for reachable in fleets.thinned(np.random.default_rng(0), 300, 70, 20):
        before, saved = bits(state), deepcopy(state)
        after = history.observe(state, reachable)
        assert bits(state) == before
        assert bits(history.observe(saved, reachable)) == bits(after)
        state = after
    assert history.learnt(state) == 20


def test_the_state_stays_small_however_long_the_run():
    state = observed(fleets.bernoulli(np.random.default_rng(0), 12_000, 100))
    # Unbounded, the finest level alone would hold 3 MB.
    assert sum(array.nbytes for array in [*state["levels"].values(), state["pending"]]) < 1.4e6
