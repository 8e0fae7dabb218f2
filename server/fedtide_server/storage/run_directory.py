"""The files of one run."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedtide_proto.errors import FedtideError, InputError, UnresumableError
from fedtide_server.storage.atomic import replacing, writing
from fedtide_server.storage.checkpoint import DamagedError, load_tree, save_tree
from fedtide_server.storage.file_names import (
    AGREEMENT,
    AVERAGED,
    BEST,
    CHECKPOINT,
    DELIVERY,
    DESCRIPTION,
    EXPERIMENT,
    FORMAT,
    LEDGER,
    LOCK,
    METADATA,
    MODEL,
    PAUSE,
    SITES,
    WARNINGS,
    attributes_of,
)
from fedtide_strategies.round import Floats, Mask
from fedtide_strategies.state import State

Start = Literal["new", "resume", "either"]


@dataclass(frozen=True)
class Snapshot:
    """A run between two rounds."""

    state: State
    examples: Floats
    connected: Mask
    elapsed: float
    settings: dict[str, Any]
    """The keys of the experiment that decide the result, as they were in the last round."""
    membership: Mapping[str, Any] = field(default_factory=dict)
    """The changes that the roster has had."""
    privacy: Mapping[str, Any] = field(default_factory=dict)
    """A private run's plan and what it has spent. No round of such a run may be computed twice."""
    jobs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The state of each job that has one, by its name."""


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    layout: list[str]
    ledger_bytes: int
    metrics: dict[str, float]
    """The latest evaluation."""
    best: dict[str, Any] = field(default_factory=dict)
    unwritten: dict[str, Any] | None = None
    """The ledger's line for the snapshot's round, if that was stored before the line was written."""


class RunDirectory:
    """A context that holds the directory for this process alone."""

    def __init__(self, path: Path, start: Start) -> None:
        self.path = path
        self._start = start
        self._lock = FileLock(path / LOCK, timeout=0.2, thread_local=False)
        self._latest = path / CHECKPOINT / "latest.safetensors"
        self._previous = path / CHECKPOINT / "previous.safetensors"
        self._frozen = path / CHECKPOINT / "frozen.safetensors"
        self._ledger: BinaryIO | None = None
        """Open for appending, once `begin` has been called."""
        self._has_appended = False

    def __enter__(self) -> Self:
        if self._start == "resume" and not (self.path / METADATA).exists():
            raise InputError(f"{self.path} holds no run to resume. Check --out, or leave out --resume.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another Fedtide process is using {self.path}. Stop it, or give --out another folder."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} for the run: {error.strerror}. Change --out."
            ) from error
        try:
            self._check_unused()
            if not (self.path / METADATA).exists():
                self.write_metadata({})
            if self._start == "new":
                (self.path / PAUSE).unlink(missing_ok=True)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._ledger:
                with writing(self.path / LEDGER):
                    self._ledger.close()
        finally:
            self._lock.release()

    def checkpoint(self) -> Checkpoint | None:
        """Where to take up from, or None to start at round 1. Changes nothing."""
        if self._start == "new" or not self.is_resumable():
            return None
        # Between the two renames of a save, only the previous one exists.
        path = self._latest if self._latest.exists() else self._previous
        restart = f"Start a new run from its model with start_from = {json.dumps(str(self.path / MODEL))}."
        if not path.exists():
            raise InputError(f"{self.path} has lost its checkpoint, so it cannot be resumed. {restart}")
        try:
            tree = load_tree(path)
        except DamagedError as error:
            fallback = f"Delete it, and --resume goes on from {self._previous.name}."
            remedy = fallback if path != self._previous and self._previous.exists() else restart
            raise InputError(f"The checkpoint {path} is damaged: {error}. {remedy}") from error
        if self._ledger_size() < tree["ledger_bytes"]:
            raise InputError(f"{self.path / LEDGER} has lost lines that the checkpoint counts on. {restart}")
        private = tree["snapshot"].get("privacy")
        if private and self._lines_after(tree["ledger_bytes"]) > (1 if tree["unwritten"] else 0):
            raise InputError(
                f"{path} is older than the ledger. Computing a round of a private run again would break its "
                "guarantee, so only the newest checkpoint can be resumed."
            )
        snapshot = Snapshot(**{**tree["snapshot"], "state": State.from_tree(tree["snapshot"]["state"])})
        return Checkpoint(**{**tree, "snapshot": snapshot})

    def frozen(self) -> dict[str, Tensor]:
        try:
            return load_file(self._frozen)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self._frozen} is damaged or missing ({error}). Restore it to resume."
            ) from error

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"{self.path / name} is damaged or missing ({error}). Restore it.") from error

    def write_text(self, name: str, text: str, *, private: bool = False) -> None:
        with replacing(self.path / name, private=private) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def write_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.write_text(METADATA, json.dumps({"format": FORMAT, **metadata}, indent=2) + "\n")

    def add_metadata(self, keys: Mapping[str, Any]) -> None:
        self.write_metadata(self.read_json(METADATA) | dict(keys))

    def begin(self, frozen: Mapping[str, Tensor] | None, checkpoint: Checkpoint | None) -> None:
        """Open the ledger. Lines after the checkpoint go, because those rounds will be run again."""
        with writing(self.path):
            (self.path / CHECKPOINT).mkdir(exist_ok=True)
            self._ledger = (self.path / LEDGER).open("a+b")
            self._ledger.truncate(checkpoint.ledger_bytes if checkpoint else 0)
            self._ledger.seek(0, os.SEEK_END)
        if checkpoint is None:
            self._latest.unlink(missing_ok=True)
            self._previous.unlink(missing_ok=True)
        if checkpoint is None and frozen is not None:
            _save_tensors(self._frozen, frozen)

    def append(self, line: Mapping[str, Any]) -> None:
        """Add a round to the ledger."""
        assert self._ledger, "begin comes first"
        self.check_present()
        with writing(self.path / LEDGER):
            self._ledger.write(json.dumps(line, separators=(",", ":"), allow_nan=False).encode() + b"\n")
            self._ledger.flush()
        self._has_appended = True

    def check_present(self) -> None:
        """Stop a run whose files were taken away, since it would write to a ledger that nobody can read."""
        ledger, path = self._ledger, self.path / LEDGER
        held = os.fstat(ledger.fileno()) if ledger else None
        with suppress(FileNotFoundError, NotADirectoryError):
            found = (path if held else self.path / METADATA).stat()
            if not (ledger and held) or (os.path.samestat(held, found) and held.st_size == ledger.tell()):
                return
        if not (ledger and held and (self.path / METADATA).exists()):
            if held and held.st_nlink:
                raise FedtideError(
                    f"{self.path} was moved during the run. Give --out its new place, and add --resume."
                )
            raise UnresumableError(
                f"{self.path} was deleted during the run, and the run's checkpoints with it."
            )
        if path.exists():
            raise FedtideError(
                f"{path} was changed or replaced during the run. Restore it and run again with --resume, or "
                "start a new run from its model with start_from."
            )
        with replacing(path) as scratch, scratch.open("wb") as copy:
            ledger.seek(0)
            shutil.copyfileobj(ledger, copy)
        raise FedtideError(
            f"{path} was deleted or moved during the run, which needs it. It has been written again, whole. "
            "Run again with --resume."
        )

    def copy_model(self, source: str, name: str) -> None:
        self.check_present()
        for old, new in (source, name), (attributes_of(source), attributes_of(name)):
            if (self.path / old).exists():
                with replacing(self.path / new) as scratch:
                    shutil.copyfile(self.path / old, scratch)

    def save_model(
        self, name: str, state_dict: Mapping[str, Tensor], metadata: dict[str, str] | None = None
    ) -> None:
        self.check_present()
        _save_tensors(self.path / name, state_dict, metadata)

    def save_checkpoint(
        self,
        snapshot: Snapshot,
        layout: list[str],
        metrics: dict[str, float],
        best: dict[str, Any],
        unwritten: dict[str, Any] | None = None,
    ) -> None:
        """The ledger must end with the snapshot's round, unless that round's line is still `unwritten`."""
        assert self._ledger, "begin comes first"
        self.check_present()
        with writing(self.path / LEDGER):
            os.fsync(self._ledger.fileno())
        checkpoint = Checkpoint(snapshot, layout, self._ledger_size(), metrics, best, unwritten)
        tree = vars(checkpoint) | {"snapshot": vars(snapshot) | {"state": snapshot.state.to_tree()}}
        with replacing(
            self._latest, backup=None if snapshot.privacy else self._previous, private=True
        ) as scratch:
            save_tree(scratch, tree)

    def _check_unused(self) -> None:
        """Refuse to overwrite other files or an earlier run, unless that run never got anywhere."""
        names = (
            METADATA,
            EXPERIMENT,
            AGREEMENT,
            SITES,
            DELIVERY,
            DESCRIPTION,
            WARNINGS,
            LEDGER,
            MODEL,
            AVERAGED,
            BEST,
            CHECKPOINT,
        )
        found = [name for name in names if (self.path / name).exists()]
        if found and not (METADATA in found and isinstance(self.read_json(METADATA).get("format"), int)):
            raise InputError(
                f"{self.path} already holds {found[0]}, which a run would overwrite. Change --out."
            )
        if self._start == "new" and (
            self.is_resumable() or (found and "verdict" in self.read_json(METADATA))
        ):
            raise InputError(
                f"{self.path} already holds a run. Add --resume to go on with it, or change --out."
            )

    def is_resumable(self) -> bool:
        """Whether a round has been finished, so that a resume would not start from nothing."""
        return self._has_appended or self._ledger_size() > 0 or (self.path / MODEL).exists()

    def _lines_after(self, size: int) -> int:
        if self._ledger_size() == size:
            return 0
        with (self.path / LEDGER).open("rb") as ledger:
            ledger.seek(size)
            return sum(1 for _ in ledger)

    def _ledger_size(self) -> int:
        return (self.path / LEDGER).stat().st_size if (self.path / LEDGER).exists() else 0


def _save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory, as tied ones and views of one vector do.
        address = tensor.untyped_storage().data_ptr()
        shared = address in seen or tensor.untyped_storage().nbytes() != tensor.nbytes
        separate[name] = (
            tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
        )
        seen.add(address)
    with replacing(path) as scratch:
        save_file(separate, scratch, metadata)
