import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedtide
from fedtide_client.model.inspection.layout import layout_of
from fedtide_proto.errors import DivergenceError, FedtideError
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.roster.roster import Roster
from fedtide_strategies.round import Miss, Missed
from support import bowls
from support.quadratics import algorithm, named, update, weights

RULE = algorithm(named("fedavg"), 5, 5)


def check(first_test_loss=None, **options):
    roster = Roster("abcde", "uniform")
    roster.join(0, 7)
    return DivergenceCheck(roster, layout_of(torch.nn.Linear(1, 1, bias=False)), first_test_loss, **options)


def result(losses=(), missed=(), reason=Missed.NON_FINITE, delta=0.0):
    state = RULE.init(weights([0]))
    plan = RULE.plan(state, np.ones(5, bool), np.full(5, 0.2))
    updates = {n: update([delta], loss=loss) for n, loss in enumerate(losses)}
    return RULE.commit(state, plan, updates, dict.fromkeys(missed, Miss(reason, "it broke")))


def test_a_model_beyond_its_own_precision_has_diverged():
    check().check_round(result([1], delta=3e38))
    with pytest.raises(DivergenceError, match="overflowed"):
        check().check_round(result([1], delta=4e38))


def test_the_median_training_loss_must_be_huge_in_three_rounds_in_a_row():
    judge = check()
    medians = [[2], [1, 3, 1e30], [1e7], [1e7], [5], [1e7], [1e7]]
    assert [judge.check_round(result(losses)) for losses in medians] == [True, True] + [False] * 5
    with pytest.raises(DivergenceError, match="training loss was 1e"):
        judge.check_round(result([1e7]))


@pytest.mark.parametrize("loss", [math.nan, math.inf, 2.1e6])
def test_a_test_loss_of_a_million_times_the_first_has_diverged(loss):
    check(2.0).check_test_loss(1, 1.9e6)
    with pytest.raises(DivergenceError, match="evaluation loss"):
        check(2.0).check_test_loss(1, loss)


def test_held_out_losses_stop_the_run_only_if_most_of_the_roster_agrees():
    judge = check()
    judge.check_round(result([1]))
    judge.check_client_losses(1, {0: {"loss": 1e30}, 1: {}})
    with pytest.raises(DivergenceError):
        judge.check_client_losses(1, {0: {"loss": 1e30}, 1: {}, 2: {"loss": 1e9}, 3: {"loss": 1}})


def test_one_clients_outlying_held_out_loss_does_not_end_a_healthy_run(tmp_path):
    held_out = bowls.make_task([[0.0], [2.0], [1e9]]).client_data
    task = replace(bowls.make_task([[0.0], [2.0], [4.0]]), test_data=None, client_test_data=held_out)
    run = fedtide.simulate({"rounds": 30, "clients": {"count": 3}}, task=task, out=tmp_path)
    assert bowls.point(tmp_path) == pytest.approx([2], abs=1e-3)
    assert next(iter(run.worst)) == "2"


@pytest.mark.parametrize(
    ("reason", "kind"), [(Missed.NON_FINITE, DivergenceError), (Missed.ERROR, FedtideError)]
)
def test_the_run_stops_once_most_clients_are_rejected_with_no_valid_update_between(reason, kind):
    judge = check()
    for losses, missed in ((), [1, 2]), ([1], ()), ((), [3, 4]), ((), [4]):
        judge.check_round(result(losses, missed, reason))
    with pytest.raises(FedtideError) as stop:
        judge.check_round(result((), [1], reason))
    assert stop.type is kind


def test_a_run_that_cannot_resume_is_stopped_for_rejections_only_while_it_is_untrained():
    rejected = result((), range(5), Missed.ERROR)
    check(resumable=False).check_round(replace(rejected, state=result([1]).state))
    with pytest.raises(FedtideError, match="because it broke"):
        check(resumable=False).check_round(result((), [0], Missed.ERROR))


def test_a_run_in_which_nobody_was_counted_is_no_success():
    with pytest.raises(FedtideError, match="untrained"):
        check().check_end(result().state)
