"""The keys of [task]. The experiment checks their values against these annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedtide.tables.column import Spelling
from fedtide.tables.numbers import DecimalMark
from fedtide.tables.words import name_key
from fedtide_proto.errors import InputError

Model = Literal["linear", "mlp"]
Labels = Sequence[str | int | bool]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Give any new key the default None, which is not recorded, so that stored runs still resume."""

    clients: Sequence[str]
    seed: int
    data: Path
    target: str
    client_column: str | None = None
    group_column: str | None = None
    column_names: Annotated[Sequence[Annotated[str, Field(pattern=r"\S")]], Field(min_length=2)] | None = None
    kind: Literal["auto", "classification", "regression"] = "auto"
    classes: Labels | None = None
    features: Sequence[str] | str | None = None
    ignore: Sequence[str] | str = ()
    categorical: Sequence[str] | str = ()
    categories: Mapping[str, Labels] | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    test_file: Path | None = None
    model: Model = "mlp"
    hidden: Annotated[int, Field(ge=1, le=65_536)] = 64
    regularisation: Annotated[float, Field(ge=0)] | None = None
    min_rows: Annotated[int, Field(ge=1)] = 5
    describe: bool | None = None
    site_intercept: bool | None = None
    accept_outliers: Sequence[str] | str | None = None
    decimal: DecimalMark | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.classes is not None and self.kind == "regression":
            raise InputError('task.classes does not go with kind = "regression". Remove one of them.')
        if both := [name for key, name in self.named("features").items() if key in self.not_features]:
            raise InputError(
                f"task.features names {both[0]!r}, which is the target, an id or ignored. Remove it."
            )
        if self.named("group_column").keys() & {*self.named("target"), *self.named("client_column")}:
            raise InputError(
                "task.group_column names the target or the client column. Name the column that says whose "
                "row it is, such as a patient's id."
            )
        if self.own_tests and self.holdout:
            raise InputError(
                "With {client} in task.test_file, no site needs task.holdout. Remove one of them."
            )
        if self.column_names and name_key(self.target) not in self.named("column_names"):
            raise InputError(
                f"task.column_names lacks the target {self.target!r}. List every column, in order."
            )

    def named(self, option: str) -> dict[str, str]:
        """The columns that an option names, by key."""
        names = getattr(self, option) or ()
        return {name_key(name): name for name in ([names] if isinstance(names, str) else names)}

    @property
    def not_features(self) -> set[str]:
        options = "target", "client_column", "group_column", "ignore"
        return {"", *(key for option in options for key in self.named(option))}

    @property
    def own_tests(self) -> bool:
        return "{client}" in str(self.test_file)

    @property
    def coded(self) -> set[str]:
        """The columns that are categories, whatever their cells look like."""
        return {*self.named("categorical"), *self.named("categories")}

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.decimal, self.day_first, tuple(self.column_names or ()) or None)

    @property
    def labels(self) -> list[str]:
        return list(map(str, self.classes or ()))

    @property
    def holdout_share(self) -> float:
        default = 0.0 if self.test_file else 0.2
        return default if self.holdout is None else self.holdout

    @property
    def question(self) -> dict[str, str]:
        """The options that say what is to be learnt, which every site must share with the server."""
        asked = {"target": name_key(self.target), "kind": self.kind, "classes": ", ".join(self.labels)}
        return asked | ({"group_column": name_key(self.group_column)} if self.group_column else {})
