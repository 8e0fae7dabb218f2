"""A diagnosis in sentences, the same for the terminal and for the report."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.problems import UNDECIDED, by_reason
from fedtide.analysis.formatting import format_duration, format_epsilon, format_metric
from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.bias import NEGLIGIBLE
from fedtide.analysis.participation.counts import OFFLINE_SHARE
from fedtide.analysis.redaction import HIDDEN, is_hidden, shown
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
CHANGES_SHOWN = 8


def findings(diagnosis: Diagnosis) -> dict[str, list[str]]:
    """The lines to show, by topic."""
    measured, log = diagnosis.participation, diagnosis.log
    topics = {
        "Verdict": [problem.text for problem in diagnosis.problems] or ["No problem found."],
        "Model": _model(diagnosis, log) if log else [],
        "Run": _run(log) if log else [],
        "Changes": _changes(log) if log else [],
        "Privacy": _privacy(diagnosis, log) if log else [],
        "Weights": _weights(measured, log),
        "Starved": _starved(measured, log),
        "Clients": _clients(diagnosis, log) if log else [],
        "Cycle": _cycle(measured, log),
        "Staleness": _staleness(measured) + (_delays(log) if log else []),
        "Cohort": _cohort(measured, log),
        "Time": _time(log) if log else [],
        "Probes": diagnosis.probes.lines() if diagnosis.probes else [],
    }
    return {topic: lines for topic, lines in topics.items() if lines}


def no_advice(diagnosis: Diagnosis) -> str:
    """What to say in place of recommendations."""
    kinds = [problem.kind for problem in diagnosis.problems]
    if kinds and kinds[0] in ("skewed", "too-short"):
        return "Too short to tell. Run more rounds, and diagnose again."
    if kinds:
        told = "says what is missing" if kinds[0] in UNDECIDED else "says what is wrong"
        return f"No single setting fixes this. The verdict {told}."
    if diagnosis.learning and diagnosis.learning.still_falling:
        return "The loss was still falling at the end, so more rounds would help."
    if diagnosis.log and not diagnosis.log.finished:
        return "Nothing to change so far."
    return "Nothing to change."


def describe_change(changes: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """One entry of the ledger's `changes`."""
    verbs = {
        "added": "added client",
        "removed": "removed client",
        "revoked": "revoked the certificate of client",
    }
    parts = [f"{verb} {listing(changes[kind])}" for kind, verb in verbs.items() if changes.get(kind)]
    for key, values in changes.get("settings", {}).items():
        old, new = (HIDDEN if is_hidden(key, {**settings, key: own}) else shown(own)[:40] for own in values)
        parts.append(f"{key} from {old} to {new}")
    return "; ".join(parts)


def format_privacy(spent: Mapping[str, Any]) -> str:
    return f"ε = {format_epsilon(spent['epsilon'])} at δ = {spent.get('delta', 0):g}"


def _run(log: RunLog) -> list[str]:
    run = log.run
    if not log.finished:
        limit = run.experiment.time_limit
        planned = f"{format_duration(log.elapsed)} of {format_duration(limit)}" if limit else ""
        return [f"Unfinished, after {planned or f'round {log.rounds:,} of {run.experiment.rounds:,}'}."]
    lines = [f"It ended after round {log.rounds:,}" + (f", and is {run.verdict}." if run.verdict else ".")]
    if run.left_out and run.verdict != "incomplete":
        lines.append(f"It left out {by_reason(run.left_out)}.")
    return lines


def _changes(log: RunLog) -> list[str]:
    run, changes = log.run, list(log.run.roster.changes.items())
    lines = [f"Before round {round:,}: {describe_change(own, run.settings)}." for round, own in changes]
    if len(lines) > CHANGES_SHOWN:
        lines = [
            f"{len(lines) - CHANGES_SHOWN:,} earlier changes are in the ledger.",
            *lines[-CHANGES_SHOWN:],
        ]
    if recounted := sorted({client for counts in log.recounts.values() for client in counts}):
        lines.append(f"The number of examples changed for client {listing([run.ids[n] for n in recounted])}.")
    if pending := sorted(run.roster.to_remove - run.roster.removed.keys()):
        lines.append(f"Client {listing(pending)} was removed after the last round.")
    if run.roster.changed or (recounted and run.experiment.clients.target == "examples"):
        lines.append("Each round is judged by the targets that applied in it.")
    return lines


