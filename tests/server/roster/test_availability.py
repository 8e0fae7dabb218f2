import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_server.roster.availability import Bernoulli, Cycle, Markov, Recorded, Schedule, blocks
from fedtide_strategies.algorithm import Algorithm, Plan
from fedtide_strategies.recipes import fedavg, horvitz_thompson
from fedtide_strategies.round import Declared

rates = st.lists(st.floats(0.05, 1), min_size=1, max_size=4).map(np.array)


def subsets(chances):
    """Every outcome of independent events, with its probability."""
    for outcome in itertools.product([False, True], repeat=len(chances)):
        yield (
            np.array(outcome, bool),
            math.prod(c if o else 1 - c for c, o in zip(chances, outcome, strict=True)),
        )


def expected_direction(recipe, schedule, situations, cohort, target):
    """E[d] over who is online, who is asked and whose reply is lost, when Δ_n is unit vector n."""
    size, nothing = len(target), torch.zeros(0)
    declared = Declared(None, schedule.inclusion_probability(cohort, uniform=True))
    algorithm = Algorithm(recipe, size, cohort, lambda round: LocalWork(round, 1, 1, 0.1), declared=declared)
    state = algorithm.init(ModelState(torch.zeros(size), nothing, nothing.long()))
    units = [Update(unit, nothing, nothing.long(), 1, 0.0) for unit in torch.eye(size, dtype=torch.float64)]
    total = np.zeros(size)
    for online, chance in situations:
        plan = algorithm.plan(state, online, target)
        cohorts = list(itertools.combinations(np.flatnonzero(online), len(plan.asked)))
        for asked in (np.array(members, np.int64) for members in cohorts):
            for arrived, luck in subsets([1 - schedule.lost] * len(asked)):
                replies = {int(n): units[n] for n in asked[arrived]}
                after = algorithm.commit(state, Plan(plan.round, asked, plan.work, {}), replies).state
                total += chance * luck / len(cohorts) * after.model.parameters.numpy()
    return total


@given(rates, st.integers(1, 4), st.sampled_from([0.0, 0.25]))
def test_horvitz_thompson_is_unbiased_over_availability_selection_and_loss(rate, cohort, lost):
    target = np.arange(1, len(rate) + 1) / sum(range(len(rate) + 1))
    schedule = Schedule(Bernoulli(rate, 0), lost=lost)
    direction = expected_direction(
        horvitz_thompson(), schedule, subsets(rate), min(cohort, len(rate)), target
    )
    assert direction == pytest.approx(target, abs=1e-12)


def test_the_same_enumeration_finds_fedavg_and_the_online_rate_alone_biased():
    rate, target = np.array([0.9, 0.5, 0.1]), np.full(3, 1 / 3)
    for recipe in fedavg(), horvitz_thompson(list(rate)):
        direction = expected_direction(recipe, Schedule(Bernoulli(rate, 0)), subsets(rate), 1, target)
        assert np.abs(direction - target).max() > 0.1


@pytest.mark.parametrize("replayed", [False, True])
def test_horvitz_thompson_is_unbiased_over_a_cycle_of_unequal_groups(replayed):
    cycle, target = Cycle(blocks(5, 2), 2), np.array([0.1, 0.2, 0.3, 0.15, 0.25])
    situations = [(cycle.online(round), 1 / 4) for round in range(1, 5)]
    schedule = Schedule(Recorded(cycle.online, 4) if replayed else cycle)
    assert expected_direction(horvitz_thompson(), schedule, situations, 2, target) == pytest.approx(target)


def test_a_large_rosters_probabilities_add_up_to_the_cohort():
    rate = np.random.default_rng(0).choice([0.5, 0.3, 0.02], 50_000)
    assert Bernoulli(rate, 0).inclusion_probability(100, uniform=True).sum() == pytest.approx(100)


def test_a_cycle_starts_with_the_first_block_unless_offset():
    def first_online(cycle):
        return [int(np.argmax(cycle.online(round))) for round in range(1, 8)]

    assert first_online(Cycle(blocks(6, 3), 2)) == [0, 0, 2, 2, 4, 4, 0]
    assert first_online(Cycle(blocks(6, 3), 2, offset=1)) == [0, 2, 2, 4, 4, 0, 0]


def test_markov_spells_have_the_given_lengths_and_do_not_depend_on_earlier_calls():
    def chain():
        return Markov(np.full(200, 4.0), np.full(200, 12.0), seed=1)

    used = chain()
    online = np.array([used.online(round) for round in range(1, 601)])
    assert online.mean() == pytest.approx(4 / 16, rel=0.05)
    assert online[:-1].sum() / (online[:-1] & ~online[1:]).sum() == pytest.approx(4, rel=0.05)
    assert (chain().online(400) == online[399]).all()
    assert (used.online(7) == online[6]).all()
