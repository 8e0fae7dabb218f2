"""The stored updates of `auto`, on clients with the loss |x − c_n|² / 2, whose optimum is Σ p_n c_n."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedtide_proto.messages.training import LocalWork
from fedtide_strategies.recipes import auto, fedavg
from fedtide_strategies.round import Base, Need
from fedtide_strategies.stages import cohorts, stored_updates
from fedtide_strategies.stages.auto import StandIns
from fedtide_strategies.stages.server_optimizer import Momentum, Window
from fedtide_strategies.stages.stored_step import respond
from support.quadratics import algorithm, update, weights

OWN, COHORTS = auto().replace(screening=None), auto().fallback.replace(screening=None)
FORMS = pytest.mark.parametrize("recipe", [OWN, COHORTS], ids=["by-client", "by-cohort"])


@pytest.fixture(autouse=True)
def _as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(cohorts, "TABLE_VALUES", 0)


class Fleet:
    """Centres that drift along the roster, and an unequal target. A client's buffer moves to its centre."""

    def __init__(self, recipe, clients, per_round, lr=lambda round: 0.1, dimensions=2):
        random = np.random.default_rng(0)
        self.centres = random.normal(size=(clients, dimensions)) + np.linspace(0, 8, clients)[:, None]
        self.target = random.uniform(1, 2, clients)
        self.rule = algorithm(recipe, clients, per_round, work=lambda t: LocalWork(t, 1, "full", lr(t)))
        self.state = self.rule.init(weights(np.zeros(dimensions), [0], [0]))

    def reply(self, client, work):
        x, (buffer,), (count,) = (vector.numpy() for vector in self.state.model)
        centre = self.centres[client]
        return update(work.lr * (centre - x), [(buffer + centre[0]) / 2], [count + client])

    def plan(self, reachable, busy=()):
        return self.rule.plan(self.state, reachable, self.target / self.target.sum(), busy, len(busy))

    def play(self, online):
        """The model after each round."""
        path = []
        for reachable in online:
            plan = self.plan(reachable)
            replies = {n: self.reply(n, plan.work) for n in plan.asked.tolist()}
            self.result = self.rule.commit(self.state, plan, replies)
            self.state = self.result.state
            path.append(self.state.model.parameters.numpy())
        return np.array(path)

    def optimum(self, clients=slice(None)):
        return np.average(self.centres[clients], 0, self.target[clients])

    def errors(self, online):
        return np.linalg.norm(self.play(online) - self.optimum(), axis=1)

    @property
    def error_of_average(self):
        return np.linalg.norm(self.state.average.parameters.numpy() - self.optimum())


def shifts(rounds, clients, groups=3, stay=10):
    return (np.arange(rounds)[:, None] // stay % groups) == np.arange(clients) * groups // clients


def always(rounds, clients):
    return np.ones((rounds, clients), bool)


def test_a_step_solves_the_documented_equation():
    fleet = Fleet(OWN, 4, 4, dimensions=5)
    fleet.play(always(1, 4))
    p, x = fleet.target / fleet.target.sum(), fleet.state.model.parameters.numpy()
    h, (after,) = 0.1 * fleet.centres, fleet.play([np.arange(4) == 0])
    # The stored updates were computed at 0. λ is fitted to client 0's, and the floor is far below that.
    delta, slope = 0.1 * (fleet.centres[0] - x), h[0] @ x / (h[0] @ h[0]) * h[0]
    cosine = (delta @ h[0]) ** 2 / (delta @ delta * (h[0] @ h[0]))
    decay = max(slope @ (h[0] - delta) / (slope @ slope), min(0.4, 4 * (1 - cosine)))
    left = np.maximum(0, 1 - decay * (h @ after) / (h * h).sum(1))
    size = min(4, (1 + 0.5 * (1 - p[0])) / p[0])
    assert after - x == pytest.approx(size * (p[0] * delta + (p * left)[1:] @ h[1:]), rel=1e-6)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 7))
