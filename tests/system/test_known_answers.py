"""Answers known in closed form, reached through a real server and real client processes."""

import math

import numpy as np
import pytest

from support import bowls


def train(fedtide, experiment, *settings, out="run", processes=("0", "1")):
    changes = [word for setting in settings for word in ("--set", setting)]
    clients = [fedtide.client(experiment, ids, *changes) for ids in processes]
    fedtide.server(experiment, *changes, out=out).succeeds()
    for client in clients:
        client.succeeds()
    return np.array(bowls.point(fedtide.folder / out))


def test_local_steps_drift_away_from_the_optimum(fedtide, tmp_path):
    a, lr = 0.25, 0.04
    path = bowls.write(tmp_path, [[0.0], [0.0]], rounds=1, task={"wave": a}, local={"lr": lr})
    assert train(fedtide, path) == pytest.approx(-lr * a * math.sin(lr * a), rel=1e-9)
    assert train(fedtide, path, "local.steps=1", out="one") == pytest.approx(0, abs=1e-15)

    def after_a_round(w, sign):
        for _ in range(2):
            w -= lr * (w + sign * a * (math.cos(w) - math.sin(w)))
        return w

    [w] = train(fedtide, path, "rounds=300", out="long")
    assert (after_a_round(w, 1) + after_a_round(w, -1)) / 2 == pytest.approx(w, abs=1e-12)
    assert w == pytest.approx(-0.00127554998, abs=1e-10)


def test_only_inverse_probability_weights_reach_the_weighted_optimum(fedtide, tmp_path):
    # The optimum of 0.9 w²/2 + 0.1 (w − 2)²/2 is 0.2. FedAvg forgets the weights of a cohort of one.
    clients = {"per_round": 1, "target": [0.9, 0.1]}
    path = bowls.write(
        tmp_path,
        [[0.0], [2.0]],
        1200,
        clients=clients,
        local={"steps": 1},
        evaluation={"average_rate": 0.004},
    )
    for name, optimum in ("fedavg", 1.0), ("horvitz-thompson", 0.2):
        train(fedtide, path, f"strategy.name={name}", out=name)
        assert bowls.point(tmp_path / name, "averaged") == pytest.approx([optimum], rel=0.2)


def test_amplification_reaches_what_no_step_size_can(fedtide, tmp_path):
    centres = [[-1.0, 0.0], [1.0, 0.0], [0.0, math.sqrt(3)]]
    optimum = np.mean(centres, 0)
    path = bowls.write(
        tmp_path,
        centres,
        rounds=15,
        task={"start": [1.0, 2.0]},
        availability={"kind": "cycle", "groups": 3, "rounds_online": 1},
        local={"steps": 5, "lr": 0.005},
        strategy={"name": "amplified", "amplification": 10},
    )
    processes = "0", "1-2"
    assert np.linalg.norm(train(fedtide, path, processes=processes) - optimum) == pytest.approx(
        0.0194, abs=5e-5
    )

    def plain(lr):
        x = np.array([1.0, 2.0])
        for centre in np.tile(centres, (5, 1)):
            x = centre + (x - centre) * (1 - lr) ** 5
        return x

    best = min(np.linspace(0.001, 0.999, 999), key=lambda lr: np.linalg.norm(plain(lr) - optimum))
    reached = train(
        fedtide, path, "strategy.name=fedavg", f"local.lr={best}", out="plain", processes=processes
    )
    assert reached == pytest.approx(plain(best))
    assert np.linalg.norm(reached - optimum) > 0.2
