"""The last message of a run: a site is given its model, and says how well that serves it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from flwr.app import RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedtide_proto.errors import MalformedError
from fedtide_proto.intervals import Interval
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.setup import read_json
from fedtide_proto.messages.training import MOST_METRICS
from fedtide_proto.score_counts import SIZE, ScoreCounts

RESULTS = "query.results"

Choice = Literal["shared", "tuned", "alone"]
Model = Literal["delivered", Choice]
MODELS: tuple[Model, ...] = get_args(Model)
Sharing = Literal["all", "metrics", "sum", "nothing"]

_Name = Annotated[str, Field(max_length=200)]
_Value = Annotated[float, Field(gt=-1e100, lt=1e100)]
"""Sums and squares of these cannot overflow."""
_Counts = Annotated[list[Annotated[int, Field(ge=0, lt=2**40)]], Field(min_length=SIZE, max_length=SIZE)]


@dataclass(frozen=True)
class Request:
    """Beside it are the shared model, the local work of one turn, and the model that the run started from."""

    scores: bool
    """Whether the site measures its models."""
    tune: int
    """The most turns for which it fine-tunes the shared model."""
    alone: int
    """The most turns for which it trains by itself."""
    threshold: float
    described: bool
    """Whether the run also describes the site, and hides small counts there."""
    with_frozen: bool
    """Whether its model file holds the frozen tensors too."""


def sharing(terms: Terms) -> Sharing:
    """What leaves a site. Intervals and bins would give away the number of its examples."""
    if not terms.protects_updates:
        return "all"
    if "evaluations" not in terms.disclose:
        return "nothing"
    return "sum" if terms.secure_aggregation else "all" if terms.discloses("counts") else "metrics"


def column(model: Model, metric: str) -> str:
    return metric if model == "delivered" else f"{model}_{metric}"


class SiteResult(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: Choice | None = None
    """Which one the site was given."""
    missing: Literal["it has no held-out examples", "its evaluation failed, as its log explains"] | None = (
        None
    )
    examples: Annotated[int, Field(ge=1, lt=2**53)] | None = None
    metrics: Annotated[dict[_Name, _Value], Field(max_length=len(MODELS) * MOST_METRICS)] = {}
    intervals: Annotated[
        dict[_Name, tuple[_Value, _Value]], Field(max_length=len(MODELS) * MOST_METRICS)
    ] = {}
    counts: dict[Model, _Counts] = {}

    @classmethod
    def read(cls, reply: RecordDict) -> Self:
        try:
            return cls.model_validate(read_json(reply))
        except ValidationError as error:
            raise MalformedError("its results are not valid") from error

    @classmethod
    def pooled(cls, counts: Mapping[Model, list[int]]) -> Self:
        """Of several sites' counts, added up. A model that some of them lack is left out."""
        parsed = {model: ScoreCounts.from_list(own) for model, own in counts.items()}
        rows = int(parsed["delivered"].bins.sum()) if parsed else 0
        result = cls(examples=rows or None)
        for model in (model for model, own in parsed.items() if rows and own.bins.sum() == rows):
            result.counts[model] = counts[model]
            for name, (value, interval) in parsed[model].metrics().items():
                result.add(column(model, name), value, interval)
        return result

    def add(self, name: str, value: float, interval: Interval | None) -> None:
        self.metrics[name] = value
        if interval:
            self.intervals[name] = min(value, interval[0]), max(value, interval[1])

    def entry(self) -> dict[str, Any]:
        """As sites.json has it."""
        shown = (model for model in self.counts if column(model, "calibration_error") in self.metrics)
        curves = {model: ScoreCounts.from_list(self.counts[model]).calibration() for model in shown}
        facts = {"model": self.model, "missing": self.missing, "examples": self.examples}
        details = {"intervals": self.intervals, "calibration": curves}
        metrics = {name: value for name, value in self.metrics.items() if name not in facts | details}
        return {key: own for key, own in (facts | metrics | details).items() if own not in (None, {})}
