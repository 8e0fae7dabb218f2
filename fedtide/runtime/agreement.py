"""What the clients of a surveyed task agree on, in a new run or in one that goes on from another."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import terms_of
from fedtide.runtime.backends import Backend
from fedtide_client.survey import DescribedTask
from fedtide_client.task import Json, SurveyedTask
from fedtide_proto.errors import InputError, listing
from fedtide_proto.messages.survey import Detail
from fedtide_server.jobs import Context
from fedtide_server.jobs.survey import Survey
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.storage.control import members_after, read_roster_changes
from fedtide_server.storage.file_names import AGREEMENT, DESCRIPTION, WARNINGS
from fedtide_server.storage.run_directory import RunDirectory

log = logging.getLogger("fedtide")


def survey(prepared: Prepared, backend: Backend, directory: RunDirectory) -> dict[str, Json]:
    """The clients' summaries. What they tell people is stored at once, so it is there if the run stops."""
    experiment, task = prepared.experiment, prepared.task.source
    compares = isinstance(task, DescribedTask) and terms_of(experiment).discloses("descriptions")
    detail: Detail = "description" if experiment.describes else "profile" if compares else "summary"
    job, context = Survey(prepared.task.for_clients, detail), Context(backend.roster, RoundRecord(0))
    summaries = job.commit({}, context, backend.joining().collect(job.plan({}, context)))
    if not isinstance(task, DescribedTask):
        return summaries
    if not compares:
        log.info('The sites\' codes and labels are not compared, as privacy.disclose lacks "descriptions".')
        return summaries
    directory.check_present()
    description, warnings = task.review(summaries)
    for warning in warnings:
        log.warning("%s", warning["message"])
    write_json(directory, WARNINGS, warnings)
    if experiment.describes:
        write_json(directory, DESCRIPTION, description)
        if silent := [id for id, own in description.items() if not own["columns"]]:
            log.warning("By their own settings, these sites send no description: %s.", listing(silent))
    return summaries


def write_json(directory: RunDirectory, name: str, value: object) -> None:
    directory.write_text(name, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def reach_agreement(
    prepared: Prepared, task: SurveyedTask, backend: Backend, directory: RunDirectory
) -> Json:
    """A model that the run starts from brings its agreement, since its weights fit no other."""
    experiment = prepared.experiment
    is_table = experiment.task.name == "table"
    earlier = _beside(Path(experiment.start_from), required=is_table) if experiment.start_from else None
    agree: Callable[..., Json] = task.agree
    summaries = survey(prepared, backend, directory)
    if is_table:
        private = terms_of(experiment).unit == "example"
        agreement = agree(summaries, earlier, private_rows=private, trains=experiment.rounds > 0)
    else:
        agreement = agree(summaries)
        # With other keys it is from another task, such as one for pretraining.
        earlier = earlier if earlier and earlier.keys() == agreement.keys() else None
        agreement = earlier or agreement
    if earlier:
        log.info("The clients take over the %s of %s.", AGREEMENT, experiment.start_from)
    # As the clients will read it, so that everybody builds from the very same values.
    return dict(json.loads(json.dumps(agreement)))


def _beside(start: Path, *, required: bool) -> Json | None:
    path = (start if start.is_dir() else start.parent) / AGREEMENT
    if not (required or path.exists()):
        return None
    try:
        agreement = dict(json.loads(path.read_bytes()))
        if required and agreement.get("sites"):  # A table's model has also seen those who joined later.
            agreement["sites"] = list(members_after(agreement["sites"], read_roster_changes(path.parent)))
        return agreement
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"start_from: cannot read {path} ({error}). The model's weights fit only the labels and the "
            "scaling in that file. Name a run, or put its agreement beside the model."
        ) from None
