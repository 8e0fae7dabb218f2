"""Which evaluation has been the best so far, for `evaluation.keep_best` and `evaluation.stop_after`."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fedtide_proto.errors import InputError, suggestion
from fedtide_strategies.round import Floats
from fedtide_strategies.stages.robust.bounds import winsorised

_LOWER = re.compile(r"loss|err(or)?|perplexity|ppl|nll|brier|r?mse|mae|mape|wer|cer")
_HIGHER = re.compile(r"acc(uracy)?|auc|auroc|auprc|ap|f1|precision|recall|r2|iou|dice|bleu|rouge\w*|mcc|ndcg")


class Votes(NamedTuple):
    """Each client's own value of the metric, for a run in which some may lie.

    Honest clients differ by more than two models do, so liars could tip even a winsorised mean. Each client
    is therefore compared with itself. A model that all honest clients find worse is then never the best.
    """

    values: dict[str, float]
    """By position on the roster."""
    target: Floats
    attackers: int

    def change_since(self, earlier: Mapping[str, float]) -> float | None:
        """Among the earlier voters. None if so many are new that most of those are honest."""
        if len(self.values.keys() - earlier.keys()) > 2 * self.attackers:
            return None
        clients = sorted(earlier)
        changes = [self.values.get(n, math.nan) - earlier[n] for n in clients]
        bounded = winsorised(np.nan_to_num(changes), self.attackers)
        return float((self.target[list(map(int, clients))] * bounded).sum())


class Sites(NamedTuple):
    """The data behind an evaluation. The default stands for the server's test data."""

    digest: str = ""
    """Of the clients and their weights. Values can be compared only if this is the same."""
    coverage: float = 1.0
    whole: bool = True
    """Whether the clients that have ever evaluated were there to judge this very model."""
    expected: str = ""
    """The digest if none of those were missing."""
    votes: Votes | None = None


@dataclass(frozen=True)
class Best:
    metric: str
    better: Literal["lower", "higher"]
    round: int = 0
    value: float | None = None
    evaluations_since: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    """All of that round's metrics."""
    sites: str | None = ""
    """None if an earlier release stored only the coverage."""
    coverage: float = 1.0
    votes: Mapping[str, float] = field(default_factory=dict)
    last_whole: int = 0
    """The last round whose model all clients have judged."""
    confirmed: "Best | None" = None
    """The best that all clients have judged, while this one was chosen with some of them away.

    A model that drifts toward the clients who stayed looks better to them. So this choice holds only until
    the others are back.
    """

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> "Best":
        return cls(**{**fields, "confirmed": fields.get("confirmed") and cls.stored(fields["confirmed"])})

    @classmethod
    def of(cls, metric: str, better: Literal["lower", "higher"] | None) -> "Best":
        words = re.split(r"[\W_]+", metric.lower())
        lower, higher = (any(map(kind.fullmatch, words)) for kind in (_LOWER, _HIGHER))
        if better is None and lower == higher:
            raise InputError(
                f"Fedtide cannot tell whether a lower or a higher {metric!r} is better. "
                'Set evaluation.better to "lower" or "higher".'
            )
        return cls(metric, better or ("lower" if lower else "higher"))

    def check(self, metrics: Collection[str]) -> None:
        if self.metric not in metrics:
            raise InputError(
                f"evaluation.keep_best: there is no metric {self.metric!r}. "
                f"{suggestion(self.metric, metrics)}"
            )

    def after(self, round: int, metrics: Mapping[str, float], sites: Sites | None) -> "Best":
        """Over other sites the search starts again. Without `sites`, the evaluation cannot be the best."""
        value, sign = metrics.get(self.metric, math.nan), 1 if self.better == "lower" else -1
        if sites is None or not math.isfinite(value):
            return replace(self, evaluations_since=self.evaluations_since + 1)
        passed_best = self.evaluations_since and not self.confirmed and self.sites == sites.expected
        if passed_best and not sites.whole and round <= 2 * self.last_whole:
            return self  # All have seen the model get worse. Only a long absence outweighs that.
        best = replace(self.confirmed or self, last_whole=round) if sites.whole else self
        if (change := best._change_to(value, sites)) is not None and sign * change >= 0:
            return replace(best, evaluations_since=best.evaluations_since + 1)
        return replace(
            best,
            round=round,
            value=value,
            evaluations_since=0,
            metrics=dict(metrics),
            sites=sites.digest,
            coverage=sites.coverage,
            votes=sites.votes.values if sites.votes else {},
            confirmed=None if sites.whole or best.value is None else best.confirmed or best,
        )

    def describe(self) -> dict[str, Any]:
        """For run.json. `metrics` are those of the model that is kept."""
        own = of_one_model({**self.metrics, self.metric: self.value}, self.metric)
        shown = "metric", "better", "round", "value", "evaluations_since", "coverage"
        return {name: getattr(self, name) for name in shown} | {"metrics": own}

    def _change_to(self, value: float, sites: Sites) -> float | None:
        """None if there is no value over the same sites."""
        if self.value is None:
            return None
        if sites.votes:
            return sites.votes.change_since(self.votes)
        same = (
            math.isclose(sites.coverage, self.coverage) if self.sites is None else sites.digest == self.sites
        )
        return value - self.value if same else None


def of_one_model(metrics: Mapping[str, float | None], metric: str) -> dict[str, float]:
    """The metrics of the model that `metric` is of, without the prefix `averaged_`."""
    return {
        name.removeprefix("averaged_"): value
        for name, value in metrics.items()
        if name.startswith("averaged_") == metric.startswith("averaged_")
        and name != "coverage"
        and value is not None
    }
