"""A recipe holds no more model-sized vectors than it declares, which the memory estimate relies on."""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedtide.runtime.memory_estimate import SERVER_COPIES
from fedtide_proto.messages.training import DeferredUpdate
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.privacy.accounting import Mechanism
from fedtide_strategies.privacy.noise import TurnBounds
from fedtide_strategies.privacy.recipes import private_auto
from fedtide_strategies.privacy.stages import NoisyMean, TurnLimits
from support.methods import METHODS
from support.quadratics import algorithm, named

SIZE, ROUNDS, CYCLE = 1009, 45, 9
LOOP_COPIES = 2
"""The model as it was sent, and the last good one."""


class LiveVectors(TorchDispatchMode):
    """Counts the tensors that are alive, in float32 copies of the model."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.live:
            self.live[id(storage)] = storage.nbytes() // (4 * SIZE)
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def delta(seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(seed))


def peak_of(rule):
    """With three shifts of clients, whose replies wait on disk as a large model's do."""
    none, clients = (torch.zeros(0), torch.zeros(0, dtype=torch.int64)), np.arange(rule.clients)
    with LiveVectors() as vectors:
        state = rule.init(ModelState(torch.ones(SIZE), *none))
        for number in range(ROUNDS):
            online = clients % 3 == number % CYCLE // 3
            plan = rule.plan(state, online, np.full(len(clients), 1 / len(clients)))
            plan = replace(plan, round=replace(plan.round, learnt_cycle=CYCLE))
            loads = {n: partial(delta, 100 * number + n) for n in plan.asked.tolist()}
            replies = {n: DeferredUpdate(load, *none, 1, 1.0, 1, {}) for n, load in loads.items()}
            state = rule.commit(state, plan, replies).state
            del plan
    return vectors.peak


def private(cohort):
    mechanism = Mechanism.calibrated(TurnBounds(ROUNDS, 3, ROUNDS // 3), 8, 1e-5)
    return private_auto().replace(turns=TurnLimits(mechanism.limits), noise=NoisyMean(mechanism, 1, cohort))


@pytest.mark.parametrize(("clients", "cohort"), [(3, 1), (12, 4), (36, 12)])
@pytest.mark.parametrize("name", [*METHODS, "private"])
def test_a_round_stays_within_the_declared_copies(name, clients, cohort):
    recipe = private(cohort) if name == "private" else named(name, CYCLE)
    peak = peak_of(algorithm(recipe, clients, cohort, dtype=torch.float32, in_place=True))
    declared = recipe.vectors(clients) + recipe.working_vectors(clients, cohort)
    assert 4 < peak <= SERVER_COPIES - LOOP_COPIES + declared
