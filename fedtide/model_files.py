"""Finds the model that a site was given, in a run directory or in the site's own folder."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from fedtide_client.personal.folder import METRICS, SITES, STUDIES, delivered_folder, read_personal
from fedtide_client.personal.layers import PERSONAL
from fedtide_proto.errors import InputError, suggestion
from fedtide_server.storage.file_names import AVERAGED, BEST, DELIVERY, METADATA, MODEL

log = logging.getLogger("fedtide")


def shared_file(run: Path) -> str:
    """The model that sites were offered, or else the one that `predict` uses."""
    if offered := read_object(run / DELIVERY).get("model"):
        return str(offered)
    return AVERAGED if stored_personal(run) else best_file(run)


def best_file(run: Path) -> str:
    return BEST if (run / BEST).exists() else AVERAGED


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it.") from None
    return {}


def stored_personal(run: Path) -> dict[str, list[str]]:
    """What run.json says of personal layers: the `tensors` and the `keys`, or nothing."""
    return dict(read_object(run / METADATA).get(PERSONAL, {}))


def personal_tensors(run: Path, client: str) -> dict[str, Tensor]:
    if not (facts := stored_personal(run)):
        return {}
    if not (run / PERSONAL).is_dir():
        raise InputError(
            f"{run} has no personal layers. They are there only once `simulate` or `run` has ended."
        )
    if not (found := read_personal(run, facts["keys"], client)):
        log.warning(
            "Client %s has not trained in this run, so its personal layers have the initial values.", client
        )
    return {name: found[name] for name in facts["tensors"] if name in found}


def given_in_run(run: Path, client: str) -> tuple[Path, dict[str, Tensor]]:
    """A model file, and the tensors that replace its own. What it lacks is as in the run's other files."""
    if not (delivery := read_object(run / DELIVERY)):
        return run / shared_file(run), personal_tensors(run, client)
    if client not in delivery["delivered"]:
        raise InputError(f"Client {client!r} was given no model. {suggestion(client, delivery['delivered'])}")
    if not (folder := delivered_folder(run, client)).exists():
        raise InputError(f"The model of client {client!r} stays at that site, in its folder's {STUDIES}/.")
    return folder / MODEL if (folder / MODEL).exists() else run / delivery["model"], {}


def given_at_site(path: Path, client: str | None) -> Path | None:
    """The folder of a delivered model, if `path` is that, a study's or a site's. A site's newest counts."""
    if (path / METADATA).exists():
        return None
    if studies := list(path.glob(f"{STUDIES}/*/{MODEL}")):
        path = max(studies, key=lambda own: own.stat().st_mtime).parent
        if len(studies) > 1:
            log.warning("This site has the models of %d studies. The newest is in %s.", len(studies), path)
    if not (path / METRICS).exists():
        return None
    if client is None and (path / SITES).exists():
        raise InputError(f"Several clients have their models in {path}. Say whose to use, with --id.")
    return delivered_folder(path, client) if client else path
