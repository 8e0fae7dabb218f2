"""A method given as keyword arguments, checked by the rules of the experiment file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.method import build_algorithm, build_recipe
from fedtide.experiment.schedule import build_schedule
from fedtide.experiment.schema import FROM_PYTHON, Experiment
from fedtide.experiment.section import plain_word
from fedtide_proto.errors import InputError
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Need, Stage


@dataclass(frozen=True)
class MethodArguments:
    name: str | Recipe
    options: Mapping[str, Any]
    """The keys of an experiment's [strategy] table. `selection` and `weighting` may also be objects."""
    target: str | Sequence[float]
    seed: int
    server: Mapping[str, Any]

    @property
    def is_plain(self) -> bool:
        """Whether a round is the weighted mean of its replies, and leaves nothing behind for the next."""
        return plain_word(self.name) == "fedavg" and not self.options and isinstance(self.target, str)

    @property
    def is_per_client(self) -> bool:
        """Whether it has a list with a number for each client."""
        return any(isinstance(_listed(value), list) for value in (self.target, *self.options.values()))

    def build(self, clients: int | Sequence[str], per_round: int) -> tuple[Experiment, Algorithm]:
        if not isinstance(self.name, str | Recipe):
            raise InputError(
                f'The first argument is the method\'s name, such as "auto", and not {self.name!r}. '
                "Give the others by keyword."
            )
        recipe, name = (self.name, FROM_PYTHON) if isinstance(self.name, Recipe) else (None, self.name)
        stages = {key: v for key, v in self.options.items() if isinstance(v, Stage)}
        keys = {key: _listed(value) for key, value in self.options.items() if key not in stages}
        roster = {"count": clients} if isinstance(clients, int) else {"names": _listed(clients)}
        tables = {
            "rounds": 10**9,  # Only `start` knows how many there will be.
            "seed": self.seed,
            "task": {"name": FROM_PYTHON},
            "clients": {**roster, "per_round": per_round, "target": _listed(self.target)},
            "strategy": {**keys, "name": name},
            "server": {key: value for key, value in self.server.items() if value is not None},
        }
        try:
            experiment = load_experiment(tables)
            recipe, _ = build_recipe(experiment, recipe, **stages)  # type: ignore[arg-type]
            if Need.LOCAL_STEP in recipe.needs:
                raise InputError(
                    f"{name} changes every local step, which an ordinary ClientApp would not do. Run it as "
                    "an experiment (docs/how-to/flower.md), or choose a method that needs only the server."
                )
            return experiment, build_algorithm(experiment, recipe, build_schedule(experiment))
        except InputError as error:
            text = str(error).removeprefix("The experiment: ").replace("under [strategy]", "as an argument")
            raise InputError(text) from None


def _listed(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
