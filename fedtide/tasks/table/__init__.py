"""The `table` task: classification or regression on CSV or Parquet files, with no code.

Each site summarises its rows (`survey`), the server merges the summaries (`agreement`), and everybody then
turns rows into the same tensors (`encoding`). docs/tables.md is the manual.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedtide.tasks.table.agreement import agree
from fedtide.tasks.table.encoding import build
from fedtide.tasks.table.prediction import predict
from fedtide.tasks.table.schema import Agreement, Kind, Model, Options, Spelling, Summary, parse
from fedtide.tasks.table.sites import Sites
from fedtide.tasks.table.survey import summarise
from fedtide_client.task import Json, SurveyedTask

__all__ = ["make_task", "predict"]


def make_task(
    *,
    clients: Sequence[str],
    seed: int,
    data: Path,
    target: str,
    client_column: str | None = None,
    kind: Kind = "auto",
    classes: Sequence[str | int | bool] | None = None,
    features: Sequence[str] | str | None = None,
    ignore: Sequence[str] | str = (),
    categorical: Sequence[str] | str = (),
    categories: Mapping[str, Sequence[str | int | bool]] | None = None,
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None,
    test_file: Path | None = None,
    model: Model = "mlp",
    hidden: Annotated[int, Field(ge=1, le=65_536)] = 64,
    min_rows: Annotated[int, Field(ge=1)] = 5,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
) -> SurveyedTask:
    """No file is opened until a client's own data is asked for, so the server needs none of them."""
    options = Options(
        data=Path(data),
        target=target,
        client_column=client_column,
        kind=kind,
        classes=None if classes is None else tuple(map(str, classes)),
        features=None if features is None else _names(features),
        ignore=_names(ignore),
        categorical=_names(categorical),
        categories={name: tuple(map(str, values)) for name, values in (categories or {}).items()},
        holdout=holdout if holdout is not None else 0.0 if test_file else 0.2,
        test_file=Path(test_file) if test_file else None,
        model=model,
        hidden=hidden,
        min_rows=min_rows,
        spelling=Spelling(decimal=decimal, day_first=day_first),
    )
    sites = Sites(options, clients, seed)

    def merge(described: Mapping[str, Json]) -> Json:
        summaries = {id: parse(Summary, described[id], f"The summary of {id!r}") for id in sorted(described)}
        return agree(options, summaries).model_dump(mode="json")

    return SurveyedTask(
        describe=lambda client: summarise(options, sites.site(client)).model_dump(mode="json"),
        agree=merge,
        build=lambda agreed: build(parse(Agreement, agreed, "The agreement"), options, sites),
    )


def _names(columns: Sequence[str] | str) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns)
