"""Under which names the sites keep a run's personal layers, and those of the run that it starts from."""

import logging
import secrets
import shutil
from pathlib import Path

from fedtide.experiment.schema import Experiment
from fedtide.model_files import stored_personal
from fedtide_client.personal.layers import PERSONAL
from fedtide_proto.errors import InputError, listing
from fedtide_proto.model_layout import Layout

log = logging.getLogger("fedtide")


def personal_facts(
    experiment: Experiment, layout: Layout, run: Path, *, resumed: bool
) -> dict[str, list[str]]:
    """A new run gets a new key, since another's personal layers would not fit its shared ones."""
    tensors = [spec.names[0] for spec in layout.personal]
    if tensors and experiment.probes and experiment.probes.every:
        raise InputError(
            "Probes measure one model for all clients, which personal layers rule out. Remove [probes]."
        )
    if resumed:
        return stored_personal(run) or (
            {"tensors": tensors, "keys": [secrets.token_hex(8)]} if tensors else {}
        )
    start = Path(experiment.start_from or "")
    parent = start if start.is_dir() else start.parent
    earlier = stored_personal(parent) if experiment.start_from else {}
    if untrained := [name for name in earlier.get("tensors", ()) if name not in tensors]:
        log.warning(
            "The sites of %s kept %s, so its model has only their initial values. To go on from the sites' "
            "own, list them in local.personal.",
            *(parent, listing(untrained)),
        )
    if not tensors:
        return {}
    if earlier and (parent / PERSONAL).is_dir():  # Its clients' folders are in its directory.
        shutil.copytree(parent / PERSONAL, run / PERSONAL, dirs_exist_ok=True)
    return {"tensors": tensors, "keys": [secrets.token_hex(8), *earlier.get("keys", ())]}
