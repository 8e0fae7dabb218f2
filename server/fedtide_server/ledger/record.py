"""The record of one round, which the ledger, the display, Prometheus and users' callbacks observe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Annotated, Any, TypedDict, TypeVar

PHASES = ("wait", "plan", "download", "train", "upload", "stragglers", "aggregate", "evaluate", "probe")


class Reveals(Flag):
    """What a field tells about the clients' data, beyond what the model and its metrics do."""

    NOTHING = 0
    MEAN_LOSSES = auto()
    SINGLE_UPDATES = auto()
    SINGLE_EVALUATIONS = auto()
    COUNTS = auto()
    UPDATE_LENGTHS = auto()
    """In `bytes`. The length of a compressed update depends on its values."""


_Field = TypeVar("_Field")
Public = Annotated[_Field, Reveals.NOTHING]


class WindowRecord(TypedDict):
    period: int
    imbalance: float
    amplified: bool
    starved: int
    learnt_cycle: int | None


class StaleRecord(TypedDict):
    share: float
    """Of the objective: the clients that were away, and count by their latest evaluation."""
    since: int
    """The round of the oldest of those evaluations."""


@dataclass(eq=False)
class RoundRecord(Mapping[str, Any]):
    """As a mapping it is the ledger's line, without Nones. The manual describes the fields.

    A private run publishes a field only if its type says what it reveals, and the run's terms allow that.
    """

    round: Public[int]
    asked: Public[list[str]] = field(default_factory=list)
    weights: Public[dict[str, float]] = field(default_factory=dict)
    missed: Public[dict[str, str]] = field(default_factory=dict)
    reachable: Public[int] = 0
    online: Public[list[str]] = field(default_factory=list)
    offline: Public[list[str]] = field(default_factory=list)
    lr: Public[float] = 1.0
    steps: Public[int] = 0
    update_norm: Public[float] = 0.0
    influence: Public[dict[str, float] | None] = None
    client_steps: Public[dict[str, int] | None] = None
    steps_spread: Public[float | None] = None
    contraction: Public[float | None] = None
    extrapolates: Public[bool | None] = None
    epsilon: Public[float | None] = None
    train_loss: Annotated[float | None, Reveals.MEAN_LOSSES] = None
    train_metrics: Annotated[dict[str, float] | None, Reveals.MEAN_LOSSES] = None
    norms: Annotated[dict[str, float] | None, Reveals.SINGLE_UPDATES] = None
    losses: dict[str, float] | None = None
    staleness: Public[dict[str, int] | None] = None
    lowered: Annotated[dict[str, float] | None, Reveals.SINGLE_UPDATES] = None
    set_aside: Public[list[str] | None] = None
    changes: Public[dict[str, Any] | None] = None
    examples: Annotated[dict[str, int] | None, Reveals.COUNTS] = None
    probabilities: Public[str | None] = None
    window: Public[WindowRecord | None] = None
    time: Public[float] = 0.0
    seconds: Public[dict[str, float]] = field(default_factory=dict)
    bytes: Public[dict[str, int]] = field(default_factory=dict)
    metrics: Public[dict[str, float] | None] = None
    worst: Annotated[dict[str, dict[str, float]] | None, Reveals.SINGLE_EVALUATIONS] = None
    stale: Public[StaleRecord | None] = None
    probe: dict[str, Any] | None = None

    def withhold(self, allowed: Reveals) -> None:
        """Blank every field that reveals more than this, or that does not say what it reveals."""
        for name in vars(self):
            if name not in _REVEALS or _REVEALS[name] not in allowed:
                setattr(self, name, None)
        if Reveals.UPDATE_LENGTHS not in allowed:
            self.bytes.pop("received", None)

    def line(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def __getitem__(self, key: str) -> Any:
        return self.line()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.line())

    def __len__(self) -> int:
        return len(self.line())


_REVEALS: dict[str, Reveals] = {
    name: kind.__metadata__[0]
    for name, kind in RoundRecord.__annotations__.items()
    if hasattr(kind, "__metadata__")
}


def brief(value: float) -> float:
    return float(f"{value:.6g}")
