"""What a run's method is like, apart from the influence that its ledger records."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fedtide.analysis.redaction import shown
from fedtide.analysis.run_log import RunLog


class Traits(NamedTuple):
    """As `method` in `run.json` has them. The defaults are FedAvg."""

    memory: float = 0.0
    """The share β of a client's latest update, or control variate, that acts while it is away."""
    holds: bool = False
    """Whether the model stays fixed through a window."""
    amplification: float = 1.0
    stand_ins: dict[str, int] | None = None
    """For `auto`: its number of `copies`, and `few_clients`, which is 0 if it could use only sums."""
    remembers_buffers: bool = False


@dataclass(frozen=True)
class Method:
    """A method, and how far a run has got with it."""

    name: str = "fedavg"
    traits: Traits = field(default_factory=Traits)
    first_round: int = 1
    """The first after the warm-up, which is plain FedAvg and says nothing about the strategy."""
    period: int | None = None
    """The window's length, if the experiment gives a number."""
    windows: int = 0
    last_window_end: int = 0
    usual_steps: float = 1.0
    """The local steps of a request, on average."""
    shares_from: int | None = 1
    """The first round in which the clients' shares can be told, if there is any."""
    leaves_places_empty: bool = False
    """Whether weights sum to less than 1 by design, as they do when privacy limits each client's turns."""

    @classmethod
    def of(cls, log: RunLog) -> Self:
        experiment, recorded, since = log.run.experiment, log.run.method, log.updates.influence_from
        period = experiment.strategy.period if isinstance(experiment.strategy.period, int) else None
        name, traits, first = cls.name, Traits(), 1
        if log.rounds > experiment.warmup.rounds:
            name, first = shown(experiment.strategy.name), experiment.warmup.rounds + 1
            traits = Traits(**{trait: recorded[trait] for trait in Traits._fields if trait in recorded})
        shares_from: int | None = first
        if traits.memory or log.has_unrecorded_steps:  # The weights q then do not tell the shares.
            shares_from = since and max(first, since)
        usual = log.steps / max(log.asked, 1) or experiment.local.epochs or 1
        limited = log.run.settings.get("privacy.unit") is not None
        return cls(name, traits, first, period, log.windows, log.last_window_end, usual, shares_from, limited)