def test_the_response_of_the_absent_is_the_one_that_enumeration_finds(seed, count, dimensions):
    random = np.random.default_rng(seed)
    h = random.normal(size=(count, dimensions)) * 10.0 ** random.uniform(-3, 3, (count, 1))
    w, taken, products = random.uniform(0.01, 2, count), random.normal(size=count) * 3, h @ h.T
    matrix, wanted = (
        np.eye(count) + 0.7 * (w / products.diagonal())[:, None] * products,
        w * (1 - 0.7 * taken),
    )
    for active in map(np.array, product([False, True], repeat=count)):
        u = np.zeros(count)
        u[active] = np.linalg.solve(matrix[active][:, active], wanted[active])
        if (u >= 0).all() and (matrix @ u >= wanted)[~active].all():
            break
    assert respond(products, w, taken, 0.7) == pytest.approx(u, rel=1e-6, abs=1e-9)


@FORMS
@pytest.mark.parametrize("clients", [1, 5, 40])
def test_it_is_fedavg_when_everybody_replies(recipe, clients):
    ours, theirs = Fleet(recipe, clients, clients), Fleet(fedavg(), clients, clients)
    assert ours.play(always(60, clients)) == pytest.approx(theirs.play(always(60, clients)), rel=1e-12)
    torch.testing.assert_close(ours.state.model, theirs.state.model, rtol=1e-12, atol=0)
    torch.testing.assert_close(ours.state.average, theirs.state.average, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("recipe", "clients", "per_round", "within"),
    [(OWN, 3, 1, 1e-3), (OWN, 6, 1, 1e-3), (COHORTS, 3, 1, 1e-3), (OWN, 600, 20, 0.2)],
)
def test_it_settles_at_the_optimum_of_a_cycle_that_fedavg_swings_around(recipe, clients, per_round, within):
    online = shifts(450, clients)
    assert Fleet(recipe, clients, per_round).errors(online)[-30:].max() < within
    assert Fleet(fedavg(), clients, per_round).errors(online)[-30:].max() > 1


@pytest.mark.parametrize(("recipe", "clients", "within"), [(OWN, 10, 1e-3), (COHORTS, 40, 0.25)])
def test_it_corrects_uneven_rates(recipe, clients, within):
    online = np.random.default_rng(2).random((800, clients)) < np.geomspace(0.8, 0.08, clients)
    ours, theirs = Fleet(recipe, clients, clients), Fleet(fedavg(), clients, clients)
    ours.play(online), theirs.play(online)
    assert ours.error_of_average < within < 1 < theirs.error_of_average


def test_clients_who_are_seldom_drawn_do_not_hold_the_model_back():
    fleet = Fleet(OWN, 10_000, 10, lr=lambda round: 0.02)
    fleet.play(always(300, 10_000))
    assert fleet.error_of_average < 0.3


