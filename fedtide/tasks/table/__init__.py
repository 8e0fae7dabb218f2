"""The `table` task: classification or regression on CSV or Parquet files, with no code.

Each site summarises its rows (`summary`), the server merges the summaries (`agreement`), and everybody then
turns rows into the same tensors (`encoding`). docs/how-to/tables.md is the manual.
"""

import logging
from collections.abc import Mapping

from fedtide.tasks import with_keys_of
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

logger = logging.getLogger(__name__)

_STRICT = {"split": "strict hash"}


@with_keys_of(Options)
def make_task(options: Options) -> SurveyedTask:
    """No file is opened until a client's own data is asked for, so the server needs none of them."""
    files = SiteFiles(options)

    def merge(described: Mapping[str, Json], earlier: Json | None = None, private_rows: bool = False) -> Json:
        """`earlier` is the agreement of the run that this one starts from."""
        summaries = {id: parse(Summary, described[id], f"The summary of {id!r}") for id in sorted(described)}
        check_questions(options, summaries)
        if earlier is None:
            agreement = agree(options, summaries)
        else:
            agreement = inherit(options, parse(Agreement, earlier, "The agreement of start_from"), summaries)
        return agreement.model_dump(mode="json") | (_STRICT if private_rows else {})

    return SurveyedTask(
        describe=lambda client: summarise(options, files.rows_of(client)).model_dump(mode="json"),
        agree=merge,
        build=lambda agreed: build(parse(Agreement, agreed, "The agreement"), options, files),
        protect_examples=_with_strict_split,
    )


def _with_strict_split(agreed: Json) -> Json:
    if not agreed.items() >= _STRICT.items():
        logger.warning(
            "The server asks for a hold-out in which one row can move others, as in a run that Fedtide 0.2.0 "
            "began. Example-level privacy rules that out, so this site holds rows out by their hash. Its "
            "metrics are too optimistic if earlier rounds trained on those rows."
        )
    return agreed | _STRICT
