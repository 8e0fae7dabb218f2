"""The results table: each group's scores, what is wrong with any of its seeds, and which group is best."""

from collections.abc import Sequence
from math import inf
from operator import itemgetter
from statistics import mean, stdev
from typing import Any

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.problems import UNDECIDED
from fedtide.analysis.formatting import format_duration, format_epsilon, format_metric, format_terms
from fedtide.analysis.ranking import Ranking
from fedtide.analysis.run_log import RunLog

Seeds = dict[RunLog, Diagnosis]
"""Those of a group that can be examined."""
NO_PROBLEM = "no problem found"


def finished_or_all(seeds: Sequence[RunLog]) -> Sequence[RunLog]:
    """The finished seeds, if there are any. One that stopped early would distort the final results."""
    return [log for log in seeds if log.finished] or seeds


def summary(seeds: Sequence[RunLog], metric: str) -> dict[str, Any]:
    def spread(values: Sequence[float]) -> str:
        if len(values) < 2:
            return format_metric(metric, values[0]) if values else ""
        return f"{format_metric(metric, mean(values))} ± {format_metric(metric, stdev(values))}"

    time = format_duration(mean(sum(log.seconds.values()) for log in finished_or_all(seeds)))
    spent = max(filter(None, (log.run.privacy for log in seeds)), key=itemgetter("epsilon"), default=None)
    kept = [best["metrics"] for log in finished_or_all(seeds) if (best := log.best)]
    stale = [own["share"] for log in finished_or_all(seeds) if (own := log.stale(log.late_from))]
    return {
        "seeds": len(seeds),
        "delivered": spread(_scores(seeds, f"delivered_{metric}")),
        "alone": spread(_scores(seeds, f"alone_{metric}")),
        "rounds": max(log.rounds for log in seeds),
        "best": spread([own[metric] for own in kept if metric in own]),
        "last": spread(_scores(seeds, metric)),
        "averaged": spread(_scores(seeds, f"averaged_{metric}")),
        "stale": max(stale, default=0.0),
        "time": time,
        "simulated_clock": seeds[0].run.simulated_clock,
        "epsilon": format_epsilon(spent["epsilon"]) if spent else None,
        "terms": format_terms(spent) if spent else "",
    }


def most_telling(seeds: Seeds) -> RunLog:
    """Of the seeds that ended, the one with the most serious problem, and else the one that got furthest."""

    def order(log: RunLog) -> tuple[bool, float, int]:
        places = [problem.place for problem in seeds[log].problems if problem.kind not in UNDECIDED]
        return not _has_ended(log), min(places, default=inf), -log.rounds

    return min(seeds, key=order)


def verdict(logs: Sequence[RunLog], seeds: Seeds) -> dict[str, Any]:
    """The most telling seed's first problem, and each seed's own if they differ."""
    faults = {log: _label(own) for log, own in seeds.items() if _has_ended(log)}
    text, tone = "–", ""
    if seeds:
        problems, text = seeds[log := most_telling(seeds)].problems, _label(seeds[log])
        tone = "good" if not problems else "" if problems[0].kind in UNDECIDED else "warn"
    if len(set(faults.values())) > 1:
        text += f" ({list(faults.values()).count(text)} of {len(logs)} seeds)"
    else:
        faults = {}
    for log in (log for log in logs if not log.finished):
        faults[log] = (
            f"{'diverged' if log.run.stopped_as_diverged else 'unfinished'}, at round {log.rounds:,}"
        )
    named = (log for log in logs if faults.get(log, NO_PROBLEM) != NO_PROBLEM)
    return {
        "verdict": text,
        "tone": tone,
        "faults": [f"seed {log.run.experiment.seed} {faults[log]}" for log in named],
    }


def best_groups(groups: Sequence[Sequence[RunLog]], learnt: set[RunLog], ranking: Ranking) -> dict[int, str]:
    """The best groups' indices, each with a text of its lead. All their seeds learnt, and ended complete."""
    metric, sign = ranking
    if len({seeds[0].run.experiment.task.name for seeds in groups}) > 1:
        return {}
    scores = {
        place: [sign * value for value in _scores(seeds, metric)]
        for place, seeds in enumerate(groups)
        if all(log.finished and log.run.verdict != "incomplete" and metric in log.scores for log in seeds)
    }
    ranked = sorted((n for n in scores if learnt >= set(groups[n])), key=lambda n: -mean(scores[n]))
    if len(scores) < 2:
        return {}
    shown = {place: format_metric(metric, sign * mean(scores[place])) for place in ranked}
    best = [place for place in ranked if shown[place] == shown[ranked[0]]]
    text = "best" if len(best) == 1 else "joint best"
    if len(best) < len(ranked):
        first, second = scores[ranked[0]], scores[ranked[len(best)]]
        lead = mean(first) - mean(second)
        text += f" by {max(100 * lead, 0.1):.1f} points" if metric.endswith("accuracy") else f" by {lead:.2g}"
        if any(len(values) > 1 and lead < stdev(values) for values in (first, second)):
            text += ", within the seeds' spread"
    return dict.fromkeys(best, text)


def _scores(seeds: Sequence[RunLog], name: str) -> list[float]:
    return [scores[name] for log in finished_or_all(seeds) if name in (scores := log.scores)]


def may_be_best(diagnosis: Diagnosis) -> bool:
    """A run that is too short to tell may be at chance too."""
    learning = diagnosis.learning
    return not learning or not (learning.failed or learning.status == "too-short")


def _has_ended(log: RunLog) -> bool:
    return log.finished or log.run.stopped_as_diverged


def _label(diagnosis: Diagnosis) -> str:
    return diagnosis.problems[0].label if diagnosis.problems else NO_PROBLEM
