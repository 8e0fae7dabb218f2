"""A selection and a weighting of one's own. Clients are their positions on the roster.

fedtide simulate demo --set strategy.name=fedavg \\
    --set strategy.selection=examples/own_stages/stages.py:RarestFirst \\
    --set strategy.weighting=examples/own_stages/stages.py:RecentRate

python examples/own_stages/stages.py
"""

import numpy as np

import fedtide


class RarestFirst(fedtide.Selection):
    """Ask the reachable clients that have been counted least often in the whole run."""

    def select(self, state, round):
        reachable = round.random("ties").permutation(np.flatnonzero(round.reachable))
        order = np.argsort(round.history.times_counted[reachable], kind="stable")
        return reachable[order[: round.cohort]]


class RecentRate(fedtide.Weighting):
    """Divide each target weight by the client's recent reply rate, which is this stage's state."""

    memory = 0.99

    def init(self, clients):
        return {"rate": np.ones(clients)}

    def weigh(self, state, round, counted):
        return round.target[counted] / np.maximum(state["rate"][counted], 0.05)

    def update(self, state, round, asked, counted):
        # A new array: the old state may still be on its way into a checkpoint.
        rate = self.memory * state["rate"]
        rate[counted] += 1 - self.memory
        return {"rate": rate}


if __name__ == "__main__":
    result = fedtide.simulate(
        "demo", overrides={"strategy.name": "fedavg"}, selection=RarestFirst(), weighting=RecentRate()
    )
    print(result.metrics)
