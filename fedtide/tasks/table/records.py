"""What a site tells the server, and what all agree on."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from fedtide.tables.column import Content, Spelling
from fedtide.tasks.table.holdout import Split
from fedtide.tasks.table.options import Model
from fedtide_proto.errors import InputError


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Moments(_Record):
    count: PositiveInt
    mean: float
    variance: NonNegativeFloat


class ColumnSummary(_Record):
    name: str
    content: Content
    gaps: bool = False
    percent: bool | None = None
    moments: Moments | None = None
    zero_and_one: bool = False
    """Whether those are its values, which keeps it usable where one is too rare to show in `moments`."""
    counts: dict[str, PositiveInt] = {}
    """Only values that at least `min_rows` rows share. Rarer ones may be counted with one of them."""
    withheld: str | None = None
    """Why the site says nothing of this column's values."""


class TargetSummary(_Record):
    content: Content
    percent: bool | None = None
    labels: list[str] | None = None
    moments: Moments | None = None
    whole_values: int | None = None
    """How many different values there are, if all are whole numbers."""


class Histogram(_Record):
    edges: list[float]
    """Between the bins, since the outer ones are open."""
    counts: list[PositiveInt | None]


class ColumnDescription(_Record):
    """None stands for a number that is suppressed."""

    content: Content | None = None
    missing: NonNegativeInt | None = None
    mean: float | None = None
    deviation: NonNegativeFloat | None = None
    histogram: Histogram | None = None
    counts: dict[str, NonNegativeInt] = {}
    others: NonNegativeInt | None = None
    """The rows of all suppressed categories, with the missing values if their number is suppressed."""
    merged: list[str] = []
    """The categories among those that are not rare."""
    merged_missing: bool = False
    """Whether nearly all of those are missing values."""


class LabelDescription(_Record):
    rows: PositiveInt
    columns: dict[str, ColumnDescription]


class Description(_Record):
    """A site's entry in description.json."""

    rows: PositiveInt | None = None
    unlabelled: NonNegativeInt | None = None
    target: str | None = None
    columns: dict[str, ColumnDescription] = {}
    by_target: dict[str, LabelDescription] = {}


_Size = Annotated[float, Field(ge=1e-12, le=1e12)]


class LabelProfile(_Record):
    size: _Size
    means: dict[str, dict[str, Annotated[float, Field(ge=-1e6, le=1e6)]]]
    """By column and category, or "" for a measurement: its standard score among the site's rows."""


class Profile(_Record):
    """What the server needs to compare a site with the others. Columns and codes are named by their keys."""

    codes: dict[str, dict[str, _Size]]
    """About how many rows, or groups, have each."""
    constant: list[str]
    labels: dict[str, LabelProfile]


class Summary(_Record):
    """Everything about a site's rows that leaves the site."""

    question: dict[str, str]
    rows: PositiveInt
    holds_out: bool
    target: TargetSummary
    columns: list[ColumnSummary]
    profile: Profile | None = None
    description: Description | None = None


class Scale(_Record):
    mean: float
    deviation: PositiveFloat


class Feature(_Record):
    name: str
    content: Literal["numbers", "dates", "text"]
    scale: Scale | None = None
    categories: list[str] = []
    gaps: bool
    """Whether a further input says that the value is missing."""

    @property
    def width(self) -> int:
        return (1 if self.scale else len(self.categories)) + self.gaps


class Regularisation(_Record):
    """For each branch of the model, the factor on its output and the weight decay."""

    linear_gain: PositiveFloat
    hidden_gain: PositiveFloat
    linear_decay: NonNegativeFloat
    hidden_decay: NonNegativeFloat


class Agreement(_Record):
    """Enough to turn rows into inputs, build the model, and turn its outputs into predictions."""

    table_format: Literal[1]
    target: str
    classes: list[str] = []
    target_scale: Scale | None = None
    """Given for regression alone."""
    features: list[Feature]
    percentages: list[str] = []
    """The columns whose numbers are written with a % sign."""
    input_gain: PositiveFloat
    """Every input is multiplied by this."""
    left_out: dict[str, str]
    """Columns that are not features, with the reason."""
    model: Model
    hidden: PositiveInt
    regularisation: Regularisation | None = None
    """None for a plain linear model or MLP."""
    spelling: Spelling
    sites: list[str] = []
    """Those that sent a summary. Any other is compared with them when it joins."""
    accept_outliers: list[str] = []
    keep_best: Literal["averaged_loss"] | None = None
    """The default of evaluation.keep_best."""
    split: Split = "shuffle"
    group_column: str | None = None
    own_tests: bool | None = None
    """Whether each site must have a `test_file` of its own, or only may. None if the server may have one."""
    site_intercept: bool = False
    earlier_sites: list[str] = []
    """Those of the runs that the model went through before."""
    unseen: list[str] = []
    """In a run that trains nothing, the sites that the model has never seen, which evaluate on all rows."""
    inherited: bool = False
    """Whether the columns and their scales are those of the run whose model this one started from."""


_R = TypeVar("_R", bound=_Record)


def parse(record: type[_R], data: Any, what: str) -> _R:
    try:
        return record.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{what} is not that of a table task ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "Use the same task and the same version of Fedtide everywhere."
        ) from None
