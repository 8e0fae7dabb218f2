"""Everything that one round hands to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedtide_proto.model_layout import ModelState
from fedtide_strategies.round import History, StageState

_TUPLES = {"model": ModelState, "average": ModelState, "history": History}


@dataclass(frozen=True)
class State:
    """Another thread can evaluate or save one while the next round runs, unless that round is `in_place`."""

    round: int
    """Rounds finished."""
    model: ModelState
    """In float64, so that small steps survive."""
    average: ModelState
    history: History
    as_declared: bool
    """Whether every absence so far was one that the experiment declares."""
    stages: Mapping[str, StageState]
    """Each stage's state, by slot. A stage that has no entry starts from its `init`."""

    def to_tree(self) -> dict[str, Any]:
        """As nested dicts of tensors, arrays and numbers."""
        return vars(self) | {name: getattr(self, name)._asdict() for name in _TUPLES}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(**{**tree, **{name: kind(**tree[name]) for name, kind in _TUPLES.items()}})
