"""Clients with exact gradients, f_n(x) = a_n |x − c_n|² / 2, and rounds over them with no transport."""

from dataclasses import dataclass
from inspect import signature

import numpy as np
import torch

from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.recipes import RECIPES
from fedtide_strategies.state import State

REQUIRED_KEYS = {"amplification": 1.7, "mu": 0.3, "beta": 0.6}


def named(name, period=None, **keys):
    """A recipe, with a value for each key that it requires."""
    if name == "auto with attackers":
        return named("auto", period, attackers=1)
    required = {
        key: REQUIRED_KEYS[key] for key in signature(RECIPES[name]).parameters if key in REQUIRED_KEYS
    }
    if name in ("trimmed-mean", "krum"):
        required["attackers"] = 1
    recipe = RECIPES[name](**required | keys)
    return recipe.replace(period=period or recipe.period)


def weights(parameters, float_buffers=(), int_buffers=()):
    floats = (torch.tensor(np.array(vector, float)) for vector in (parameters, float_buffers))
    return ModelState(*floats, torch.tensor(int_buffers, dtype=torch.int64))


def update(delta, float_buffers=(), int_buffers=(), examples=10, loss=1.0):
    return Update(*weights(delta, float_buffers, int_buffers), examples, loss)


def algorithm(recipe, clients, per_round, steps=3, lr=0.05, **settings):
    def work(number):
        return LocalWork(number, steps, "full", lr)

    return Algorithm(recipe, clients, per_round, **{"work": work, "dtype": torch.float64} | settings)


@dataclass
class Quadratics:
    centres: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def drawn(cls, random, clients):
        return cls(random.normal(size=(clients, 2)), random.uniform(0.5, 2, clients))

    def gradient(self, client, y):
        return self.curvatures[client] * (y - self.centres[client])

    def replies(self, state, plan, lost=()):
        x = (state.model.parameters if plan.parameters is None else plan.parameters).numpy()
        work, replies = plan.work, {}
        for client in set(plan.asked.tolist()) - set(lost):
            y, shift = x, plan.shifts[client].numpy() if plan.shifts else 0
            for _ in range(work.steps):
                y = y - work.lr * (self.gradient(client, y) + work.mu * (y - x) + shift)
            replies[client] = update(y - x)
        return replies

    def rounds(self, algorithm, start, online, target=None, lost=None):
        """Each round's plan, outcome and resulting state. `target` is one row, or one per round."""
        online = np.asarray(online, bool)
        targets = np.broadcast_to(1 / online.shape[1] if target is None else target, online.shape)
        state, played = start if isinstance(start, State) else algorithm.init(weights(start)), []
        for t, reachable in enumerate(online):
            plan = algorithm.plan(state, reachable, targets[t])
            replies = self.replies(state, plan, () if lost is None else np.flatnonzero(lost[t]).tolist())
            outcome = algorithm.commit(state, plan, replies)
            state = outcome.state
            played.append((plan, outcome, state))
        return played


def path(played):
    """The model after each round."""
    return np.array([state.model.parameters.numpy() for _, _, state in played])


def bits(tree):
    """A value that is equal for two trees only if they hold the same bits. Refuses what cannot be saved."""
    if isinstance(tree, dict):
        assert all(type(key) is str for key in tree)
        return {key: bits(value) for key, value in tree.items()}
    if isinstance(tree, torch.Tensor | np.ndarray):
        array = tree.numpy() if isinstance(tree, torch.Tensor) else tree
        return type(tree), array.dtype, array.shape, array.tobytes()
    assert tree is None or type(tree) in (bool, int, float)
    return repr(tree)
