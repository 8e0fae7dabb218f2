"""What is wrong with a run, most serious first. A healthy run has no problem."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedtide.analysis.diagnosis.learning import Learning, was_unstable
from fedtide.analysis.diagnosis.shares import Shares
from fedtide.analysis.formatting import by_reason
from fedtide.analysis.participation import Participation
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.site_results import SiteResults
from fedtide_proto.errors import listing
from fedtide_strategies.round import Missed

if TYPE_CHECKING:
    from fedtide.analysis.diagnosis.exposure import Exposure

LABELS = {
    "incomplete": "incomplete",
    "data": "sites' data disagree",
    "outlier": "outlying client",
    "set-aside": "client set aside",
    "no-steps": "client takes no step",
    "diverged": "diverged",
    "no-updates": "rounds without updates",
    "not-learnt": "did not learn",
    "worse": "got worse",
    "harmed": "harms some sites",
    "biased": "biased",
    "skewed": "skewed so far",
    "statistics": "biased BatchNorm",
    "cycle": "follows who is online",
    "starved": "clients left out",
    "shared-harms": "shared model harms some sites",
    "stale": "stale updates",
    "overfits": "overfits",
    "slow": "learns slowly",
    "exposed": "clients exposed",
    "may-harm": "may harm some sites",
    "unrecorded": "shares not recorded",
    "too-short": "too short to tell",
    "unknown": "cannot tell",
}
"""Each kind of problem in its order, with the words for a table."""
UNDECIDED = ("may-harm", "unrecorded", "too-short", "unknown")
HARMS = ("harmed", "shared-harms", "may-harm")
EMPTY_SHARE = 0.9
STALE_ROUNDS = 50
SILENT_SHARE = 0.1
"""A client that was not counted in this last share of the run is taken to be away."""


@dataclass(frozen=True)
class Problem:
    kind: str
    text: str
    clients: Sequence[str] = ()

    @property
    def label(self) -> str:
        return LABELS[self.kind]

    @property
    def place(self) -> int:
        """The most serious kind has the lowest."""
        return list(LABELS).index(self.kind)


def find_problems(
    measured: Participation,
    shares: Shares,
    log: RunLog | None,
    learning: Learning | None,
    exposure: "Exposure | None",
) -> list[Problem]:
    found = [*_of_shares(measured, shares, log), *_of_method(measured, shares)]
    found += _of_starved(measured, shares, log)
    if log and learning:
        found += (
            *_of_left_out(measured, shares, log),
            *_of_outliers(log, learning),
            *_of_rounds(measured, log),
        )
        found += *of_data(log), *of_sites(log.sites)
        kept_best = learning.status == "overfits" and log.run.keeps_best
        if learning.status != "learnt" and not kept_best:
            found.insert(0, Problem(learning.status, learning.text))
    if exposure and exposure.clients:
        text = (
            f"The rounds' sums could single out client {listing(exposure.clients)}, as far as "
            "their updates stay alike. Secure aggregation hides a client only within one round. Keep the "
            'cohorts the same and the weights even, or add noise with privacy.unit = "example".'
        )
        found.append(Problem("exposed", text, exposure.clients))
    first_of_kind = {problem.kind: problem for problem in reversed(found)}
    if learning and learning.failed:
        first_of_kind.pop("too-short", None)
    clients_missing = first_of_kind.keys() & {"incomplete", "set-aside", "starved"}
    if clients_missing and not (shares.by_absence or shares.by_steps):
        first_of_kind.pop("biased", None)  # It would only say again that these clients are missing.
    kept = [own for own in found if own.kind == "data" or first_of_kind.get(own.kind) is own]
    return sorted(kept, key=lambda problem: problem.place)


def of_data(log: RunLog) -> Iterator[Problem]:
    """What the survey of a table's sites warned of, except at sites that have since been removed."""
    for warning in log.run.warnings:
        if not warning["sites"] or set(warning["sites"]) - log.run.gone:
            yield Problem("data", warning["message"], warning["sites"])


def of_sites(sites: SiteResults) -> Iterator[Problem]:
    if harmed := sites.harmed():
        text = f"The delivered model is clearly worse than training alone for {sites.against_alone(harmed)}."
        yield Problem("harmed", text, harmed)
    if spared := [id for id in sites.harmed("shared") if id not in harmed]:
        clients = sites.against_alone(spared, "shared")
        text = f"The shared model is clearly worse than training alone for {clients}."
        if all(sites.scored[id].get("model") != "shared" for id in spared):
            text += " Use the model that was delivered there, and not the shared one."
        yield Problem("shared-harms", text, spared)
    if behind := sites.behind(far=True):
        text = f"The delivered model did far worse than training alone for {sites.against_alone(behind)}."
        yield Problem("may-harm", f"{text} That may be chance.", behind)


