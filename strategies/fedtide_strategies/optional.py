"""What a stage may also say: about its memory, and about what it does.

Each protocol is optional. A stage follows one by having its member, and inherits nothing for that. In place
of `vectors`, it can set `vectors_per_client`.
"""

from typing import Any, Protocol, Self, runtime_checkable

from fedtide_strategies.round import Stage


@runtime_checkable
class Remembers(Protocol):
    def vectors(self, members: int) -> int:
        """How many model-sized vectors it keeps for its clients, on a roster of this size."""


@runtime_checkable
class FitsBudget(Protocol):
    def within(self, budget: float, size: float) -> Self:
        """A form of it that tries to fit the memory budget, for a model of `size`. Both are in gigabytes."""


@runtime_checkable
class HasTraits(Protocol):
    def traits(self) -> dict[str, Any]:
        """What it does with the ledger's weights, for `fedtide diagnose`. The keys are those of `Traits`."""


def vectors_of(stage: Stage, members: int) -> int:
    if isinstance(stage, Remembers):
        return stage.vectors(members)
    return getattr(stage, "vectors_per_client", 0) * members
