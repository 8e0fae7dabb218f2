"""The results table: each group's scores, what is wrong with any of its seeds, and which group is best."""

from collections.abc import Sequence
from operator import itemgetter
from statistics import mean, stdev
from typing import Any

from fedtide.analysis.diagnosis.learning import judge_learning
from fedtide.analysis.diagnosis.problems import LABELS
from fedtide.analysis.formatting import format_duration, format_epsilon, format_metric, format_terms
from fedtide.analysis.run_log import RANKING_METRICS, RunLog


def finished_or_all(seeds: Sequence[RunLog]) -> Sequence[RunLog]:
    """The finished seeds, if there are any. One that stopped early would distort the final results."""
    return [log for log in seeds if log.finished] or seeds


def summary(seeds: Sequence[RunLog], metric: str) -> dict[str, Any]:
    def spread(values: Sequence[float]) -> str:
        if len(values) < 2:
            return format_metric(metric, values[0]) if values else "–"
        return f"{format_metric(metric, mean(values))} ± {format_metric(metric, stdev(values))}"

    time = format_duration(mean(sum(log.seconds.values()) for log in finished_or_all(seeds)))
    spent = max(filter(None, (log.run.privacy for log in seeds)), key=itemgetter("epsilon"), default=None)
    kept = [best["metrics"] for log in finished_or_all(seeds) if (best := log.best)]
    stale = [own["share"] for log in finished_or_all(seeds) if (own := log.stale(log.late_from))]
    return {
        "seeds": len(seeds),
        "faults": [
            f"seed {log.run.experiment.seed} {fault}" for log in seeds if (fault := _fault(log, seeds))
        ],
        "rounds": max(log.rounds for log in seeds),
        "best": spread([own[metric] for own in kept if metric in own]) if kept else None,
        "last": spread(_scores(seeds, metric)),
        "averaged": spread(_scores(seeds, f"averaged_{metric}")),
        "stale": max(stale, default=0.0),
        "time": time,
        "simulated_clock": seeds[0].run.simulated_clock,
        "epsilon": format_epsilon(spent["epsilon"]) if spent else None,
        "terms": format_terms(spent) if spent else "",
    }


def best_groups(groups: Sequence[Sequence[RunLog]]) -> dict[int, str]:
    """The best groups' indices, each with a text of its lead. All seeds of such a group ended complete."""
    metric = next((name for name in RANKING_METRICS if any(_scores(seeds, name) for seeds in groups)), None)
    if metric is None or len({seeds[0].run.experiment.task.name for seeds in groups}) > 1:
        return {}
    sign = RANKING_METRICS[metric]
    scores = {
        place: [sign * value for value in _scores(seeds, metric)]
        for place, seeds in enumerate(groups)
        if all(log.finished and log.run.verdict != "incomplete" and metric in log.metrics for log in seeds)
    }
    ranked = sorted((place for place in scores if scores[place]), key=lambda place: -mean(scores[place]))
    if len(ranked) < 2:
        return {}
    shown = {place: format_metric(metric, sign * mean(scores[place])) for place in ranked}
    best = [place for place in ranked if shown[place] == shown[ranked[0]]]
    text = "best" if len(best) == 1 else "joint best"
    if len(best) < len(ranked):
        first, second = scores[ranked[0]], scores[ranked[len(best)]]
        lead = mean(first) - mean(second)
        text += f" by {max(100 * lead, 0.1):.1f} points" if sign > 0 else f" by {lead:.2g}"
        if any(len(values) > 1 and lead < stdev(values) for values in (first, second)):
            text += ", within the seeds' spread"
    return dict.fromkeys(best, text)


def _scores(seeds: Sequence[RunLog], name: str) -> list[float]:
    return [late[name] for log in finished_or_all(seeds) if name in (late := log.late_metrics)]


def _fault(log: RunLog, seeds: Sequence[RunLog]) -> str | None:
    """What went wrong in this seed, if anything. The group's verdict covers only one of its seeds."""
    if not log.finished:
        return f"{'diverged' if log.run.stopped_as_diverged else 'unfinished'}, at round {log.rounds:,}"
    if len(seeds) == 1:
        return None
    if log.run.verdict == "incomplete":
        return LABELS["incomplete"]
    learning = judge_learning(log)
    return LABELS[learning.status] if learning.failed else None
