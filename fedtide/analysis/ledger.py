"""A run directory, opened for reading only. It may have been moved, and the run may still be going."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import from_json

from fedtide.experiment.schema import Experiment
from fedtide.experiment.validation_errors import complaints
from fedtide_proto.errors import InputError
from fedtide_server.storage.file_names import EXPERIMENT, LEDGER, METADATA

MISSHAPEN = (AttributeError, KeyError, TypeError, ValueError)
"""What using a record raises when it is JSON, but not a round of this run."""


@dataclass(frozen=True)
class Run:
    path: Path
    experiment: Experiment
    facts: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Nothing that the experiment names is imported or opened."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the directory of a run, as its --out named it.")
        if path.is_dir() and (inside := find_runs(path)) and inside != [path]:
            raise InputError(f"{path} is a folder of runs. Give one of them, such as {inside[0]}.")
        if missing := [name for name in (LEDGER, EXPERIMENT, METADATA) if not (path / name).is_file()]:
            raise InputError(
                f"{path} has no {missing[0]}, so it is not a run that has started. "
                "Give the directory of a run, as its --out named it."
            )
        file = path / EXPERIMENT
        try:
            experiment = Experiment.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
            file = path / METADATA
            return cls(path, experiment, dict(from_json(file.read_bytes())))
        except ValidationError as error:
            raise InputError(f"{file}: {complaints(error, Experiment)}") from None
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read {file} ({error}). Restore it.") from None

    @property
    def ids(self) -> list[str]:
        return self.experiment.clients.ids

    @cached_property
    def position(self) -> dict[str, int]:
        return {id: position for position, id in enumerate(self.ids)}

    def records(self) -> Iterator[dict[str, Any]]:
        """Each finished round, from 1. A last line that is still being written is left out."""
        number = 1
        try:
            with (self.path / LEDGER).open("rb", buffering=2**20) as lines:
                for line in lines:
                    try:
                        record = from_json(line)
                        found = record["round"]
                    except MISSHAPEN as error:
                        if not line.endswith(b"\n"):
                            return
                        if line.isspace():
                            continue
                        raise self.damaged(number, error) from None
                    if found != number:
                        raise self.damaged(number, ValueError(f"the line there is for round {found}"))
                    yield record
                    number += 1
        except OSError as error:
            raise InputError(f"Cannot read {self.path / LEDGER}: {error.strerror}.") from None

    def damaged(self, round: int, error: Exception) -> InputError:
        cause = f"no such field or client: {error}" if isinstance(error, KeyError) else error
        return InputError(
            f"{self.path / LEDGER} is damaged at round {round:,} ({cause}). "
            "Restore it, or work on a copy of the run whose ledger ends before that line."
        )


def find_runs(folder: Path) -> list[Path]:
    """The folder if it is a run, and else the runs up to three levels below it."""
    if (folder / LEDGER).is_file():
        return [folder]
    return sorted(file.parent for depth in (1, 2, 3) for file in folder.glob("*/" * depth + LEDGER))
