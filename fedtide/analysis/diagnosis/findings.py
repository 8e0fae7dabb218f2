"""A diagnosis in sentences, the same for the terminal and for the report."""

from collections import defaultdict

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.bias import MATERIAL
from fedtide.analysis.run_log import RunLog
from fedtide_proto.errors import listing

PHASES = {
    "download": "download",
    "train": "training",
    "upload": "upload",
    "stragglers": "stragglers",
    "wait": "waiting",
    "plan": "selection",
    "aggregate": "aggregation",
    "evaluate": "evaluation",
    "probe": "probes",
    "other": "other",
}


def findings(diagnosis: Diagnosis) -> dict[str, list[str]]:
    """Lines by topic."""
    seen, history = diagnosis.participation, diagnosis.history
    topics = {
        "Weights": _weights(seen, history),
        "Starved": _starved(seen),
        "Cycle": _cycle(seen, history),
        "Staleness": _staleness(seen) if seen.method.memory else [],
        "Cohort": _cohort(seen, history),
        "Model": _model(history) if history else [],
        "Time": _time(history) if history else [],
        "Probes": list(diagnosis.probes.lines()) if diagnosis.probes else [],
    }
    return {topic: lines for topic, lines in topics.items() if lines}


def verdict(seen: Participation) -> str:
    if not seen.bias.found and _lopsided(seen):
        return "follow the cycle"
    return {True: "biased", False: "no bias found", None: "too short to tell"}[seen.bias.found]


def no_advice(seen: Participation) -> str:
    if seen.starved or (seen.bias.found and not seen.turns.counted.all()):
        return "No setting makes up for clients that are not heard from. Get them online and replying."
    if seen.bias.found:
        return "Nothing to change in the settings. Hearing from the rarest clients more often would help."
    return "Nothing to change so far." if seen.bias.found is None else "Nothing to change."


def duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def figure(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}"


def _lopsided(seen: Participation) -> bool:
    return seen.follows_cycle and not seen.method.memory and not seen.method.holds_model


def _weights(seen: Participation, history: RunLog | None) -> list[str]:
    if not seen.realised.any():
        return ["No update has moved the model yet."]
    method, off = seen.method, f"{seen.misplaced:.1%} of the weight"
    if seen.bias.found:
        wanted = np.flatnonzero(seen.target > 0)
        ratio = seen.realised[wanted] / seen.target[wanted]
        lines = [
            f"Biased: {off} {'went' if history else 'would go'} to the wrong clients. "
            f"Client {seen.ids[wanted[ratio.argmax()]]} has {ratio.max():.3g} times its target, "
            f"and client {seen.ids[wanted[ratio.argmin()]]} {ratio.min():.2g} times."
        ]
    elif seen.bias.found is None:
        lines = [f"Too few rounds to tell bias from chance. So far {off} is off target."]
    elif seen.misplaced < 0.0005:
        lines = ["On target: every client has its share."]
    elif seen.bias.lasting < MATERIAL and seen.misplaced < 0.05:
        lines = [f"On target: only {off} is off."]
    else:
        lines = [f"No lasting bias: {off} is off target, but not in the same way throughout."]
    if _lopsided(seen):
        lines.append("Within a cycle, the weight goes to whoever is online.")
    if method.memory:
        lines.append("These are effective weights: an absent client acts through what the server remembers.")
        if method.name == "auto":
            lines[-1] += " auto wears old updates down, so a stale client has less say than this."
    if method.holds_model:
        lines.append("The model moves once a window, so only whole windows count.")
    if method.first_round > 1:
        lines.append(f"The {method.first_round - 1:,} rounds of warm-up are left out.")
    elif history and history.run.experiment.warmup.rounds:
        lines.append("The run is still in its warm-up, which is plain FedAvg.")
    if history and history.basis:
        lines.append(f"Inclusion probabilities are {history.basis}.")
    return lines


def _starved(seen: Participation) -> list[str]:
    by_cause = defaultdict(list)
    for client, cause in seen.starved.items():
        by_cause[cause].append(client)
    return [
        f"{cause.capitalize()}: client {listing([seen.ids[client] for client in clients])} "
        f"({seen.target[clients].sum():.1%} of the objective)."
        for cause, clients in by_cause.items()
    ] or ["Nobody."]


def _cycle(seen: Participation, history: RunLog | None) -> list[str]:
    if not seen.cycle:
        spells = f" Clients stay for long spells: weights are lopsided over {seen.spells or 0:,} rounds."
        return ["None found." + spells * bool(seen.spells)]
    lines = [
        f"Availability repeats every {seen.cycle:,} rounds. "
        f"In a typical round {seen.turns.share_away:.0%} of the objective is offline."
    ]
    every = history.run.experiment.evaluation.every if history and history.metrics else None
    if every and every > seen.cycle / 3:
        lines.append(f"With evaluation.every = {every:,}, the curves cannot show a swing within the cycle.")
    return lines


def _staleness(seen: Participation) -> list[str]:
    if seen.staleness is None:
        return []
    stalest, oldest = int(np.nanargmax(seen.turns.staleness)), int(np.nanargmax(seen.turns.age))
    return [
        f"A remembered update is {seen.staleness:,.1f} rounds old on average, and "
        f"{seen.turns.staleness[stalest]:,.1f} for the stalest client, {seen.ids[stalest]}. "
        f"The oldest now is client {seen.ids[oldest]}'s, at {seen.turns.age[oldest]:,.0f}."
    ]


def _cohort(seen: Participation, history: RunLog | None) -> list[str]:
    turns = seen.turns
    online = f"{turns.online.sum() / turns.rounds:,.1f} of {len(seen.ids):,} clients online on average"
    if empty := turns.rounds - turns.busy_rounds:
        online += f", and nobody in {empty / turns.rounds:.1%} of the rounds"
    lines = [f"{online}."]
    if history:
        step = "window" if seen.method.holds_model else "round"
        lines.append(
            f"{seen.cohort:,.1f} replies a {step}, an effective cohort of {seen.effective_cohort:,.1f}."
        )
        if history.missed:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in history.missed.most_common())
            lines.append(
                f"{history.missed.total() / history.asked:.1%} of the orders were missed: {reasons}."
            )
    return lines


def _model(history: RunLog) -> list[str]:
    metrics, lines = history.metrics, []
    names = [name for name in metrics if not name.startswith("averaged_")]
    for prefix, model in ("", "Last model"), ("averaged_", "Running average"):
        shown = [
            f"{name} {figure(name, metrics[prefix + name])}" for name in names if prefix + name in metrics
        ]
        lines += [f"{model}: {', '.join(shown)}."] if shown else []
    return lines


def _time(history: RunLog) -> list[str]:
    seconds = history.seconds
    total = max(sum(seconds.values()), 1e-9)
    shares = [
        f"{name} {seconds.get(phase, 0) / total:.0%}"
        for place, (phase, name) in enumerate(PHASES.items())
        if place < 5 or seconds.get(phase, 0) >= total / 200
    ]
    each = duration(total / history.rounds)
    return [f"{duration(total)}, or {each} a round: {', '.join(shares)}."]