def _of_left_out(measured: Participation, shares: Shares, log: RunLog) -> Iterator[Problem]:
    run = log.run
    gone = run.gone
    if run.verdict == "incomplete":
        named = list(run.left_out)
        why = f", because it left out {by_reason(run.left_out)}" if named else ""
        text = f"The run is incomplete{why}."
        text += f" It has not made up for {run.shortfall:.1%} of the objective." if run.shortfall else ""
        if removed := [id for id in named if id in gone]:
            text += f" Client {listing(removed)} has since been removed."
        yield Problem("incomplete", text + _remedy(measured, shares, log, named), named)
    elif aside := [id for id in log.updates.set_aside if id not in gone]:
        text = f"Client {listing(aside)} is set aside, so the model does not learn from it. Check its data."
        yield Problem("set-aside", text, aside)
    if shares.stepless:
        text = (
            f"Client {listing(shares.stepless)} takes no training step, so the model does not learn from it. "
            "If a loader's drop_last discards its only batch, turn that off or use smaller batches."
        )
        yield Problem("no-steps", text, shares.stepless)


def _of_outliers(log: RunLog, learning: Learning) -> Iterator[Problem]:
    run, updates = log.run, log.updates
    gone = run.gone
    outliers = updates.outliers_in_hindsight(learning.status == "learnt")
    # A removed client no longer matters, unless the model has not recovered from its update.
    outliers = {id: found for id, found in outliers.items() if id not in gone or learning.failed}
    if not 0 < len(outliers) <= len(run.ids) / 2:
        return
    id, first = next(iter(outliers.items()))
    if not (learning.failed and was_unstable(log, first.round)):
        text = (
            f"Client {id} is an outlier: its update in round {first.round:,} was {first.ratio:,.3g} times as "
            "large as any other client's, and was counted."
        )
        text += f" So is client {listing([*outliers][1:])}." if len(outliers) > 1 else ""
        remedy = "Check the scale of its inputs and labels."
        if gone >= outliers.keys():
            remedy = "It has been removed, but what the model learnt from it stays. Train again."
        yield Problem("outlier", f"{text} {remedy}", list(outliers))


def _remedy(measured: Participation, shares: Shares, log: RunLog | None, ids: Sequence[str]) -> str:
    """What to do about absent clients. Nobody that was removed, revoked or told to leave is asked back."""
    if log is None:
        return ""
    roster = log.run.roster
    ids = [id for id in ids if id not in log.run.gone]
    text = ""
    if revoked := [id for id in ids if id in roster.revoked]:
        text += (
            f" The certificate of client {listing(revoked)} was revoked, so take it out of the objective "
            "with `fedtide roster remove`."
        )
    if aside := [id for id in ids if id in log.updates.set_aside and id not in revoked]:
        text += f" Check the data of client {listing(aside)}."
    silent = ~(measured.counts.age <= SILENT_SHARE * log.rounds)
    came = set(shares.latecomers)
    if late := [id for id in ids if id in came and not silent[roster.position[id]] and id not in aside]:
        text += f" Client {listing(late)} came late, so raise `rounds` and resume the run."
    present = (id for id, (_, why) in log.last_miss.items() if why in (Missed.NO_STEPS, Missed.BUDGET_SPENT))
    explained = {*revoked, *aside, *present, *(log.run.experiment.availability.leave or ())}
    absent = [id for id in ids if id not in explained and silent[roster.position[id]]]
    if absent and not log.run.simulated:
        text += (
            f" If client {listing(absent)} should take part, get it online and replying. If not, remove it "
            "with `fedtide roster remove`."
        )
    return text


def _of_rounds(measured: Participation, log: RunLog) -> Iterator[Problem]:
    empty, cycle = log.rounds - log.last_update, measured.cycle or 0
    if (lost := log.missed[Missed.TOO_FEW] / max(log.asked, 1)) > 0.5:
        key = "privacy.min_cohort" if log.run.secure_aggregation else "server.min_replies"
        text = f"{lost:.0%} of the updates were lost to rounds with too few clients."
        yield Problem("no-updates", f"{text} Get more clients online together, or lower {key}.")
    elif not log.updated_rounds:
        return
    elif empty > max(log.rounds / 2, 2 * cycle, 10 * log.last_update / log.updated_rounds):
        text = f"No update was counted after round {log.last_update:,} of {log.rounds:,}."
        turns = (log.run.privacy or {}).get("plan", {}).get("turns")
        if turns and measured.counts.counted.max() >= turns:
            text += (
                f" The clients had used up their {turns:,} privacy.turns, so raise that or lower `rounds`."
            )
        yield Problem("no-updates", text)
    elif log.updated_rounds < (1 - EMPTY_SHARE) * (log.rounds - log.idle_by_design) and not log.run.simulated:
        yield Problem("no-updates", f"Only {log.updated_rounds:,} of {log.rounds:,} rounds had any update.")


