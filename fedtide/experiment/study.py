"""A study: what sites are told of an experiment, with its task's files, under one hash.

It travels as one JSON document, whose SHA-256 is the hash. That has no place for a link or a file's mode.
Importing this module does not import torch.
"""

import hashlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from glob import glob
from pathlib import Path, PurePosixPath
from typing import Any, Self
from unicodedata import normalize

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_private_key
from pydantic import ValidationError

from fedtide.experiment.paths import PATH_KEY, is_path
from fedtide.experiment.schema import FROM_PYTHON, Experiment
from fedtide.experiment.sources import Sources
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError
from fedtide_proto.wire import limits

STEP_SIZES = (
    *("local.lr", "local.lr_decay", "local.lr_decay_every", "local.schedule", "local.lr_warmup"),
    *("warmup.lr", "strategy.server_lr"),
)
WAITING = (
    *("time_limit", "probes.deadline", "server.deadline", "server.start_with", "server.patience"),
    *("server.round_seconds", "server.over_select", "server.late_updates", "server.buffer"),
    *("server.max_staleness", "server.min_replies", "server.checkpoint_every", "server.memory_budget_gb"),
)
_STARTS, _OWN_STRATEGY = "<a model of the server's>", "server:"
SERVERS_OWN = "save_frozen", "availability", "privacy.accounts", "compare", "study.files"

_SECRET_KEY = re.compile(
    r"pass(word|wd|phrase)|pwd|secret|credential|(^|(api|access|auth|hf|private)_?)(key|token)$"
    r"|(^|[_-])(pass|pw|auth|authori[sz]ation|login|cookie)$",
    re.IGNORECASE,
)
_DATA_KEY = re.compile(
    r"(^|_)data(_|$)|(^|_)(dataset|train(ing)?|test|val(id(ation)?)?|eval|csv)(_?(set|file|path|dir|folder))?s?$"
)
_ELSEWHERE = re.compile(
    r"^[/\\~]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.($|[/\\])|://|\w:\S+@\w|\b(password|pwd)="
    r"|^(bearer|basic|token) [\w.+/=-]{16,}$|PRIVATE KEY-----",
    re.IGNORECASE,
)
"""Text that names a place outside the study's folder, or a login."""
_FILE_PART = re.compile(r"(?!(con|prn|aux|nul|(com|lpt)\d)(\.|$))\w([\w .+-]{0,78}\w)?", re.IGNORECASE)
_COMPILED = ".pyc", ".pyd", ".so"
"""Python would run these in place of the source that the site's owner has read."""


@dataclass(frozen=True)
class Study:
    settings: dict[str, Any]
    """The experiment's tables, without the step sizes, the waiting and what is the server's own."""
    files: Mapping[str, bytes]
    site_options: list[str]
    """The task's options of which each site has its own value."""

    @classmethod
    def of(cls, experiment: Experiment, sources: Sources | None) -> Self:
        """The experiment has its defaults filled in, so that a run's own copy gives the same hash."""
        settings = experiment.to_dict()
        for key in *STEP_SIZES, *WAITING, *SERVERS_OWN:
            table, _, name = key.rpartition(".")
            (settings.get(table, {}) if table else settings).pop(name, None)
        settings |= {"start_from": _STARTS} if experiment.start_from else {}
        files = dict(sources.files) if sources and not sources.is_installed else {}
        listed = _listed_files(experiment, sources)
        task, own = settings["task"], experiment.clients.own_options or ()
        name = sources.reference if sources else task["name"]
        if name == "table" and "test_file" in task:
            task.setdefault("holdout", 0.0)  # The default follows a path that the sites are not told.
        if sources:
            inside = {str(sources.folder / file): file for file in listed}
            task = {
                key: inside.get(value, value) if isinstance(value, str) else value
                for key, value in task.items()
            }
        withheld = {*_local_options(name, task, listed), *task.keys() & own} - {"name"}
        settings["task"] = {key: value for key, value in task.items() if key not in withheld} | {"name": name}
        strategy = settings["strategy"]
        for key in strategy.keys() & {"selection", "weighting"}:
            strategy[key] = strategy[key].rpartition(":")[2]
        if ":" in strategy["name"]:  # Its options are the server's own, and may be secret.
            settings["strategy"] = {"name": _OWN_STRATEGY + strategy["name"].rpartition(":")[2]}
        return cls(settings, listed | files, sorted(withheld))

    @classmethod
    def parse(cls, document: bytes) -> Self:
        """Read what a server sent, and refuse whatever a site must never act on."""
        _check_size(len(document))
        try:
            parts = json.loads(document)
            files = {name: b64decode(text, validate=True) for name, text in parts["files"].items()}
            study = cls(dict(parts["settings"]), files, list(map(str, parts["site_options"])))
            if study.document != document:
                raise ValueError
            study.check()
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise InputError(
                "It is not a study, or holds something other than settings and plain files."
            ) from None
        return study

    @cached_property
    def document(self) -> bytes:
        files = {name: b64encode(data).decode() for name, data in self.files.items()}
        return json.dumps(
            {"settings": self.settings, "files": files, "site_options": self.site_options}, sort_keys=True
        ).encode()

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.document).hexdigest()

    @cached_property
    def experiment(self) -> Experiment:
        """Nothing that it names has been opened."""
        try:
            return Experiment.model_validate(self.settings)
        except ValidationError as error:
            raise InputError(f"Its settings are not valid: {explain(error, Experiment)}") from None

    @property
    def has_own_strategy(self) -> bool:
        return (name := self.experiment.strategy.name).startswith(_OWN_STRATEGY) or name == FROM_PYTHON

    @property
    def evens_steps(self) -> bool:
        """Whether its method may give every client the mean of the steps of their epochs."""
        return self.has_own_strategy or self.experiment.strategy.name == "auto"

    def check(self) -> None:
        _check_size(len(self.document))
        _check_names(self.files)
        task = self.experiment.task
        for key in *STEP_SIZES, *WAITING, *SERVERS_OWN:
            table, _, name = key.rpartition(".")
            if name in (self.settings.get(table) or {} if table else self.settings):
                raise InputError(f"It has the setting {key}, which is no part of a study.")
        if self.experiment.start_from not in (None, _STARTS):
            raise InputError("It sets start_from to a path, but paths come only from a site's own file.")
        where, own_code, function = task.name.rpartition(":")
        is_module = not where.endswith(".py") and all(map(str.isidentifier, where.split(".")))
        if own_code and not (function.isidentifier() and (is_module or where in self.files)):
            raise InputError(f"Its task {task.name!r:.200} is not among its files.")
        for key in _local_options(task.name, task.model_extra or {}, self.files):
            raise InputError(
                f"It sets task.{key:.80}, but paths and logins come only from a site's own file."
            )

    def why_not_offered(self, sources: Sources | None) -> str:
        """Ordinary clients have their own files, so a server runs even if it cannot offer its study."""
        try:
            self.check()
        except InputError as problem:
            return str(problem)
        for name, data in self.files.items():
            if _holds_key(name, data):
                return f"Its file {name} holds a private key. Have each site name its own in a task's option."
            if sources and not (sources.folder / name).resolve().is_relative_to(sources.folder.resolve()):
                return f"Its file {name} is a link that leads out of the task's folder. Put a copy there."
        return ""


