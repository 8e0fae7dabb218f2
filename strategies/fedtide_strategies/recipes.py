"""The named methods. A recipe's parameters are its keys in the experiment file's [strategy] table."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt

from fedtide_proto.errors import InputError
from fedtide_strategies.optional import FitsBudget, HasTraits, vectors_of
from fedtide_strategies.periods.windows import Period
from fedtide_strategies.round import Need, Stage
from fedtide_strategies.stages.aggregation import Aggregation, BufferMean, WeightedSum
from fedtide_strategies.stages.auto import StandIns
from fedtide_strategies.stages.cohorts import FEW_CLIENTS, BalancedByTarget, UsualGap
from fedtide_strategies.stages.control_variates import ControlVariates, Proximal
from fedtide_strategies.stages.local_steps import EqualSteps
from fedtide_strategies.stages.memory import LastUpdates
from fedtide_strategies.stages.model_average import AverageOverAbsences, RunningAverage
from fedtide_strategies.stages.remembered_buffers import RememberedBuffers
from fedtide_strategies.stages.robust.claims import BoundedBuffers, BoundedClaims
from fedtide_strategies.stages.robust.published import Krum, Median, TrimmedMean
from fedtide_strategies.stages.robust.stand_ins import MOST_CLIENTS, FilteredStandIns
from fedtide_strategies.stages.screening import Screening
from fedtide_strategies.stages.selection import Balanced, Selection, Uniform
from fedtide_strategies.stages.server_optimizer import Adam, HeldWindow, Momentum, Window, Yogi
from fedtide_strategies.stages.weighting import (
    InverseProbability,
    Mean,
    MeanGap,
    Share,
    StalenessDiscount,
    Target,
    Weighting,
)

Positive = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]
Whole = Annotated[int, Ge(0)]
Probabilities = Fraction | list[Fraction] | None

CLAIMS = "claims"
"""A slot that only `auto` with `attackers` has."""
_FEDAVG: dict[str, tuple[type[Stage], Stage]] = {
    "selection": (Selection, Uniform()),
    "weighting": (Weighting, Share()),
    "aggregation": (Aggregation, WeightedSum()),
    "buffers": (Stage, BufferMean()),
    "window": (Window, Window()),
    "average": (Stage, RunningAverage()),
}
"""The slots that every recipe has: the kind of stage that each takes, and its default."""


class Recipe:
    """A method, as stages in named slots. A slot that is left out is filled as in FedAvg.

    Every recipe has `selection`, `weighting`, `aggregation`, `buffers`, `window` and `average`. Any other
    keyword adds a slot, whose stage runs in its own phase. `period` is the window's length: by default the
    declared cycle, or else the rounds it takes to ask everybody once. `fallback` is the recipe to use when
    this one would be over the memory budget. Without `uses_schedule`, stages see nothing of [availability].
    Without `learns_cycle`, the period "auto" spans the usual absence, and no cycle is searched for.
    With `late_updates`, an update that misses its round is counted when it arrives.

    >>> from fedtide.stages import Balanced, Window
    >>> recipe = Recipe(selection=Balanced(), window=Window(amplification=2), period=40)
    >>> fedtide.simulate("demo", overrides={"rounds": 40}, recipe=recipe).rounds
    40
    """

    def __init__(
        self,
        *,
        period: Period | None = None,
        fallback: "Recipe | None" = None,
        uses_schedule: bool = True,
        learns_cycle: bool = True,
        late_updates: bool = False,
        **stages: Stage | None,
    ) -> None:
        given = {slot: stage for slot, stage in stages.items() if stage is not None}
        for slot, stage in given.items():
            kind = _FEDAVG[slot][0] if slot in _FEDAVG else Stage
            if not isinstance(stage, kind):
                raise InputError(
                    f"A recipe's `{slot}` must be an instance of {kind.__name__}, not {stage!r}."
                )
        self.period, self.fallback, self.uses_schedule = period, fallback, uses_schedule
        self.learns_cycle, self.late_updates = learns_cycle, late_updates
        filled = {slot: default for slot, (_, default) in _FEDAVG.items()} | given
        self.stages: dict[str, Any] = dict(sorted(filled.items(), key=lambda item: item[1].phase))
        """By slot, in the order in which they run."""
        self.needs: Need = reduce(or_, (stage.needs for stage in filled.values()))

    def vectors(self, members: int) -> int:
        """How many model-sized vectors its stages keep, for a roster of this size."""
        return sum(vectors_of(stage, members) for stage in self.stages.values())

    def working_vectors(self, members: int, cohort: int) -> int:
        """How many more they can hold at the peak of a round. The memory budget does not limit these."""
        return sum(stage.working_vectors(members, cohort) for stage in self.stages.values())

    def traits(self) -> dict[str, Any]:
        described = (stage for stage in self.stages.values() if isinstance(stage, HasTraits))
        return {key: value for stage in described for key, value in stage.traits().items()}

    @property
    def attackers(self) -> int:
        """How many clients may lie. The server then also bounds counts of examples and evaluations."""
        return int(self.traits().get("attackers", 0))

    @property
    def remembers_clients(self) -> bool:
        """Whether an absent client's updates go on acting."""
        return self.vectors(1) > 0

    def within(self, budget: float, size: float) -> "Recipe":
        """With each stage fitted to the memory budget, and without a fallback."""
        fitted = {
            k: own.within(budget, size) for k, own in self.stages.items() if isinstance(own, FitsBudget)
        }
        return self.replace(**fitted, fallback=None)

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some slots or settings changed. Its fallback gets the same changes."""
        fallback = self.fallback and self.fallback.replace(**changes)
        settings: dict[str, Any] = {
            "period": self.period,
            "fallback": fallback,
            "uses_schedule": self.uses_schedule,
            "learns_cycle": self.learns_cycle,
            "late_updates": self.late_updates,
        }
        return Recipe(**{**self.stages, **settings, **changes})


def fedavg() -> Recipe:
    """The mean of whoever replied (McMahan et al., 2017)."""
    return Recipe()


def horvitz_thompson(probabilities: Probabilities = None) -> Recipe:
    """Each reply divided by its chance of being counted (Horvitz and Thompson, 1952)."""
    return Recipe(weighting=InverseProbability(probabilities))


def amplified(amplification: Positive) -> Recipe:
    """FedAvg whose progress over each window is scaled up (Wang and Ji, 2022)."""
    return Recipe(selection=Balanced(), weighting=Mean(), window=Window(amplification))


def cycle_scheduled() -> Recipe:
    """Equally many turns for every client in each window (Wang and Ji, 2022, section 5)."""
    return amplified(amplification=1)


def wait_for_all() -> Recipe:
    """One step a window, from one update of each client (Wang and Ji, 2022)."""
    return Recipe(weighting=Target(), window=HeldWindow())


def fedprox(mu: Positive) -> Recipe:
    """FedAvg whose clients are pulled back toward the server's model (Li et al., 2020)."""
    return Recipe(proximal=Proximal(mu))


