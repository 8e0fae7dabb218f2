"""The default strategy on clients with the loss |x − c_n|² / 2, whose optimum is Σ p_n c_n."""

import numpy as np
import pytest
import torch

from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.recipes import auto, fedavg, mifa
from fedtide_strategies.stages import auto as stages

LR = 0.1
NOTHING = torch.zeros(0, dtype=torch.float64)


def fleet(clients):
    """Centres that drift along the roster, and an unequal target."""
    random = np.random.default_rng(0)
    target = random.uniform(1, 2, clients)
    return random.normal(size=(clients, 2)) + np.linspace(0, 8, clients)[:, None], target / target.sum()


def play(recipe, online, per_round):
    """The model after each round, and each round's weights."""
    centres, target = fleet(online.shape[1])
    algorithm = Algorithm(recipe, len(target), per_round, lambda round: LocalWork(round, 1, "full", LR))
    state = algorithm.init(ModelState(torch.zeros(2), NOTHING, NOTHING.long()))
    path, weights = [], []
    for reachable in online:
        plan = algorithm.plan(state, reachable, target)
        deltas = LR * (torch.from_numpy(centres) - state.model.parameters)
        replies = {n: Update(deltas[n], NOTHING, NOTHING.long(), 1, 0.0) for n in plan.asked.tolist()}
        outcome = algorithm.commit(state, plan, replies)
        state = outcome.state
        path.append(state.model.parameters.numpy())
        weights.append(outcome.weights)
    return np.array(path), weights


def errors(path, clients):
    centres, target = fleet(clients)
    return np.linalg.norm(path - target @ centres, axis=1)


def test_it_follows_the_documented_rule():
    online = np.random.default_rng(1).random((80, 6)) < [0.9, 0.6, 0.4, 0.2, 0.1, 0.05]
    online[30:60, 1:] = False
    (centres, target), (path, weights) = fleet(6), play(auto(), online, 2)
    x, h, at, heard, fit = np.zeros(2), np.zeros((6, 2)), np.zeros((6, 2)), np.zeros(6), np.zeros(2)
    for round, (reached, counted) in enumerate(zip(path, map(list, weights), strict=True), 1):
        if counted:
            gap, heard[counted] = round - heard[counted], round
            p = target * (heard > 0) / target[heard > 0].sum()
            square, delta = (h * h).sum(1), LR * (centres[counted] - x)
            a = (h * (x - at)).sum(1) / np.where(square, square, 1)
            g = np.maximum(0, 1 - (np.clip(fit[0] / fit[1], 0, 1) if fit[1] else 1) * a)[:, None] * h
            q = 0.7 * p[counted] + 0.3 * p[counted] / p[counted].sum()
            eta = (1 + 0.5 * (1 - p[counted].sum())) * min(1, p[counted] @ gap / 0.1)
            change = (h[counted] * (h[counted] - delta)).sum(1)
            fit = 0.98 * fit + [a[counted] @ change, a[counted] ** 2 @ square[counted]]
            h[counted], at[counted] = delta, x
            x = x + eta * (p @ g + q @ (delta - g[counted]))
        assert reached == pytest.approx(x)


def test_it_is_fedavg_when_everybody_replies():
    online = np.ones((20, 5), bool)
    assert play(auto(), online, 5)[0] == pytest.approx(play(fedavg(), online, 5)[0])


@pytest.mark.parametrize("clients", [6, 60])
def test_it_settles_at_the_optimum_of_a_cycle_that_fedavg_swings_around(clients):
    online = (np.arange(600)[:, None] // 10 % 3) == np.arange(clients) * 3 // clients
    assert errors(play(auto(), online, 2)[0], clients)[-30:].max() < 0.05
    assert errors(play(fedavg(), online, 2)[0], clients)[-30:].max() > 1


def test_a_late_joiner_gets_no_huge_weight_and_is_counted_in():
    online = np.ones((500, 10), bool)
    online[:300, 8:] = False
    path, weights = play(auto(), online, 3)
    assert max(max(round.values()) for round in weights[300:]) < 0.3
    assert errors(path, 10)[299:].max() == pytest.approx(errors(path, 10)[299], rel=0.05)
    assert errors(path, 10)[-1] < 1e-3


def test_a_leaver_stops_pushing():
    # Its one update was made far from the optimum, and plain memory applies that for ever.
    online = np.ones((300, 4), bool)
    online[1:, 3] = False
    assert errors(play(auto(), online, 4)[0], 4)[-1] < errors(play(mifa(), online, 4)[0], 4)[-1] / 3


def test_one_client_cannot_steer_the_model_through_a_long_night():
    online = np.ones((1050, 40), bool)
    online[50:, 1:] = False
    night = errors(play(auto(), online, 4)[0], 40)[50:]
    assert night.max() < 0.5
    assert errors(play(fedavg(), online, 4)[0], 40)[-1] > 4


def test_without_memory_it_still_mends_uneven_rates():
    online = np.random.default_rng(2).random((1500, 40)) < np.geomspace(0.8, 0.08, 40)
    lean, plain = (play(recipe, online, 40)[0][500:] for recipe in (auto().fallback, fedavg()))
    assert errors(lean.mean(0, keepdims=True), 40) < errors(plain.mean(0, keepdims=True), 40) / 5


def test_a_round_reads_no_more_rows_on_a_large_roster(monkeypatch):
    products, dot = [], stages.dot
    monkeypatch.setattr(stages, "dot", lambda *vectors: products.append(1) or dot(*vectors))
    play(auto(), np.ones((200, 500), bool), 5)
    assert 0 < len(products) <= 200 * (4 * 5 + stages.SAMPLED)
