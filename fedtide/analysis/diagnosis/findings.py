"""A diagnosis in sentences, the same for the terminal and for the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.problems import HARMS, UNDECIDED, what_is_unrecorded
from fedtide.analysis.diagnosis.shares import Shares
from fedtide.analysis.formatting import by_reason, format_duration, format_metrics, format_spending
from fedtide.analysis.participation import Participation
from fedtide.analysis.redaction import HIDDEN, is_hidden, shown
from fedtide.analysis.run_log import RunLog
from fedtide_proto.errors import listing
from fedtide_server.storage.file_names import WARNINGS
from fedtide_server.target import TOLERATED_SHARE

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
    "save": "checkpoints",
    "other": "other",
}
CHANGES_SHOWN = 8
MOST_WARNINGS = 20
NOTABLY_LOWERED = 0.05
SAME_SEED = (
    "Two runs with one seed can be subtracted: if one of them lacks a client, the difference of their sums "
    "is that client's update. Give each run a seed of its own."
)


def findings(diagnosis: Diagnosis) -> dict[str, list[str]]:
    """The lines to show, by topic."""
    measured, log = diagnosis.participation, diagnosis.log
    topics = {
        "Delivered": log.sites.lines() if log else [],
        "Verdict": _verdict(diagnosis),
        "Data": _data(log) if log else [],
    }
    if log and not log.rounds:
        first = log.run.metadata.get("first_metrics")
        topics["Model"] = [f"On the test data: {format_metrics(first)}."] if first else []
        return {topic: lines for topic, lines in topics.items() if lines}
    topics |= {
        "Model": _model(diagnosis, log) if log else [],
        "Run": _run(log) if log else [],
        "Changes": _changes(log) if log else [],
        "Privacy": _privacy(diagnosis, log) if log else [],
        "Weights": _weights(measured, diagnosis.shares, log),
        "Defence": _defence(diagnosis, log) if log else [],
        "Starved": _starved(measured, diagnosis.shares, log),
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
    if kinds and kinds[0] == "data":
        return "Correct the data or the task's options, as the verdict says."
    if kinds and kinds[0] in HARMS:
        return "Check those sites' data. If it is right, let each keep a layer of its own (local.personal)."
    if kinds and kinds[0] in ("skewed", "too-short"):
        return "Too short to tell. Run more rounds, and diagnose again."
    if kinds == ["unrecorded"] and diagnosis.log and not diagnosis.log.has_hidden_steps:
        return "Train again with this release, or resume the run for more rounds, to have the shares checked."
    if kinds and kinds[0] in ("not-learnt", "worse"):
        return (
            "The curves do not blame the step size. Check the task's labels and loss, and the other findings."
        )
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


def _verdict(diagnosis: Diagnosis) -> list[str]:
    warnings = [problem for problem in diagnosis.problems if problem.kind == "data"]
    lines = [own.text for own in diagnosis.problems if own not in warnings[MOST_WARNINGS:]]
    if (more := len(warnings) - MOST_WARNINGS) > 0:
        lines.append(f"warnings.json has {more:,} more warnings about the data.")
    return lines or ["No problem found."]


def _data(log: RunLog) -> list[str]:
    rows = {id: site.get("rows") for id, site in log.run.description.items()}
    lines = []
    if known := [count for count in rows.values() if count is not None]:
        lines.append(f"{sum(known):,} rows, with {min(known):,} to {max(known):,} at a site.")
    if rows and (silent := [id for id in log.run.ids if rows.get(id) is None and id not in log.run.gone]):
        lines.append(f"Client {listing(silent)} gave no description.")
    run = log.run
    if run.experiment.task.name == "table" and run.is_private and not (run.path / WARNINGS).exists():
        lines.append(
            'The sites\' columns and labels were not compared. That needs "descriptions" in disclose.'
        )
    return lines


def _defence(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    if not (attackers := log.run.method.get("attackers")):
        return []
    opening = f"It is set to withstand {attackers:,} attacker{'s' * (attackers > 1)}"
    if not log.run.method.get("stand_ins"):
        return [f"{opening}. The weights do not show whose updates this rule left out."]
    lowered = log.updates.mean_lowered
    named = [n for n in np.argsort(-lowered, kind="stable").tolist() if lowered[n] >= NOTABLY_LOWERED]
    if not named:
        return [f"{opening}, and lowered no client's weight by {NOTABLY_LOWERED:.0%} or more."]
    clients = listing([f"{log.run.ids[n]} by {lowered[n]:.0%}" for n in named], max(2 * attackers, 12))
    return [
        f"{opening}. Over the run, it lowered the weight of client {clients}.",
        "Their updates were unlike most others'. Unusual data causes that too, so check their data first.",
        f"The weights above are from before it took {lowered @ diagnosis.participation.target:.0%} in all.",
    ]


def _run(log: RunLog) -> list[str]:
    run = log.run
    if not log.finished:
        limit = run.experiment.time_limit
        planned = f"{format_duration(log.elapsed)} of {format_duration(limit)}" if limit else ""
        return [f"Unfinished, after {planned or f'round {log.rounds:,} of {run.experiment.rounds:,}'}."]
    lines = [f"It ended after round {log.rounds:,}" + (f", and is {run.verdict}." if run.verdict else ".")]
    if run.left_out and run.verdict != "incomplete":
        verb = "left out" if run.shortfall is None else "falls short for"
        lines.append(f"It {verb} {by_reason(run.left_out)}.")
    return lines


def _changes(log: RunLog) -> list[str]:
    run, changes = log.run, list(log.run.roster.changes.items())
    lines = [f"Before round {round:,}: {describe_change(own, run.settings)}." for round, own in changes]
    if (earlier := len(lines) - CHANGES_SHOWN) > 0:
        lines[:earlier] = [f"{earlier:,} earlier changes are in the ledger."]
    if recounted := sorted({client for counts in log.recounts.values() for client in counts}):
        lines.append(f"The number of examples changed for client {listing([run.ids[n] for n in recounted])}.")
    if pending := sorted(run.to_remove - run.roster.removed.keys()):
        lines.append(f"Client {listing(pending)} was removed after the last round.")
    if run.roster.changed or (recounted and run.experiment.clients.target == "examples"):
        lines.append("Each round is judged by the targets that applied in it.")
    return lines


def _privacy(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    spent, exposure, lines = log.run.privacy, diagnosis.exposure, []
    bounded = spent and spent["unit"] == "example"
    if spent:
        lines.append(format_spending(spent))
    if exposure:
        rounds = f"the last {exposure.cohorts:,} different cohorts" if exposure.cohorts else "all rounds"
        found = f"{len(exposure.clients):,} of the clients" if exposure.clients else "no client"
        lines.append(f"Under secure aggregation, the sums of {rounds} together single out {found}.")
        if exposure.cohorts:
            lines.append("The run is too large to examine whole. More of its sums could single out more.")
        lines.append(SAME_SEED + (" The noise of this run's ε bounds what that reveals." if bounded else ""))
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
    if log.worst and not log.sites.scored:
        id, metrics = next(iter(log.worst.items()))
        lines.append(f"On its own held-out data, client {id} does worst: {format_metrics(metrics)}.")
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


def _weights(measured: Participation, shares: Shares, log: RunLog | None) -> list[str]:
    method, traits, counts = measured.method, measured.method.traits, measured.counts
    if not method.shares_from:
        return ["Not recorded. The table has each client's share of the replies' weights instead."]
    if not measured.realised.any():
        return ["No update has moved the model yet."]
    lines = [_standing(measured, shares, log)]
    if log and (undrawn := np.count_nonzero((counts.online > 0) & (counts.counted + counts.missed == 0))):
        lines.append(f"{undrawn:,} clients were reachable but not drawn. The sample represents them.")
    if measured.follows_cycle and not traits.memory and not traits.holds:
        lines.append("Within a cycle, the weight goes to the clients that are online.")
    if traits.memory:
        lines.append("These are effective weights: an absent client acts through what the server remembers.")
    if measured.statistics and (measured.statistics.biased or measured.follows_cycle):
        lines.append("That holds for the parameters. BatchNorm statistics follow each round's replies.")
    if traits.holds:
        lines.append("The model moves once a window, so only whole windows count.")
    if method.shares_from > method.first_round:
        lines.append(f"They start at round {method.shares_from:,}, as an earlier release recorded none.")
    elif method.first_round > 1:
        lines.append(f"The {method.first_round - 1:,} rounds of warm-up are left out.")
    elif log and log.run.experiment.warmup.rounds:
        lines.append("The run is still in its warm-up, which is plain FedAvg.")
    if log and log.probabilities:
        lines.append(f"Inclusion probabilities are {log.probabilities}.")
    return lines


def _standing(measured: Participation, shares: Shares, log: RunLog | None) -> str:
    """Whether the clients have their shares. It never says more for them than the verdict does."""
    off, wanted = f"{measured.misplaced:.1%} of the weight", np.flatnonzero(measured.target > 0)
    ratio = measured.realised[wanted] / measured.target[wanted]
    extremes = (
        f" Client {measured.ids[wanted[ratio.argmax()]]} has {ratio.max():.3g} times its target, "
        f"and client {measured.ids[wanted[ratio.argmin()]]} has {ratio.min():.2g} times."
    ) * (measured.misplaced > TOLERATED_SHARE / 2)
    if shares.is_momentary:
        cause = "a window's order" if measured.method.traits.holds else "the chance of the draw"
        return f"No lasting bias. In the last rounds, {cause} leaves a shortfall of {shares.shortfall:.1%}."
    if log and log.run.falls_short:
        share = f"{shares.shortfall:.1%}" if shares.shortfall else "part"
        whole_run = f" Over the whole run, {off} is off target.{extremes}" if extremes else ""
        return f"Off target: the run has not made up for {share} of the objective.{whole_run}"
    if shares.biased and measured.bias.found:
        return f"Biased: {off} {'went' if log else 'would go'} to the wrong clients.{extremes}"
    if shares.biased or (log and what_is_unrecorded(measured, log)):
        return f"Apart from the clients' own numbers of steps, which are hidden, {off} is off target."
    if shares.stepless:
        return f"Off target: the weight of client {listing(shares.stepless)} moves nothing."
    if shares.biased is None:
        return f"Too short to tell bias from chance. So far {off} is off target."
    if max(measured.misplaced, shares.shortfall or 0) < 0.0005 and not (log and log.run.left_out):
        return "On target: every client has its share."
    if shares.shortfall is not None:
        made_up = f"all but {shares.shortfall:.1%} of the" if shares.shortfall >= 0.0005 else "the whole"
        text = f"On target: the run has made up for {made_up} objective."
        if measured.misplaced > TOLERATED_SHARE:
            text += (
                f" Over the whole run {off} is off, but by chance or in rounds that the model has forgotten."
            )
        return text
    return f"No lasting bias: {off} is off target, by chance or in early rounds."


def _starved(measured: Participation, shares: Shares, log: RunLog | None) -> list[str]:
    causes = shares.starved
    if log:
        causes = causes | dict.fromkeys(log.updates.set_aside, "set aside")
        causes |= dict.fromkeys(shares.stepless, "takes no step")
        causes = {id: cause for id, cause in causes.items() if id not in log.run.roster.removed}
    if not causes:
        return [] if log and (log.run.left_out or log.run.falls_short) else ["Nobody."]
    share = sum(target for id, target in zip(measured.ids, measured.target, strict=True) if id in causes)
    return [f"{share:.1%} of the objective: {by_reason(causes)}."]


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
    if not measured.method.traits.memory or not measured.staleness:
        return []
    stalest, oldest = int(np.nanargmax(measured.counts.staleness)), int(np.nanargmax(measured.counts.age))
    return [
        f"A client's latest update is {measured.staleness:,.1f} rounds old on average, and "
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
        step = "window" if measured.method.traits.holds else "round"
        cohort, effective = measured.cohort, measured.effective_cohort
        lines.append(f"{cohort:,.1f} replies a {step}, an effective cohort of {effective:,.1f}.")
        if log.idle_by_design:
            share = log.idle_by_design / log.rounds
            lines.append(
                f"In {share:.0%} of the rounds privacy's limits let nobody be asked. That is no bias."
            )
        if log.missed:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in log.missed.most_common())
            lines.append(f"{log.missed.total() / log.asked:.1%} of the requests were missed: {reasons}.")
    return lines


def _model(diagnosis: Diagnosis, log: RunLog) -> list[str]:
    learning, late, lines = diagnosis.learning, log.late_metrics, []
    if best := log.best:
        use = ", which `fedtide predict` uses" if log.run.experiment.task.name == "table" else ""
        scores = format_metrics(best["metrics"] or {best["metric"]: best["value"]})
        lines.append(f"Best model{use}: {scores}. It is from round {best['round']:,}, by {best['metric']}.")
        lines += _stale(log.stale(best["round"], best["round"]), "In that evaluation, ")
    names = [name for name in late if not name.startswith("averaged_") and name != "coverage"]
    for prefix, model in ("averaged_", "Running average"), ("", "Last model"):
        if own := {name: late[prefix + name] for name in names if prefix + name in late}:
            lines.append(f"{model}: {format_metrics(own)}.")
    if names:
        these = "The last two" if best else "These"
        lines.append(f"{these} are means over the evaluations in the last tenth of the rounds.")
        if late.get("coverage", 1) < 0.995:
            lines.append(f"They cover the held-out data of {late['coverage']:.0%} of the objective.")
        lines += _stale(log.stale(log.late_from), "In those, up to ")
    if not best and (peak := log.run.metadata.get("best")) and peak.get("value") is not None:
        value = format_metrics({peak["metric"]: peak["value"]})
        lines.append(f"The best evaluation was in round {peak['round']:,}: {value}.")
    if learning and all(problem.text != learning.text for problem in diagnosis.problems):
        lines.append(learning.text)
    return lines


def _stale(stale: Mapping[str, float] | None, opening: str) -> list[str]:
    if not stale:
        return []
    return [
        f"{opening}{stale['share']:.0%} of the objective was away, and counts by stale evaluations of "
        f"earlier models, from round {stale['since']:,} or later."
    ]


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