def scaffold() -> Recipe:
    """Local steps corrected by control variates (Karimireddy et al., 2020)."""
    return Recipe(correction=ControlVariates())


def amplified_scaffold(amplification: Positive) -> Recipe:
    """Amplified windows, with control variates that change once a window (Crawshaw and Liu, 2024)."""
    return Recipe(correction=ControlVariates(per_window=True), window=Window(amplification))


def fedau(cutoff: Annotated[int, Ge(1)] | None = None) -> Recipe:
    """Each reply weighted by the client's mean gap between replies (Wang and Ji, 2024)."""
    return Recipe(weighting=MeanGap(cutoff))


def fedvarp() -> Recipe:
    """Every client's last update, corrected by the mean of what is new (Jhunjhunwala et al., 2022)."""
    return Recipe(aggregation=LastUpdates())


def mifa() -> Recipe:
    """The target-weighted sum of every client's last update (Gu et al., 2021)."""
    return Recipe(weighting=Target(), aggregation=LastUpdates())


def fedstale(beta: Fraction, probabilities: Probabilities = None) -> Recipe:
    """Horvitz-Thompson with a share β of each last update (Rodio and Neglia, 2024)."""
    return Recipe(weighting=InverseProbability(probabilities), aggregation=LastUpdates(beta))