def _privacy(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    spent, exposure, lines = log.run.privacy, diagnosis.exposure, []
    if spent:
        lines.append(f"{format_privacy(spent)} is spent, for each {spent.get('unit')}.")
    if exposure:
        rounds = f"the last {exposure.cohorts:,} different cohorts" if exposure.cohorts else "all rounds"
        found = f"{len(exposure.clients):,} of the clients" if exposure.clients else "no client"
        lines.append(f"Under secure aggregation, the sums of {rounds} together single out {found}.")
        if exposure.cohorts:
            lines.append("The run is too large to examine whole. More of its sums could single out more.")
    if lines and not log.updates.has_norms:
        lines.append("The clients' norms and losses are withheld, so outlying clients cannot be named.")
    return lines


def _clients(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    ids, columns, updates, lines = log.run.ids, diagnosis.columns, log.updates, []
    members = ~log.run.roster.mask(log.run.roster.removed)
    for key, name in ("norm", "mean update norm"), ("loss", "latest training loss"):
        values = np.where(members, columns[key], np.nan)
        if np.isfinite(values).sum() > 1:
            top = int(np.nanargmax(values))
            lines.append(
                f"Client {ids[top]} has the highest {name}, {values[top]:.3g}. "
                f"The median is {np.nanmedian(values):.3g}."
            )
    if log.worst:
        id, metrics = next(iter(log.worst.items()))
        scores = ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics.items())
        lines.append(f"On its own held-out data, client {id} does worst: {scores}.")
    removed = log.run.roster.removed
    if back := [id for id in updates.first_set_aside if id not in updates.set_aside and id not in removed]:
        lines.append(f"Client {listing(back)} was set aside for a time.")
    return lines


def _delays(log: RunLog) -> list[str]:
    delays = log.updates.delays.summary()
    if not (late := delays["count"].sum()):
        return []
    mean, slowest = np.nansum(delays["mean"] * delays["count"]) / late, int(np.nanargmax(delays["mean"]))
    return [
        f"{late:,.0f} updates came late, by {mean:,.1f} rounds on average and by "
        f"{delays['mean'][slowest]:,.1f} for the slowest client, {log.run.ids[slowest]}."
    ]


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
            f"and client {measured.ids[wanted[ratio.argmin()]]} has {ratio.min():.2g} times."
        ]
    elif measured.bias.found is None:
        lines = [f"Too short to tell bias from chance. So far {off} is off target."]
    elif measured.misplaced < 0.0005:
        lines = ["On target: every client has its share."]
    elif measured.bias.lasting < NEGLIGIBLE and measured.misplaced < 0.05:
        lines = [f"On target: only {off} is off."]
    else:
        lines = [f"No lasting bias: {off} is off target, but not in the same way throughout."]
    if measured.follows_cycle and not rule.memory and not rule.holds_model:
        lines.append("Within a cycle, the weight goes to the clients that are online.")
    if rule.cohort_rates is not None:
        lines.append(
            "These are effective weights: an absent client's share goes to the cohorts that were drawn while "
            "it was online."
        )
    elif rule.memory:
        lines.append("These are effective weights: an absent client acts through what the server remembers.")
    if rule.name == "auto" and rule.memory and measured.counts.offline_share > OFFLINE_SHARE:
        lines.append("auto decays a stored update as the model follows it, so it only approximates a client.")
    if measured.statistics and (measured.statistics.biased or measured.follows_cycle):
        lines.append("That holds for the parameters. BatchNorm statistics follow each round's replies.")
    if rule.holds_model:
        lines.append("The model moves once a window, so only whole windows count.")
    if rule.first_round > 1:
        lines.append(f"The {rule.first_round - 1:,} rounds of warm-up are left out.")
    elif log and log.run.experiment.warmup.rounds:
        lines.append("The run is still in its warm-up, which is plain FedAvg.")
    if log and log.probabilities:
        lines.append(f"Inclusion probabilities are {log.probabilities}.")
    return lines


def _starved(measured: Participation, log: RunLog | None) -> list[str]:
    by_cause, set_aside = defaultdict(list), set(log.updates.set_aside if log else ())
    for client, cause in measured.starved.items():
        by_cause["set aside" if measured.ids[client] in set_aside else cause].append(client)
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
    if not measured.rule.remembers_each_client or not measured.staleness:
        return []
    stalest, oldest = int(np.nanargmax(measured.counts.staleness)), int(np.nanargmax(measured.counts.age))
    return [
        f"A remembered update is {measured.staleness:,.1f} rounds old on average, and "
        f"{measured.counts.staleness[stalest]:,.1f} for the stalest client, {measured.ids[stalest]}. "
        f"The oldest now is client {measured.ids[oldest]}'s, at {measured.counts.age[oldest]:,.0f}."
    ]


def _cohort(measured: Participation, log: RunLog | None) -> list[str]:
    counts = measured.counts
    size = f"{counts.member_rounds.sum() / counts.rounds:,.1f}".removesuffix(".0")
    online = f"{counts.online.sum() / counts.rounds:,.1f} of {size} clients online on average"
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


def _model(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    learning, metrics, lines = diagnosis.learning, log.late_metrics, []
    if learning and all(problem.text != learning.text for problem in diagnosis.problems):
        lines.append(learning.text)
    names = [name for name in metrics if not name.startswith("averaged_")]
    for prefix, model in ("", "Last model"), ("averaged_", "Running average"):
        scores = [
            f"{name} {format_metric(name, metrics[prefix + name])}"
            for name in names
            if prefix + name in metrics
        ]
        if scores:
            lines.append(f"{model}: {', '.join(scores)}.")
    if names:
        lines.append("These are means over the evaluations in the last tenth of the rounds.")
    if (best := log.run.metadata.get("best")) and best.get("value") is not None:
        value = format_metric(best["metric"], best["value"])
        lines.append(f"The best evaluation was in round {best['round']:,}: {best['metric']} {value}.")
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
    clock = " of simulated time" if log.run.simulated_clock else ""
    return [f"{format_duration(total)}{clock}, or {each} a round: {', '.join(shares)}."]