def _of_starved(measured: Participation, shares: Shares, log: RunLog | None) -> Iterator[Problem]:
    reasons = shares.starved
    if log:
        run = log.run
        reported = {
            *run.to_remove,
            *log.updates.set_aside,
            *log.updates.outliers,
            *shares.stepless,
            *(run.left_out if run.verdict == "incomplete" else ()),
        }
        # A verdict with a shortfall also lists the clients that lack only a little of their shares.
        lost = run.left_out.keys() & {*reasons, *run.roster.revoked} if run.shortfall else run.left_out
        reasons = reasons | {id: reason for id, reason in run.left_out.items() if id in lost}
        reasons = {id: reason for id, reason in reasons.items() if id not in reported}
    if reasons:
        text = f"The model has learnt too little from {by_reason(reasons)}."
        yield Problem("starved", text + _remedy(measured, shares, log, list(reasons)), list(reasons))


def _of_shares(measured: Participation, shares: Shares, log: RunLog | None) -> Iterator[Problem]:
    misplaced = f"{measured.misplaced:.1%} of the weight {'went' if log else 'would go'} to the wrong clients"
    if log and (unrecorded := what_is_unrecorded(measured, log)):
        yield Problem("unrecorded", unrecorded)
    if shares.shortfall is not None:
        if not shares.biased or (log and log.run.verdict == "incomplete"):
            return
        lacks = f"has not made up for {shares.shortfall:.1%} of the objective"
        if measured.follows_availability and not (measured.bias.found or shares.by_steps):
            yield Problem("cycle", f"{_favours_the_online(measured)} At the end, the strategy {lacks}.")
        else:
            yield Problem(
                "biased", f"The model is biased: the strategy {lacks}.{_causes(measured, shares, log)}"
            )
    elif shares.biased:
        text = f"The weights are biased: {misplaced}." if measured.bias.found else "The weights are biased."
        yield Problem("biased", text + _causes(measured, shares, log))
    elif not measured.method.shares_from:
        return
    elif not measured.realised.any():
        yield Problem("too-short", "Too short to tell: no update has moved the model yet.")
    elif shares.biased is None and measured.skewed and not measured.method.traits.stand_ins:
        yield Problem("skewed", f"So far {misplaced}. The run is too short to tell if that evens out.")
    elif shares.biased is None:
        yield Problem("too-short", "Too short to tell whether the weights are biased.")


def what_is_unrecorded(measured: Participation, log: RunLog) -> str:
    """Why the ledger cannot tell the clients' shares, if it cannot."""
    remedy = "Set local.steps in place of local.epochs"
    if log.has_hidden_steps and log.run.verdict != "incomplete":
        return (
            "Under local.epochs a client with more examples takes more steps and weighs more, and [privacy] "
            f"hides by how much. {remedy}."
        )
    if measured.method.shares_from:
        return ""
    text = "The clients' shares of the model cannot be told, because an earlier release wrote this ledger."
    if log.has_unrecorded_steps:
        return f"{text} Under its local.epochs, a client with more examples weighed more. {remedy}."
    return f"{text} It did not record how much the remembered updates moved the model."


def _causes(measured: Participation, shares: Shares, log: RunLog | None) -> str:
    text = " So are its BatchNorm statistics." if measured.statistics and measured.statistics.biased else ""
    if shares.by_absence and not measured.counts.all_always_there:
        text += " Clients that are away or miss rounds weigh less."
    if log and shares.by_steps:
        text += " The clients take unequal numbers of local steps, and those with more weigh more."
        if log.run.experiment.local.epochs and log.run.metadata.get("engine") != "own":
            steps = round(log.steps / log.asked)
            text += f" To keep this strategy, replace local.epochs with local.steps = {steps}."
        else:
            text += " Have the task's `train` take `context.steps` steps, and set local.steps."
    if shares.latecomers and shares.shortfall:
        text += _remedy(measured, shares, log, shares.latecomers)
    if log and log.run.roster.changed and not text:
        text = " It has not yet followed the change of the roster, so raise `rounds` and resume the run."
    return text


def _favours_the_online(measured: Participation) -> str:
    span = f"in a cycle of {measured.cycle or 0:,} rounds"
    if not measured.follows_cycle:
        span = f"for at least {measured.uneven_interval:,} rounds at a time"
    return f"The model favours the clients that are online, {span}."


def _of_method(measured: Participation, shares: Shares) -> Iterator[Problem]:
    statistics, counts, traits = measured.statistics, measured.counts, measured.method.traits
    if statistics and statistics.biased and not shares.biased:
        text = (
            "The model's BatchNorm statistics are biased: they follow whoever replies, and "
            f"{statistics.misplaced:.1%} of their weight went to the wrong clients."
        )
        yield Problem("statistics", text)
    if measured.follows_availability:
        yield Problem("cycle", _favours_the_online(measured))
    once = np.count_nonzero(counts.counted == 1) > np.count_nonzero(counts.counted > 1)
    age = np.nanmean(np.append(counts.age, 0))
    if traits.memory and not traits.stand_ins and once and age > STALE_ROUNDS:
        text = (
            "Most clients that were heard at all were heard only once. Their remembered updates are "
            f"{age:,.0f} rounds old on average, and hold the model back. Ask more clients in a round."
        )
        yield Problem("stale", text)