@pytest.mark.parametrize(("recipe", "clients", "within"), [(OWN, 10, 1e-3), (COHORTS, 50, 0.15)])
def test_a_late_joiner_is_counted_in_without_a_jolt(recipe, clients, within):
    fleet, online = Fleet(recipe, clients, clients * 3 // 10), always(500, clients)
    online[:300, clients * 8 // 10 :] = False
    errors = fleet.errors(online)
    assert errors[300:].max() < 1.2 * errors[290:300].max()
    assert fleet.error_of_average < within


def test_one_outage_does_not_raise_a_clients_weight_afterwards():
    fleet, online = Fleet(COHORTS, 40, 40), always(205, 40)
    online[3:200, 0] = False
    fleet.play(online)
    assert fleet.result.weights[0] == pytest.approx(fleet.target[0] / fleet.target.sum())


def test_a_leaver_is_stood_in_for():
    online = always(300, 4)
    online[8:, 3] = False
    assert Fleet(OWN, 4, 4).errors(online)[-1] < Fleet(fedavg(), 4, 4).errors(online)[-1] / 3


@pytest.mark.parametrize("clients", [20, 40])
def test_one_client_cannot_steer_the_model_through_a_long_night(clients):
    online = always(550, clients)
    online[50:, 1:] = False
    assert Fleet(OWN, clients, 4).errors(online)[50:].max() < 1.5
    assert Fleet(fedavg(), clients, 4).errors(online)[-1] > 4


@FORMS
@pytest.mark.parametrize("lr", [lambda t: 0.1 * 0.99**t, lambda t: 0.1 if t < 200 else 0.002])
def test_stored_updates_follow_the_step_size(recipe, lr):
    assert Fleet(recipe, 3, 1, lr).errors(shifts(400, 3))[-30:].max() < 0.05


@FORMS
@pytest.mark.parametrize("stages", [{"optimizer": Momentum(0.3, 0.5)}, {"window": Window(0.5)}])
def test_it_composes_with_a_server_optimiser_or_a_window(recipe, stages):
    assert Fleet(recipe.replace(period=10, **stages), 3, 1).errors(shifts(600, 3))[-30:].max() < 0.01


@pytest.mark.parametrize(
    ("recipe", "clients", "within"), [(OWN, 10, 1e-3), (COHORTS, 10, 0.3), (OWN, 60, 0.3)]
)
def test_slow_clients_keep_their_share_in_buffered_rounds(recipe, clients, within):
    fleet, seconds, at_work, now = Fleet(recipe, clients, clients), np.geomspace(1, 10, clients), {}, 0
    for _ in range(600):
        plan = fleet.plan(np.ones(clients, bool), list(at_work))
        base = Base(plan.round.number, fleet.state.model.parameters)
        at_work |= {n: (now + seconds[n], fleet.reply(n, plan.work), base) for n in plan.asked.tolist()}
        arrived = {n: at_work.pop(n) for n in sorted(at_work, key=lambda n: at_work[n][0])[: clients // 5]}
        now = max(time for time, _, _ in arrived.values())
        late = {n: own for n, (_, _, own) in arrived.items() if own is not base}
        replies = {n: reply for n, (_, reply, _) in arrived.items()}
        fleet.state = fleet.rule.commit(fleet.state, plan, replies, late=late).state
    assert fleet.error_of_average < within


@FORMS
def test_a_late_update_counts_for_what_is_left_of_it(recipe):
    fleet = Fleet(recipe, 1, 1, dimensions=1)
    base, stale = Base(1, fleet.state.model.parameters), fleet.reply(0, fleet.rule.work(1))
    fleet.play(always(10, 1))
    x, plan = fleet.state.model.parameters.item(), fleet.plan(np.ones(1, bool), [0])
    after = fleet.rule.commit(fleet.state, plan, {0: stale}, late={0: base}).state
    assert after.model.parameters.item() - x == pytest.approx(0.1 * (fleet.centres[0, 0] - x))


@pytest.mark.parametrize(("recipe", "clients"), [(OWN, 3), (OWN, 6), (COHORTS, 3), (COHORTS, 6)])
def test_a_forgotten_client_leaves_the_others_to_their_own_optimum_until_it_is_counted(recipe, clients):
    fleet = Fleet(recipe, clients, clients)
    fleet.play(shifts(90, clients))
    fleet.state = fleet.rule.forget(fleet.state, clients - 1)
    for state in fleet.state.stages["aggregation"]["stored"], fleet.state.stages["buffers"]:
        assert {*np.concatenate([*state["senders"].values()])} <= {*range(clients - 1)}
    others = np.arange(clients) < clients - 1
    assert fleet.play(shifts(450, clients) & others)[-1] == pytest.approx(fleet.optimum(others), abs=0.01)
    assert fleet.state.model.float_buffers.item() == pytest.approx(fleet.optimum(others)[0], abs=0.05)
    assert fleet.errors(shifts(600, clients))[-1] < 0.02


def test_a_forgotten_client_is_not_stood_in_for_merely_because_it_is_reachable():
    fleet = Fleet(COHORTS, 40, 2)
    fleet.play(always(1, 40))
    client = next(iter(fleet.result.weights))
    fleet.state = fleet.rule.forget(fleet.state, client)
    fleet.play(always(5, 40))
    assert not fleet.state.stages["aggregation"]["stored"]["shares"][:, client].any()
    assert fleet.state.stages["buffers"]["place"][client] == -1


def test_a_roster_that_grows_past_the_small_form_keeps_what_it_remembered():
    fleet = Fleet(OWN, 90, 30)
    whole, target = fleet.rule, fleet.target
    fleet.rule, fleet.target = replace(whole, clients=60), target[:60]
    fleet.state = fleet.rule.init(fleet.state.model)
    fleet.play(shifts(200, 60, groups=2))
    fleet.rule, fleet.target, fleet.state = whole, target, fleet.rule.grow(fleet.state, 30)
    path = fleet.play(shifts(400, 90))
    assert abs(path[:20] - fleet.optimum(slice(60))).max() < 0.1
    assert path[-1] == pytest.approx(fleet.optimum(), abs=0.05)
    assert len(fleet.state.stages["aggregation"]["stored"]["vectors"]) == 24


def test_the_bounded_form_needs_only_cohort_sums():
    assert Need.SINGLE_UPDATES not in COHORTS.needs
    assert Need.SINGLE_UPDATES in OWN.needs
    random, fleet = np.random.default_rng(3), Fleet(COHORTS, 12, 4)
    for reachable in random.random((120, 12)) < np.geomspace(0.9, 0.2, 12):
        plan, state = fleet.plan(reachable), fleet.state
        replies = {n: fleet.reply(n, plan.work) for n in plan.asked.tolist()}
        of_all = fleet.rule.commit(state, plan, replies).weights
        replies = {n: reply for n, reply in replies.items() if random.random() < 0.7}
        result = fleet.rule.commit(state, plan, replies)
        fleet.state, q = result.state, np.array(list(result.weights.values()))
        if replies:
            before = np.array([of_all[n] for n in replies])
            assert q == pytest.approx(before / before.sum())
            delta = q @ np.array([reply.delta.numpy() for reply in replies.values()])
            floats, integers = q @ [[r.float_buffers.item(), r.int_buffers.item()] for r in replies.values()]
            means = dict.fromkeys(replies, update(delta, [floats], [round(integers)]))
            summed = fleet.rule.commit(state, plan, means).state
            torch.testing.assert_close(summed.model, fleet.state.model)
            stored, expected = (own.stages["aggregation"]["stored"] for own in (summed, fleet.state))
            torch.testing.assert_close(stored["vectors"], expected["vectors"])


def test_a_large_roster_costs_no_more_vectors_or_inner_products(monkeypatch):
    products, dot = [], stored_updates.dot
    monkeypatch.setattr(stored_updates, "dot", lambda *vectors: products.append(1) or dot(*vectors))
    fleet = Fleet(OWN, 5000, 10, dimensions=50)
    fleet.play(shifts(200, 5000))
    assert 0 < len(products) <= 200 * 3 * 25
    assert len(fleet.state.stages["aggregation"]["stored"]["vectors"]) == 24
    assert len(fleet.state.stages["buffers"]["rows"]) <= 24


def test_a_few_clients_keep_their_own_stand_ins_in_two_spare_copies():
    fleet = Fleet(OWN.within(4, 0.5), 6, 2)
    assert fleet.errors(shifts(300, 6))[-30:].max() < 0.01
    assert sorted(set(fleet.state.stages["aggregation"]["stored"]["owners"])) == list(range(6))
    assert len(fleet.state.stages["aggregation"]["stored"]["vectors"]) == 8


@pytest.mark.parametrize(
    ("budget", "size", "copies"), [(4, 0.1, 24), (4, 0.5, 8), (4, 9, 1), (1e-9, 1e-6, 12), (1e-9, 0.01, 5)]
)
def test_the_number_of_copies_shrinks_to_fit_the_budget(budget, size, copies):
    stage = StandIns(few_clients=0).within(budget, size)
    fleet = Fleet(COHORTS.replace(aggregation=stage), 6, 2)
    assert fleet.errors(shifts(300, 6))[-30:].max() < (0.01 if copies > 3 else 3)
    assert len(fleet.state.stages["aggregation"]["stored"]["vectors"]) == copies


def test_buffers_are_the_targets_mean_on_a_middling_roster_with_uneven_rates():
    fleet = Fleet(OWN, 40, 40)
    fleet.play(np.random.default_rng(0).random((300, 40)) < np.repeat([0.1, 0.1, 0.1, 0.9], 10))
    assert fleet.state.model.float_buffers.item() == pytest.approx(fleet.optimum()[0], abs=1e-3)
