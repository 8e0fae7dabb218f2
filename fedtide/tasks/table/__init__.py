"""The `table` task: classification or regression on CSV or Parquet files, with no code.

Each site summarises its rows (`summary`), the server merges the summaries (`agreement`), and everybody then
turns rows into the same tensors (`encoding`). docs/tables.md is the manual.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from fedtide.tasks.table.agreement import agree, check_questions
from fedtide.tasks.table.encoding import build
from fedtide.tasks.table.inheritance import inherit
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.prediction import predict
from fedtide.tasks.table.records import Agreement, Summary, parse
from fedtide.tasks.table.sites import SiteFiles
from fedtide.tasks.table.summary import summarise
from fedtide_client.task import Json, SurveyedTask

__all__ = ["make_task", "predict"]


@wraps(Options, assigned=["__annotations__"], updated=[])  # Its parameters are the fields of Options.
def make_task(**given: Any) -> SurveyedTask:
    """No file is opened until a client's own data is asked for, so the server needs none of them."""
    options = Options(**given)
    files = SiteFiles(options)

    def merge(described: Mapping[str, Json], earlier: Json | None = None, private_rows: bool = False) -> Json:
        """`earlier` is the agreement of the run that this one starts from."""
        summaries = {id: parse(Summary, described[id], f"The summary of {id!r}") for id in sorted(described)}
        check_questions(options, summaries)
        if earlier is None:
            agreement = agree(options, summaries)
        else:
            agreement = inherit(options, parse(Agreement, earlier, "The agreement of start_from"), summaries)
        return agreement.model_dump(mode="json") | ({"split": "strict hash"} if private_rows else {})

    return SurveyedTask(
        describe=lambda client: summarise(options, files.rows_of(client)).model_dump(mode="json"),
        agree=merge,
        build=lambda agreed: build(parse(Agreement, agreed, "The agreement"), options, files),
    )
