"""A run of no rounds and no model, which only describes the sites of a table."""

import json
import logging
import shlex
from importlib.metadata import version

import tomli_w

from fedtide.analysis.stored_run import StoredRun
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.agreement import survey, write_json
from fedtide.runtime.backends import Backend
from fedtide.runtime.result import Result
from fedtide_client.task import Json, SurveyedTask
from fedtide_proto.errors import InputError, listing
from fedtide_server.ledger.verdict import Verdict
from fedtide_server.storage.file_names import DESCRIPTION, EXPERIMENT, LEDGER, WARNINGS
from fedtide_server.storage.run_directory import RunDirectory

log = logging.getLogger("fedtide")


def describe_sites(prepared: Prepared, backend: Backend, directory: RunDirectory) -> Result:
    """What would stop a training run is only a warning here, since finding it is the purpose."""
    experiment, task = prepared.experiment, prepared.task.source
    if directory.is_resumable():
        raise InputError(f"{directory.path} holds a run that has trained. For rounds = 0, change --out.")
    if not isinstance(task, SurveyedTask):
        raise InputError("With this task, rounds = 0 needs start_from with a model to evaluate.")
    summaries = survey(prepared, backend, directory)
    try:
        task.agree(summaries)
    except InputError as error:
        message = f"Training would stop: {error}"
        log.warning("%s", message)
        stop: Json = {"kind": "stops", "sites": [], "column": None, "message": message}
        write_json(directory, WARNINGS, [stop, *json.loads((directory.path / WARNINGS).read_bytes())])
    absent = {id: "it did not answer" for id in backend.roster.ids if id not in summaries}
    verdict = Verdict("incomplete" if absent else "complete", absent, len(absent) / len(backend.roster.ids))
    facts = {
        "carrier": backend.carrier,
        "objective": prepared.objective,
        "study": prepared.study.hash,
        "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
        "method": prepared.algorithm.recipe.traits(),
    }
    directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()), private=experiment.may_hold_secrets)
    directory.write_text(LEDGER, "")
    directory.write_metadata(facts | verdict._asdict())
    return Result.of(StoredRun.open(directory.path), [], task)


def description_summary(result: Result) -> str:
    """The closing lines of such a run."""
    sites, warnings = (json.loads((result.directory / name).read_bytes()) for name in (DESCRIPTION, WARNINGS))
    sizes = [f"{id} ({own['rows']:,} rows)" if own["rows"] else id for id, own in sites.items()]
    rows = [
        ("Sites", listing(sizes, 10)),
        *([("No answer", listing(list(result.left_out)))] if result.left_out else []),
        *(("Warning", warning["message"]) for warning in warnings[:10]),
        ("Results", f"{result.directory}: {DESCRIPTION}, {WARNINGS}"),
        ("Next", f"fedtide report {shlex.quote(str(result.directory))}"),
    ]
    return "\n".join(
        ["Described the sites, and trained nothing.", *(f"  {name:<16}{text}" for name, text in rows)]
    )
