"""The probe rounds that an experiment's [probes] table asks for."""

from fedtide.experiment.schema import Experiment
from fedtide.runtime.backends import Fleet
from fedtide_server.loop import Extra, LoopConfig
from fedtide_server.probes.prober import Prober, Probing
from fedtide_strategies.flower.strategy import RecipeStrategy

SHORTEST_DEADLINE = 60.0
"""A probe takes several times as long as a turn of training, so a tight server.deadline would not do."""


def probe_rounds(
    experiment: Experiment, course: LoopConfig, strategy: RecipeStrategy, fleet: Fleet
) -> list[Extra]:
    table = experiment.probes
    if table is None or not table.every:
        return []
    deadline = table.deadline or max(course.deadline, SHORTEST_DEADLINE)
    probing = Probing(
        every=table.every,
        clients=table.clients,
        examples=table.examples,
        deadline=None if fleet.in_process else deadline,
    )
    return [Prober(probing, course, strategy, fleet.grid, fleet.roster)]
