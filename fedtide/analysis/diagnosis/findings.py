"""A diagnosis in sentences, the same for the terminal and for the report."""

from collections import defaultdict

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.bias import NEGLIGIBLE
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
    """The lines to show, by topic."""
    measured, log = diagnosis.participation, diagnosis.log
    topics = {
        "Weights": _weights(measured, log),
        "Starved": _starved(measured),
        "Cycle": _cycle(measured, log),
        "Staleness": _staleness(measured) if measured.rule.memory else [],
        "Cohort": _cohort(measured, log),
        "Model": _model(log) if log else [],
        "Time": _time(log) if log else [],
        "Probes": diagnosis.probes.lines() if diagnosis.probes else [],
    }
    return {topic: lines for topic, lines in topics.items() if lines}


def verdict(measured: Participation) -> str:
    if not measured.bias.found and _follows_cycle(measured):
        return "follow the cycle"
    return {True: "biased", False: "no bias found", None: "too short to tell"}[measured.bias.found]


def no_advice(measured: Participation) -> str:
    if measured.starved or (measured.bias.found and not measured.counts.counted.all()):
        return "No setting makes up for clients that do not reply. Get them online and replying."
    if measured.bias.found:
        return "Nothing to change in the settings. More replies from the rarest clients would help."
    return "Nothing to change so far." if measured.bias.found is None else "Nothing to change."


def format_duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def format_metric(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}"


def _follows_cycle(measured: Participation) -> bool:
    return measured.follows_cycle and not measured.rule.memory and not measured.rule.holds_model


def _weights(measured: Participation, log: RunLog | None) -> list[str]:
    if not measured.realised.any():
        return ["No update has moved the model yet."]
    rule, off = measured.rule, f"{measured.misplaced:.1%} of the weight"
    if measured.bias.found:
        wanted = np.flatnonzero(measured.target > 0)
        ratio = measured.realised[wanted] / measured.target[wanted]
        lines = [
            f"Biased: {off} {'went' if log else 'would go'} to the wrong clients. "
            f"Client {measured.ids[wanted[ratio.argmax()]]} has {ratio.max():.3g} times its target, "
            f"and client {measured.ids[wanted[ratio.argmin()]]} {ratio.min():.2g} times."
        ]
    elif measured.bias.found is None:
        lines = [f"Too few rounds to tell bias from chance. So far {off} is off target."]
    elif measured.misplaced < 0.0005:
        lines = ["On target: every client has its share."]
    elif measured.bias.lasting < NEGLIGIBLE and measured.misplaced < 0.05:
        lines = [f"On target: only {off} is off."]
    else:
        lines = [f"No lasting bias: {off} is off target, but not in the same way throughout."]
    if _follows_cycle(measured):
        lines.append("Within a cycle, the weight goes to the clients that are online.")
    if rule.memory:
        lines.append("These are effective weights: an absent client acts through what the server remembers.")
        if rule.name == "auto":
            lines[-1] += " auto decays stale updates, so a stale client has less weight than this."
    if rule.holds_model:
        lines.append("The model moves once a window, so only whole windows count.")
    if rule.first_round > 1:
        lines.append(f"The {rule.first_round - 1:,} rounds of warm-up are left out.")
    elif log and log.run.experiment.warmup.rounds:
        lines.append("The run is still in its warm-up, which is plain FedAvg.")
    if log and log.probabilities:
        lines.append(f"Inclusion probabilities are {log.probabilities}.")
    return lines


def _starved(measured: Participation) -> list[str]:
    by_cause = defaultdict(list)
    for client, cause in measured.starved.items():
        by_cause[cause].append(client)
    return [
        f"{cause.capitalize()}: client {listing([measured.ids[client] for client in clients])} "
        f"({measured.target[clients].sum():.1%} of the objective)."
        for cause, clients in by_cause.items()
    ] or ["Nobody."]


def _cycle(measured: Participation, log: RunLog | None) -> list[str]:
    if not measured.cycle:
        note = f" The weights stay uneven for {measured.uneven_interval or 0:,} rounds at a time."
        return ["None found." + (note if measured.uneven_interval else "")]
    lines = [
        f"Availability repeats every {measured.cycle:,} rounds. "
        f"In a typical round {measured.counts.offline_share:.0%} of the objective is offline."
    ]
    every = log.run.experiment.evaluation.every if log and log.metrics else None
    if every and every > measured.cycle / 3:
        lines.append(f"With evaluation.every = {every:,}, the curves cannot show changes within the cycle.")
    return lines


def _staleness(measured: Participation) -> list[str]:
    if measured.staleness is None:
        return []
    stalest, oldest = int(np.nanargmax(measured.counts.staleness)), int(np.nanargmax(measured.counts.age))
    return [
        f"A remembered update is {measured.staleness:,.1f} rounds old on average, and "
        f"{measured.counts.staleness[stalest]:,.1f} for the stalest client, {measured.ids[stalest]}. "
        f"The oldest now is client {measured.ids[oldest]}'s, at {measured.counts.age[oldest]:,.0f}."
    ]


def _cohort(measured: Participation, log: RunLog | None) -> list[str]:
    counts = measured.counts
    online = f"{counts.online.sum() / counts.rounds:,.1f} of {len(measured.ids):,} clients online on average"
    if empty := counts.rounds - counts.busy_rounds:
        online += f", and nobody in {empty / counts.rounds:.1%} of the rounds"
    lines = [f"{online}."]
    if log:
        step = "window" if measured.rule.holds_model else "round"
        cohort, effective = measured.cohort, measured.effective_cohort
        lines.append(f"{cohort:,.1f} replies a {step}, an effective cohort of {effective:,.1f}.")
        if log.missed:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in log.missed.most_common())
            lines.append(f"{log.missed.total() / log.asked:.1%} of the requests were missed: {reasons}.")
    return lines


def _model(log: RunLog) -> list[str]:
    metrics, lines = log.metrics, []
    names = [name for name in metrics if not name.startswith("averaged_")]
    for prefix, model in ("", "Last model"), ("averaged_", "Running average"):
        shown = [
            f"{name} {format_metric(name, metrics[prefix + name])}"
            for name in names
            if prefix + name in metrics
        ]
        lines += [f"{model}: {', '.join(shown)}."] if shown else []
    return lines


def _time(log: RunLog) -> list[str]:
    seconds = log.seconds
    total = max(sum(seconds.values()), 1e-9)
    shares = [
        f"{name} {seconds.get(phase, 0) / total:.0%}"
        for place, (phase, name) in enumerate(PHASES.items())
        if place < 5 or seconds.get(phase, 0) >= total / 200
    ]
    each = format_duration(total / log.rounds)
    return [f"{format_duration(total)}, or {each} a round: {', '.join(shares)}."]
