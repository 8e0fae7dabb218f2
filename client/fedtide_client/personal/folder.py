"""The part of a site's folder that holds its personal layers and the models that it was given."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from flwr.app import RecordDict
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fedtide_client.personal.layers import PERSONAL
from fedtide_client.site.folder import SiteFolder, file_name
from fedtide_proto.durable import sync
from fedtide_proto.errors import InputError
from fedtide_proto.messages import training
from fedtide_proto.messages.results import SiteResult
from fedtide_proto.messages.setup import Setup

log = logging.getLogger("fedtide")

DELIVERED, ATTRIBUTES, OWN_RESULTS = "delivered", "delivered-attributes", "own-results"
"""With PERSONAL, these are the records of a reply that never leave the site."""
STUDIES, SITES = "studies", "delivered"
MODEL, METRICS = "model.safetensors", "metrics.json"
_OWNER = "client"
_KINDS = "", ".dp-sgd"
_DESCRIPTIONS = {"shared": "the shared model", "tuned": "a fine-tuned model", "alone": "its own model"}


class SiteModels:
    """Gives a request the site's personal tensors, and takes from a reply all that stays at the site."""

    def __init__(self, site: SiteFolder, setup: Setup) -> None:
        self._site, self._setup = site, setup
        self._is_run = site.is_run
        self._told: set[str] = set()
        # Under DP-SGD, tensors that were ever trained without noise would carry the rows into the updates.
        self._kinds = _KINDS[setup.privacy.get("unit") == "example" :]

    def give(self, client: str, request: RecordDict) -> RecordDict:
        if not self._setup.personal:
            return request
        own = RecordDict({name: record for name, record in request.items() if name != PERSONAL})
        if tensors := self.read_personal(client):
            own[PERSONAL] = training.write_tensors(tensors)
        elif client not in self._told and "config" in request:
            self._told.add(client)
            is_news = training.read_work(request).round > 1
            log.log(
                logging.DEBUG if self._is_run else logging.WARNING if is_news else logging.INFO,
                "Client %s has no personal layers of this run in %s, so they start from the initial values.",
                *(client, self._site.path),
            )
        return own

    def take(self, client: str, reply: RecordDict) -> RecordDict:
        if PERSONAL in reply:
            self.keep_personal(client, training.read_tensors(reply, PERSONAL))
            del reply[PERSONAL]
        if DELIVERED in reply:
            self._deliver(client, reply)
            del reply[DELIVERED], reply[ATTRIBUTES], reply[OWN_RESULTS]
        return reply

    def read_personal(self, client: str) -> Mapping[str, Tensor]:
        return read_personal(self._site.path, self._setup.personal, client, self._kinds)

    def keep_personal(self, client: str, tensors: Mapping[str, Tensor]) -> None:
        with _writing(self._site.path):
            self._site.part(PERSONAL)
            path = _personal_file(self._site.path, self._setup.personal[0], client, self._kinds[0])
            _write(path, _bytes(tensors))

    def _deliver(self, client: str, kept: RecordDict) -> None:
        result = SiteResult.model_validate_json(str(kept[OWN_RESULTS]["text"]))
        with _writing(self._site.path):
            folder = self._folder_of(client)
            _write(folder / METRICS, json.dumps(result.entry(), indent=2).encode())
            if self._is_run and result.model == "shared" and not self._setup.personal:
                (folder / MODEL).unlink(missing_ok=True)  # The run's own file is that model.
                return
            if self._setup.agreement is not None:
                _write(folder / "agreement.json", json.dumps(self._setup.agreement, indent=2).encode())
            if attributes := training.read_tensors(kept, ATTRIBUTES):
                _write(folder / "model.attributes.safetensors", _bytes(attributes))
            _write(folder / MODEL, _bytes(training.read_tensors(kept, DELIVERED)))
        shown = "loss", "accuracy", "auc", "shared_loss", "alone_loss"
        metrics = ", ".join(f"{name} {result.metrics[name]:.4g}" for name in shown if name in result.metrics)
        log.log(
            logging.DEBUG if self._is_run else logging.INFO,
            "Client %s keeps %s%s. It is in %s.",
            *(client, _DESCRIPTIONS[result.model or "shared"], metrics and f" ({metrics})", folder / MODEL),
        )

    def _folder_of(self, client: str) -> Path:
        """Clients may share a site's folder. The study's own place in it is then the first one's."""
        if self._is_run:
            return self._site.part(SITES) / file_name(client)
        study = self._setup.study
        folder = self._site.part(STUDIES) / (study if study.isalnum() else file_name(study))
        folder.mkdir(exist_ok=True)
        with suppress(FileExistsError), (folder / _OWNER).open("x", encoding="utf-8") as owner:
            owner.write(client)
        return delivered_folder(folder, client)


def delivered_folder(folder: Path, client: str) -> Path:
    """Where a client's model is, in a run's directory or in a study's."""
    owns = (folder / _OWNER).is_file() and (folder / _OWNER).read_text(encoding="utf-8") == client
    return folder if owns else folder / SITES / file_name(client)


def read_personal(
    site: Path, keys: Sequence[str], client: str, kinds: Sequence[str] = _KINDS
) -> dict[str, Tensor]:
    """Those of the first of the runs with these `keys` in which the client has trained."""
    for path in filter(
        Path.exists, (_personal_file(site, key, client, kind) for key in keys for kind in kinds)
    ):
        try:
            return load(path.read_bytes())
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the personal layers in {path} ({error}). Restore that file, or delete it to "
                "start from the initial values."
            ) from None
    return {}


def _personal_file(site: Path, key: str, client: str, kind: str) -> Path:
    return site / PERSONAL / file_name(key) / f"{file_name(client)}{kind}.safetensors"


def _bytes(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.clone() for name, tensor in tensors.items()})  # It refuses shared memory.


def _write(path: Path, content: bytes) -> None:
    """A crash leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    scratch.write_bytes(content)
    sync(scratch)
    scratch.replace(path)


@contextmanager
def _writing(site: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the site's folder {site}: {error.strerror}. Allow that, or name another --site."
        ) from error
