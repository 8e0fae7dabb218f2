"""A method of one's own: MIFA's remembered updates, with Nesterov momentum on the server.

fedtide simulate examples/own_method
fedtide compare examples/own_method --strategies fedavg,mifa,method.py:nesterov_mifa
"""

import fedtide
from fedtide.stages import LastUpdates, Target


class Nesterov(fedtide.ServerOptimizer):
    def __init__(self, momentum):
        self.momentum = momentum

    def step(self, state, round, direction):
        # New tensors: the old state may still be on its way into a checkpoint.
        velocity = self.momentum * state.get("velocity", 0) + direction
        return direction + self.momentum * velocity, {"velocity": velocity}


def nesterov_mifa(momentum: float = 0.5):
    """Its parameters are its keys under [strategy]."""
    return fedtide.Recipe(weighting=Target(), aggregation=LastUpdates(), optimizer=Nesterov(momentum))