def _local_options(task: str, options: Mapping[str, Any], files: Mapping[str, bytes]) -> list[str]:
    # A built-in task's other text, such as a column's name, is never opened, whatever it looks like.
    return [
        key
        for key, v in options.items()
        if (_is_local(key, v, files) if ":" in task else PATH_KEY.search(key))
    ]


def _is_local(key: str, value: Any, files: Mapping[str, bytes]) -> bool:
    """Whether an option holds a path, an address or a secret anywhere in it."""
    if isinstance(value, dict):
        return any(_is_local(*item, files) or _ELSEWHERE.search(item[0]) for item in value.items())
    if isinstance(value, list):
        return any(_is_local(key, item, files) for item in value)
    if not isinstance(value, str) or value in files:
        return False
    # A short text for such a key is more likely a word, as for `pad_token` or `label_key`.
    is_secret = _SECRET_KEY.search(key) or (key.lower().endswith(("key", "token")) and len(value) >= 16)
    return is_path(key, value) or bool(is_secret or _ELSEWHERE.search(value))


def _listed_files(experiment: Experiment, sources: Sources | None) -> dict[str, bytes]:
    names = (experiment.study and experiment.study.files) or []
    if not names:
        return {}
    if sources is None:
        raise InputError("study.files is for the files of a task of your own. Remove it.")
    _check_names(names := [PurePosixPath(name).as_posix() for name in names])
    data, files = set(_data_paths(experiment, sources.folder)), {}
    for name in names:
        path = sources.folder / name
        try:
            _check_size(path.stat().st_size)
            files[name] = path.read_bytes()
        except OSError as error:
            raise InputError(f"study.files: cannot read {path}: {error.strerror}.") from None
        if _holds_key(name, files[name]) or data & {path.resolve(), *path.resolve().parents}:
            raise InputError(
                f"study.files: {path} is a key or the task's data, which no site is sent. Remove it."
            )
    return files


def _data_paths(experiment: Experiment, folder: Path) -> Iterator[Path]:
    """What the options name that have a file for each client, or whose keys say that they are data."""
    for key, value in (experiment.task.model_extra or {}).items():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for text in (item for item in items if item and isinstance(item, str)):
            if "{client}" in text or _DATA_KEY.search(key):
                for own in {text.replace("{client}", id) for id in experiment.clients.ids}:
                    found = own, *glob(own, root_dir=folder, recursive=True)  # noqa: PTH207
                    yield from ((folder / path).resolve() for path in found)


def _holds_key(name: str, data: bytes) -> bool:
    try:
        return bool(load_der_private_key(data, None, unsafe_skip_rsa_key_validation=True))
    except (TypeError, UnsupportedAlgorithm):  # It is encrypted, or of a rare type.
        return True
    except ValueError:
        return b"PRIVATE KEY-----" in data or name.lower().endswith((".p12", ".pfx", ".jks", ".ppk"))


def _check_size(size: int) -> None:
    if size > limits.STUDY_BYTES:
        raise InputError(
            f"The study is over the limit of {limits.STUDY_BYTES // 2**20} MiB. Have the sites keep large "
            "files themselves, and name them in an option of the task."
        )


def _check_names(names: Iterable[str]) -> None:
    """The names must stay inside a folder, and be different files on every system."""
    folded = [PurePosixPath(normalize("NFKC", name).casefold()) for name in names]
    if len(folded) > limits.STUDY_FILES:
        raise InputError(f"The study has {len(folded):,} files, over the limit of {limits.STUDY_FILES}.")
    for name, own in zip(names, folded, strict=True):
        if len(name) > 120 or not all(map(_FILE_PART.fullmatch, name.split("/"))) or own.suffix in _COMPILED:
            raise InputError(
                f"The study cannot have the file {name!r:.200}. Its files lie inside the task's folder, have "
                "plain names, and are neither hidden nor compiled."
            )
        if sum(other.is_relative_to(own) for other in folded) > 1:
            raise InputError(f"The study has two files or folders that are named like {name!r}.")
