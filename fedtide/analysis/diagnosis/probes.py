"""Which cause limits a run, according to its probes.

A model with step size γ averages the errors of its rounds over about H = 1 / (L γ I) of them. Each cause is
measured as the squared error that it leaves in the gradient averaged over H rounds, so that all four are in
the units of |∇f|². For sampling and noise, that gives exactly the terms of FedAvg's convergence bound.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

from fedtide.experiment.schema import Experiment

Probe = Mapping[str, Any]

MEANINGS = {
    "sampling": "a round asks only some of the clients that are online",
    "noise": "a minibatch is not a client's whole data",
    "drift": "local steps bend toward each client's own optimum",
    "participation": "weights are further off target than the draw among those online explains",
}
CONSTANTS = ("sigma_squared", "zeta_squared", "smoothness", "gradient_squared")
STANDARD_ERRORS = 2
"""δ² must differ from what chance gives by this many standard errors before the difference counts."""


@dataclass(frozen=True)
class ProbeFindings:
    """Means over the later half of the probes, since the early ones describe a very different model."""

    dominant: str
    """The largest of `terms` that is not `corrected`."""
    terms: dict[str, float]
    corrected: list[str]
    """The causes that the strategy works against. Their terms are the errors before that correction."""
    horizon: float
    sigma_squared: float
    zeta_squared: float
    smoothness: float
    gradient_squared: float
    delta_squared: dict[int, float]
    rounds: list[int]
    coverage: float
    """The share of the drawn clients that answered."""
    cost: dict[str, float]
    """The total of all the probes."""
    notes: list[str]

    def lines(self) -> list[str]:
        first, last, cost = self.rounds[0], self.rounds[-1], self.cost
        when = f"round {last:,}" if first == last else f"rounds {first:,} to {last:,}"
        verdict = f"{self.dominant.capitalize()} dominates: {MEANINGS[self.dominant]}."
        if self.corrected:
            verdict = f"Of what the strategy does not correct, {verdict[0].lower()}{verdict[1:]}"
        span = "1 round" if round(self.horizon) == 1 else f"{self.horizon:,.0f} rounds"
        shown = list(self.delta_squared.items())[:: 1 + len(self.delta_squared) // 6]
        return [
            verdict if self.terms[self.dominant] else "The probes find no error that limits this run.",
            f"Squared error of the gradient over the {span} that the model averages, at {when}:",
            *(
                f"  {cause:<14} {term:.3g}" + (" before correction" if cause in self.corrected else "")
                for cause, term in self.terms.items()
            ),
            f"Gradient noise σ² = {self.sigma_squared:.3g}, heterogeneity ζ² = {self.zeta_squared:.3g}, "
            f"smoothness L = {self.smoothness:.3g}, |∇f|² = {self.gradient_squared:.3g}.",
            "Participation error δ²(P): "
            + ", ".join(f"{value:.3g} at P = {period:,}" for period, value in shown)
            + ".",
            *self.notes,
            f"Probing took {cost['seconds']:,.1f} s, {cost['bytes'] / 1e6:,.1f} MB "
            f"and {cost['gradients']:,.0f} examples' gradients.",
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"delta_squared": {str(p): value for p, value in self.delta_squared.items()}}


class _Errors(NamedTuple):
    """One probe's squared errors at its horizon."""

    horizon: float
    noise: float
    sampling: float
    """What cohorts would give that are drawn independently among the reachable clients."""
    measured: float
    """δ² at the periods nearest the horizon, which may be longer than any that was measured."""
    uncertainty: float
    chance: float
    """`sampling`, at those same periods."""


