"""The `table` task: classification or regression on CSV or Parquet files, with no code.

Each site summarises its rows (`summary`), the server merges the summaries (`agreement`), and everybody then
turns rows into the same tensors (`encoding`). docs/how-to/tables.md is the manual.
"""

import logging
from collections.abc import Mapping

from fedtide.tasks import with_keys_of
from fedtide.tasks.table.agreement import agree, check_questions
from fedtide.tasks.table.description import side_by_side
from fedtide.tasks.table.disagreement import disagreements
from fedtide.tasks.table.encoding import build
from fedtide.tasks.table.inheritance import inherit
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.prediction import predict
from fedtide.tasks.table.records import Agreement, Summary, parse
from fedtide.tasks.table.sites import SiteFiles
from fedtide.tasks.table.summary import summarise
from fedtide_client.survey import DescribedTask, Review
from fedtide_client.task import Json
from fedtide_proto.messages.survey import Detail

__all__ = ["make_task", "predict"]

logger = logging.getLogger(__name__)

_STRICT: Json = {"split": "strict hash", "unseen": []}
"""Under example-level privacy no row moves another, and no row that can be trained on is evaluated."""


@with_keys_of(Options)
def make_task(options: Options) -> DescribedTask:
    """No file is opened until a client's own data is asked for, so the server needs none of them."""
    files = SiteFiles(options)

    def read(described: Mapping[str, Json]) -> dict[str, Summary]:
        summaries = {id: parse(Summary, own, f"The summary of {id!r}") for id, own in described.items()}
        check_questions(options, summaries)
        return summaries

    def merge(
        described: Mapping[str, Json],
        earlier: Json | None = None,
        private_rows: bool = False,
        trains: bool = True,
    ) -> Json:
        """`earlier` is the agreement of the run that this one starts from."""
        summaries = read({id: described[id] for id in sorted(described)})
        if earlier is None:
            agreement = agree(options, summaries)
        else:
            before = parse(Agreement, earlier, "The agreement of start_from")
            agreement = inherit(options, before, summaries, validates=not trains)
        changes: Json = {"site_intercept": True} if options.site_intercept else {}
        return agreement.model_dump(mode="json") | changes | (_STRICT if private_rows else {})

    def describe(client: str, detail: Detail = "summary") -> Json:
        return summarise(options, files.rows_of(client), detail).model_dump(mode="json", exclude_unset=True)

    def review(described: Mapping[str, Json]) -> Review:
        summaries = read(described)
        return Review(side_by_side(summaries), disagreements(options, summaries))

    return DescribedTask(
        describe=describe,
        describe_in=describe,
        review=review,
        agree=merge,
        build=lambda agreed: build(parse(Agreement, agreed, "The agreement"), options, files),
        protect_examples=_with_strict_split,
    )


def _with_strict_split(agreed: Json) -> Json:
    if agreed.get("split") != _STRICT["split"]:
        logger.warning(
            "The server asks for a hold-out in which one row can move others, as in a run that Fedtide 0.2.0 "
            "began. Example-level privacy rules that out, so this site holds rows out by their hash. Its "
            "metrics are too optimistic if earlier rounds trained on those rows."
        )
    return agreed | _STRICT
