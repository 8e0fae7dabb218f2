"""The named methods. A recipe's parameters are its keys in the experiment file's [strategy] table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from fedtide_strategies.periods.windows import Period
from fedtide_strategies.round import Selection, Weighting
from fedtide_strategies.stages.auto import Leaning, Rarity, WearingUpdates
from fedtide_strategies.stages.control_variates import ControlVariates
from fedtide_strategies.stages.memory import LastUpdates, Memory
from fedtide_strategies.stages.model_average import Average
from fedtide_strategies.stages.selection import Balanced, Uniform
from fedtide_strategies.stages.server_optimizer import HeldWindow, Window
from fedtide_strategies.stages.weighting import InverseProbability, Mean, MeanGap, Share, Target

Positive = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
Probabilities = Fraction | list[Fraction] | None


@dataclass(frozen=True)
class Recipe:
    """A method, as one stage per slot. The defaults are FedAvg."""

    selection: Selection = field(default_factory=Uniform)
    weighting: Weighting = field(default_factory=Share)
    memory: Memory = field(default_factory=Memory)
    correction: ControlVariates | None = None
    window: Window = field(default_factory=Window)
    average: Average = field(default_factory=Average)
    mu: float = 0.0
    period: Period | None = None
    """The window's length. None is the declared cycle, or else the rounds it takes to ask everybody once."""
    lean: Mapping[str, Any] | None = None
    """The stages to use instead when remembering every client would take too much memory."""

    @property
    def vectors_per_client(self) -> int:
        """How many model-sized vectors the server keeps for each client."""
        return self.memory.vectors_per_client + (self.correction.vectors_per_client if self.correction else 0)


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
    return Recipe(mu=mu)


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
    return Recipe(memory=LastUpdates())


def mifa() -> Recipe:
    """The target-weighted sum of every client's last update (Gu et al., 2021)."""
    return Recipe(weighting=Target(), memory=LastUpdates())


def fedstale(beta: Fraction, probabilities: Probabilities = None) -> Recipe:
    """Horvitz-Thompson with a share β of each last update (Rodio and Neglia, 2024)."""
    return Recipe(weighting=InverseProbability(probabilities), memory=LastUpdates(beta))


def auto() -> Recipe:
    """The default: remembered updates that wear out. It is told nothing about availability."""
    lean = {"weighting": Rarity(), "memory": Memory()}
    return Recipe(
        selection=Balanced(), weighting=Leaning(), memory=WearingUpdates(), period="auto", lean=lean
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
}
