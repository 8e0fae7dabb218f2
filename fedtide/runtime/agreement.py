"""What the clients of a surveyed task agree on, in a new run or in one that goes on from another."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import terms_of
from fedtide.runtime.backends import Backend
from fedtide_client.task import Json, SurveyedTask
from fedtide_proto.errors import InputError
from fedtide_server.jobs import Context
from fedtide_server.jobs.survey import Survey
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.storage.file_names import AGREEMENT

log = logging.getLogger("fedtide")


def reach_agreement(prepared: Prepared, task: SurveyedTask, backend: Backend) -> Json:
    """A model that the run starts from brings its agreement, since its weights fit no other."""
    experiment = prepared.experiment
    is_table = experiment.task.name == "table"
    earlier = _beside(Path(experiment.start_from), required=is_table) if experiment.start_from else None
    agree: Callable[..., Json] = task.agree
    survey, context = Survey(prepared.task.for_clients), Context(backend.roster, RoundRecord(0))
    summaries = survey.commit({}, context, backend.joining().collect(survey.plan({}, context)))
    if is_table:
        agreement = agree(summaries, earlier, private_rows=terms_of(experiment).unit == "example")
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
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"start_from: cannot read {path} ({error}). The model's weights fit only the labels and the "
            "scaling in that file. Name a run, or put its agreement beside the model."
        ) from None