def fedavgm(server_lr: Positive = 1.0, momentum: Decay = 0.9) -> Recipe:
    """FedAvg with momentum on the server (Hsu et al., 2019)."""
    return Recipe(optimizer=Momentum(server_lr, momentum))


def fedadam(
    server_lr: Positive = 0.01, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3
) -> Recipe:
    """FedAvg with Adam on the server (Reddi et al., 2021)."""
    return Recipe(optimizer=Adam(server_lr, beta1, beta2, tau))


def fedyogi(
    server_lr: Positive = 0.01, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3
) -> Recipe:
    """FedAvg with Yogi on the server (Reddi et al., 2021)."""
    return Recipe(optimizer=Yogi(server_lr, beta1, beta2, tau))


def fedbuff(server_lr: Positive = 1.0) -> Recipe:
    """The mean of the updates that have arrived, each divided by √(1 + staleness) (Nguyen et al., 2022)."""
    return Recipe(weighting=StalenessDiscount(server_lr), late_updates=True)


def median(attackers: Whole | None = None) -> Recipe:
    """The round's coordinate-wise median (Yin et al., 2018)."""
    return Recipe(aggregation=Median(attackers or 0), buffers=Stage())


def trimmed_mean(attackers: Whole) -> Recipe:
    """The round's coordinate-wise mean without its extremes (Yin et al., 2018)."""
    return Recipe(aggregation=TrimmedMean(attackers), buffers=Stage())


def krum(attackers: Whole) -> Recipe:
    """The round's update that is closest to its neighbours (Blanchard et al., 2017)."""
    return Recipe(aggregation=Krum(attackers), buffers=Stage())


def auto(attackers: Whole | None = None) -> Recipe:
    """The default: stored updates stand in for absent clients. It is told nothing about availability.

    It withstands up to so many `attackers`: clients of the roster that may send anything.
    """

    def form(few_clients: int, fallback: Recipe | None) -> Recipe:
        return Recipe(
            selection=BalancedByTarget(few_clients),
            steps=EqualSteps(),
            screening=Screening(counts_stale=True),
            weighting=UsualGap(few_clients),
            aggregation=StandIns(few_clients),
            buffers=RememberedBuffers(few_clients),
            average=AverageOverAbsences(),
            period="auto",
            fallback=fallback,
            uses_schedule=False,
            learns_cycle=False,
            late_updates=True,
        )

    if not attackers:
        return form(FEW_CLIENTS, fallback=form(0, None))
    return form(MOST_CLIENTS, None).replace(
        steps=EqualSteps(attackers),
        screening=None,  # Attackers could have it set honest clients aside.
        claims=BoundedClaims(attackers),
        weighting=Share(),
        aggregation=FilteredStandIns(attackers),
        buffers=BoundedBuffers(attackers),
        average=AverageOverAbsences(attackers),
    )


RECIPES: dict[str, Callable[..., Recipe]] = {
    "auto": auto,
    "fedavg": fedavg,
    "horvitz-thompson": horvitz_thompson,
    "amplified": amplified,
    "cycle-scheduled": cycle_scheduled,
    "wait-for-all": wait_for_all,
    "fedprox": fedprox,
    "scaffold": scaffold,
    "amplified-scaffold": amplified_scaffold,
    "fedau": fedau,
    "fedvarp": fedvarp,
    "mifa": mifa,
    "fedstale": fedstale,
    "fedavgm": fedavgm,
    "fedadam": fedadam,
    "fedyogi": fedyogi,
    "fedbuff": fedbuff,
    "median": median,
    "trimmed-mean": trimmed_mean,
    "krum": krum,
}
