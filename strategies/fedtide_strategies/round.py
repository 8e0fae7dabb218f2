"""What every stage sees of a round, and the shape of a stage.

    reachable -> selection -> orders (+ correction) -> [clients train] -> weighting -> memory -> window

Stages are immutable. Whatever one remembers is in its state, a nested dict of arrays, tensors and
numbers that a checkpoint can hold. A stage never writes into a state: it returns a new one.
Clients are their positions on the roster.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.randomness import generator

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
StageState = Mapping[str, Any]

_Element = TypeVar("_Element", bound=np.generic)


def changed(array: NDArray[_Element], where: Mask | Indices, values: Any) -> NDArray[_Element]:
    """A copy of `array` with `values` put at `where`."""
    copy = array.copy()
    copy[where] = values
    return copy


class History(NamedTuple):
    """Each client's participation in earlier rounds. Round numbers start at 1, and 0 means never."""

    first_reachable: Indices
    last_reachable: Indices
    last_asked: Indices
    last_counted: Indices
    times_counted: Indices

    @classmethod
    def blank(cls, clients: int) -> Self:
        return cls(*(np.zeros(clients, np.int64) for _ in cls._fields))

    def after(self, round: int, reachable: Mask, asked: Indices, counted: Indices) -> "History":
        return History(
            changed(self.first_reachable, reachable & (self.first_reachable == 0), round),
            changed(self.last_reachable, reachable, round),
            changed(self.last_asked, asked, round),
            changed(self.last_counted, counted, round),
            changed(self.times_counted, counted, self.times_counted[counted] + 1),
        )


@dataclass(frozen=True)
class Declared:
    """What the experiment says about availability."""

    cycle: int | None = None
    inclusion_probability: Floats | None = None


@dataclass(frozen=True)
class Round:
    """What is known when a round starts."""

    number: int
    reachable: Mask
    target: Floats
    """p: each client's weight in the objective."""
    cohort: int
    """How many clients to ask, if that many are reachable."""
    history: History
    window_start: int
    window_end: int
    learnt_cycle: int | None
    declared: Declared
    seed: int

    @property
    def closes_window(self) -> bool:
        return self.number == self.window_end

    def random(self, purpose: str) -> np.random.Generator:
        """A generator that depends on the seed, the purpose and the round, and on nothing else."""
        return generator(self.seed, purpose, self.number)


class Stage:
    """A stage that remembers nothing. Override both methods to remember something."""

    def init(self, clients: int) -> StageState:
        return {}

    def update(self, state: StageState, round: Round, asked: Indices, counted: Indices) -> StageState:
        """The state after a round in which the `counted` among the `asked` replied validly."""
        return state


class Selection(Stage, ABC):
    """Chooses whom to ask."""

    @abstractmethod
    def select(self, state: StageState, round: Round) -> Indices:
        """At most `round.cohort` different clients, all reachable."""


class Weighting(Stage, ABC):
    """Chooses how much each reply counts."""

    @abstractmethod
    def weigh(self, state: StageState, round: Round, counted: Indices) -> Floats:
        """q for each of `counted`, which is in roster order and never empty."""

    def basis(self, round: Round) -> str | None:
        """Where the inclusion probabilities come from, for a weighting that uses them."""
        return None
