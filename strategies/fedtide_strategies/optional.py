"""What a stage may also say: about changes of the roster, about its memory, and about what it does.

Each protocol is optional. A stage follows one by having its member, and inherits nothing for that. In place
of the roster's two, it can set `per_client` to the keys of its state that are arrays with an entry for each
client. In place of `vectors`, it can set `vectors_per_client`.
"""

from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from fedtide_proto.errors import InputError
from fedtide_strategies.round import Stage, StageState, changed


@runtime_checkable
class Grows(Protocol):
    def grow(self, state: StageState, added: int) -> StageState:
        """The state with `added` more clients at the end of the roster."""


@runtime_checkable
class Forgets(Protocol):
    def forget(self, state: StageState, client: int) -> StageState:
        """The state as if this client had never taken part."""


@runtime_checkable
class Remembers(Protocol):
    def vectors(self, members: int) -> int:
        """How many model-sized vectors it keeps for its clients, on a roster of this size."""


@runtime_checkable
class UsesWorkingMemory(Protocol):
    def working_vectors(self, members: int, cohort: int) -> int:
        """How many it holds beyond `vectors` at the peak of a round. A float64 vector counts twice."""


@runtime_checkable
class FitsBudget(Protocol):
    def within(self, budget: float, size: float) -> Self:
        """A form of it that tries to fit the memory budget, for a model of `size`. Both are in gigabytes."""


@runtime_checkable
class HasTraits(Protocol):
    def traits(self) -> dict[str, Any]:
        """What it does with the ledger's weights, for `fedtide diagnose`. The keys are those of `Traits`."""


def grown(stage: Stage, state: StageState, added: int) -> StageState:
    return stage.grow(state, added) if isinstance(stage, Grows) else grow_arrays(stage, state, added)


def forgotten(stage: Stage, state: StageState, client: int) -> StageState:
    if isinstance(stage, Forgets):
        return stage.forget(state, client)
    new, where = stage.init(1), np.array([client])
    return {**state, **{key: changed(state[key], where, new[key]) for key in _client_keys(stage, state)}}


def grow_arrays(stage: Stage, state: StageState, added: int) -> StageState:
    """The state with its `per_client` arrays extended by those of new clients."""
    new = stage.init(added)
    return {**state, **{key: np.concatenate([state[key], new[key]]) for key in _client_keys(stage, state)}}


def vectors_of(stage: Stage, members: int) -> int:
    if isinstance(stage, Remembers):
        return stage.vectors(members)
    return getattr(stage, "vectors_per_client", 0) * members


def _client_keys(stage: Stage, state: StageState) -> tuple[str, ...]:
    keys = getattr(stage, "per_client", None)
    if keys is None and state:
        raise InputError(
            f"The roster cannot change, because the stage {type(stage).__name__} does not say which parts "
            "of its state belong to a client. Give it `per_client`, or the methods `grow` and `forget`."
        )
    return keys or ()