def explain_probes(probes: Sequence[Probe], experiment: Experiment) -> ProbeFindings | None:
    """From the ledger's `probe` entries. None until one has estimates and some weights to judge."""
    usable = [probe for probe in probes if "delta_squared" in probe]
    if not usable:
        return None
    latest = usable[-1]
    later = [probe for probe in usable[len(usable) // 2 :] if probe.get("method") == latest.get("method")]
    mean = _Errors(*map(fmean, zip(*(_errors(probe, experiment) for probe in later), strict=True)))
    margin = STANDARD_ERRORS * mean.uncertainty / math.sqrt(len(later))
    # Balanced selection can do better than chance.
    share_of_chance = min(1.0, max(0.0, mean.measured + margin) / mean.chance) if mean.chance else 0.0
    terms = {
        "noise": mean.noise,
        "sampling": mean.sampling * share_of_chance,
        "drift": _mean([probe["drift_squared"] for probe in later]),
        "participation": max(0.0, mean.measured - margin - mean.chance),
    }
    method, corrected = latest.get("method", {}), list[str]()
    if method.get("memory") or method.get("variates"):
        corrected += ["sampling", "participation"]
    if method.get("variates"):
        corrected.append("drift")

    constants = {name: _mean([probe[name] for probe in later]) for name in CONSTANTS}
    missing = sum((Counter(probe["missing"]) for probe in later), Counter[str]())
    answered = sum(probe["answered"] for probe in later)
    notes = _notes(latest, experiment, mean.horizon, missing, answered)
    if corrected:
        notes.append(
            "The strategy remembers absent clients, so a round's weights overstate its error. "
            "Probes do not measure how stale that memory is."
        )
    elif constants["gradient_squared"] > 10 * sum(terms.values()) > 0:
        notes.append("|∇f|² is still far above these errors, so try more rounds or a larger step first.")
    return ProbeFindings(
        dominant=max((cause for cause in terms if cause not in corrected), key=terms.__getitem__),
        terms=terms,
        corrected=corrected,
        horizon=mean.horizon,
        **constants,
        delta_squared={
            int(period): _mean([p["delta_squared"][period][0] for p in later if period in p["delta_squared"]])
            for period in latest["delta_squared"]
        },
        rounds=[probe["round"] for probe in later],
        coverage=answered / (answered + missing.total()),
        cost={unit: sum(probe["cost"][unit] for probe in probes) for unit in latest["cost"]},
        notes=notes,
    )


def _errors(probe: Probe, experiment: Experiment) -> _Errors:
    weights, method, size = probe["weights"], probe.get("method", {}), probe["roster"]
    weight_sum, window = weights["sum"], weights["window"]
    contraction = probe["smoothness"] * probe["lr"] * probe["steps"] / (1 - experiment.local.momentum)
    horizon, unit = max(1.0, 1 / (min(1.0, max(contraction, 1e-12)) * weight_sum)), 1
    amplification = method.get("amplification", 1)
    # A window acts as one step only if the model stays nearly still while it lasts.
    if window and (method.get("holds") or (amplification != 1 and horizon >= window)):
        horizon, unit = max(window, horizon / amplification), window

    periods = [unit << n for n in range(64) if str(unit << n) in probe["delta_squared"]]
    place = min(math.log2(horizon / unit), len(periods) - 1)
    mix = [(periods[math.floor(place)], 1 - place % 1), (periods[math.ceil(place)], place % 1)]
    measured, uncertainty = (
        sum(share * probe["delta_squared"][str(period)][part] for period, share in mix) / weight_sum**2
        for part in (0, 1)
    )
    squares = weights["squares"] / weight_sum**2
    # `drawn` is 1/m − 1/R when m of R reachable clients count equally. For R = N, this gives χ ζ².
    cohort = weights["drawn"] / weight_sum**2 * size / max(1, size - 1) * max(0.0, probe["zeta_squared"])
    batch = math.inf if probe["batch_size"] == "full" else probe["batch_size"]
    return _Errors(
        horizon=horizon,
        noise=probe["sigma_squared"] / (batch * probe["steps"]) * squares / horizon,
        sampling=cohort / horizon,
        measured=measured,
        uncertainty=uncertainty,
        chance=sum(share * cohort / period for period, share in mix),
    )


def _notes(
    latest: Probe, experiment: Experiment, horizon: float, missing: Counter[str], answered: int
) -> list[str]:
    notes = []
    if missing:
        why = ", ".join(f"{count:,} {reason}" for reason, count in missing.most_common())
        notes.append(
            f"Of {answered + missing.total():,} clients drawn, {answered:,} answered ({why}). The estimates "
            "assume that the others are similar."
        )
    if horizon > 2 * (seen := latest["weights"]["rounds"]):
        notes.append(
            f"The probes saw the weights of only {seen:,} rounds, so part of the participation error may "
            "still average out."
        )
    if experiment.local.optimizer != "sgd":
        notes.append("The horizon is that of SGD, so with Adam this ranking is rough.")
    return notes


def _mean(estimates: Sequence[float]) -> float:
    """Noise can take an unbiased estimate of a square below zero."""
    return max(0.0, fmean(estimates))
