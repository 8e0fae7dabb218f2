"""Which evaluation has been the best so far, for `evaluation.keep_best` and `evaluation.stop_after`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from fedtide_proto.errors import InputError, suggestion

_LOWER = re.compile(r"loss|err(or)?|perplexity|ppl|nll|brier|r?mse|mae|mape|wer|cer")
_HIGHER = re.compile(r"acc(uracy)?|auc|auroc|auprc|ap|f1|precision|recall|r2|iou|dice|bleu|rouge\w*|mcc|ndcg")


@dataclass(frozen=True)
class Best:
    metric: str
    better: Literal["lower", "higher"]
    round: int = 0
    value: float | None = None
    evaluations_since: int = 0
    equal_coverage: bool = False
    """Whether to start afresh when other clients evaluate, because their losses are not comparable."""
    coverage: float = 1.0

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

    def check(self, metrics: Mapping[str, float]) -> None:
        if self.metric not in metrics:
            raise InputError(
                f"evaluation.keep_best: there is no metric {self.metric!r}. "
                f"{suggestion(self.metric, metrics)}"
            )

    def after(self, round: int, metrics: Mapping[str, float]) -> "Best":
        value, sign = metrics.get(self.metric, math.nan), 1 if self.better == "lower" else -1
        coverage = metrics.get("coverage", 1.0)
        afresh = self.equal_coverage and not math.isclose(coverage, self.coverage)
        if math.isfinite(value) and (self.value is None or afresh or sign * value < sign * self.value):
            return replace(self, round=round, value=value, evaluations_since=0, coverage=coverage)
        return replace(self, evaluations_since=self.evaluations_since + 1)
