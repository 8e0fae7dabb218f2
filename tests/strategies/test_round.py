"""The stage protocol, as a user's own stage meets it."""

from dataclasses import replace

import numpy as np
import pytest

import fedtide
from fedtide import InputError, Recipe, Stage, Weighting
from fedtide.stages import Need, Phase
from support import bowls
from support.processes import ledger
from support.quadratics import Quadratics, algorithm, path, weights


class Counting(Weighting):
    def init(self, clients):
        return {"replies": np.ones(clients)}

    def weigh(self, state, round, counted):
        return np.full(len(counted), 0.125)

    def update(self, state, round, asked, counted):
        return {"replies": state["replies"] + np.isin(np.arange(len(state["replies"])), counted)}


class Reversed(Stage):
    phase = Phase.OPTIMIZE

    def init(self, clients):
        return {"rounds": 0}

    def apply(self, state, step):
        step.direction = -step.direction
        return {"rounds": state["rounds"] + 1}


PROBLEM = Quadratics(np.ones((2, 1)), np.ones(2))


def test_a_stage_in_a_new_slot_runs_in_its_phase_and_starts_afresh_in_an_older_state():
    before = PROBLEM.rounds(algorithm(Recipe(), 2, 2, steps=1, lr=0.5), [0], [[1, 1]])[-1][2]
    played = PROBLEM.rounds(algorithm(Recipe(mine=Reversed()), 2, 2, steps=1, lr=0.5), before, [[1, 1]])
    assert (path(played).item(), played[-1][2].stages["mine"]) == (0.25, {"rounds": 1})


def test_a_roster_change_is_refused_by_the_name_of_a_stage_that_cannot_follow_it():
    rule = algorithm(Recipe(weighting=Counting()), 2, 2)
    for change in rule.grow, rule.forget:
        with pytest.raises(InputError, match="the stage Counting"):
            change(rule.init(weights([0])), 1)


def test_per_client_arrays_grow_and_forget_from_their_first_values():
    stage = Counting()
    stage.per_client = ("replies",)
    rule = algorithm(Recipe(weighting=stage), 2, 2)
    state = rule.grow(PROBLEM.rounds(rule, [0], np.ones((3, 2)))[-1][2], 1)
    assert replace(rule, clients=3).forget(state, 0).stages["weighting"]["replies"].tolist() == [1, 4, 1]


def test_a_slot_refuses_the_wrong_kind_of_stage():
    with pytest.raises(InputError, match="`selection` must be an instance of Selection"):
        Recipe(selection=Counting())


def test_what_a_stage_needs_decides_what_is_refused(tmp_path):
    stage = Reversed()
    stage.needs = Need.PLAIN_SGD | Need.LOCAL_STEP
    with pytest.raises(InputError, match=r"Remove local\.momentum"):
        fedtide.simulate(
            bowls.experiment([[0.0]], local={"momentum": 0.9}), recipe=Recipe(mine=stage), out=tmp_path
        )
    with pytest.raises(InputError, match="an ordinary ClientApp would not"):
        fedtide.flower.Strategy(Recipe(mine=stage), clients=2)


def test_a_users_weighting_is_kept_when_auto_is_over_its_memory_budget(tmp_path):
    experiment = bowls.experiment(
        [[0.0], [1.0]], 2, strategy={"name": "auto"}, server={"memory_budget_gb": 1e-12}
    )
    fedtide.simulate(experiment, weighting=Counting(), out=tmp_path)
    assert [line["weights"] for line in ledger(tmp_path)] == [{"0": 0.125, "1": 0.125}] * 2


def test_an_own_stage_can_extend_what_it_inherits():
    class Counting(fedtide.Weighting):
        per_client = ("rate",)

        def init(self, clients):
            return {"rate": np.ones(clients), "members": clients}

        def weigh(self, state, round, counted):
            return round.target[counted]

        def grow(self, state, added):
            return {**super().grow(state, added), "members": state["members"] + added}

    stage = Counting()
    state = stage.forget(stage.grow({"rate": np.array([5.0, 6.0]), "members": 2}, 1), 0)
    assert (state["rate"].tolist(), state["members"], stage.working_vectors(3, 3)) == ([1, 6, 1], 3, 0)
