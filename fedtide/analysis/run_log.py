"""A run directory, opened for reading only. It may have been moved, and the run may still be going."""

import tomllib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from fedtide.experiment.schema import Experiment
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError
from fedtide_server.clients.target import target_weights
from fedtide_server.storage.file_names import EXPERIMENT, LEDGER, METADATA
from fedtide_strategies.periods.history import cycle_of
from fedtide_strategies.round import Floats, Mask

MISSHAPEN = (AttributeError, KeyError, TypeError, ValueError)
"""What using a record raises when it is JSON, but not a round of this run."""


@dataclass(frozen=True)
class StoredRun:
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
            raise InputError(f"{file}: {explain(error, Experiment)}") from None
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


class RunLog:
    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.rounds = 0
        self.elapsed = 0.0
        self.asked = 0
        self.missed: Counter[str] = Counter()
        """How many orders went uncounted, by reason."""
        self.windows = self.last_window_end = 0
        """How many windows have closed since the warm-up, and when the last did."""
        self.basis: str | None = None
        """Where the inclusion probabilities last came from, for a strategy that uses them."""
        self.probes: list[Mapping[str, Any]] = []
        self._steps = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._examples = np.zeros(len(run.ids), np.int64)
        self.cycle = cycle_of(self._read())

    @property
    def target(self) -> Floats:
        """p as the roster last had it. Earlier ones were guesses."""
        return target_weights(self.run.experiment.clients.target, self._examples)

    @property
    def finished(self) -> bool:
        experiment = self.run.experiment
        return self.rounds >= experiment.rounds or self.elapsed >= (experiment.time_limit or np.inf)

    @property
    def curves(self) -> dict[str, Floats]:
        """For each metric and `train_loss`, rows of round, all local steps so far, time and value."""
        return {name: np.frombuffer(points).reshape(-1, 4) for name, points in self._points.items()}

    @property
    def metrics(self) -> dict[str, float]:
        """The latest evaluation."""
        return {name: points[-1] for name, points in self._points.items() if name != "train_loss"}

    @property
    def seconds(self) -> dict[str, float]:
        """Where the time went. Evaluation counts only as far as it held up the rounds."""
        seconds = {phase: spent for phase, spent in self._seconds.items() if phase != "evaluate"}
        rest = max(0.0, self.elapsed - sum(seconds.values()))
        seconds["evaluate"] = min(rest, self._seconds.get("evaluate", 0.0))
        return seconds | {"other": rest - seconds["evaluate"]}

    def _read(self) -> Iterator[Mask]:
        """Who was online in each round, while everything else is noted on the way."""
        online, position = np.zeros(len(self.run.ids), bool), self.run.position.__getitem__
        for record in self.run.records():
            try:
                self._note(record)
                if record["online"] or record["offline"]:
                    online = online.copy()
                    online[np.fromiter(map(position, record["online"]), np.intp)] = True
                    online[np.fromiter(map(position, record["offline"]), np.intp)] = False
            except MISSHAPEN as error:
                raise self.run.damaged(record["round"], error) from None
            yield online

    def _note(self, record: Mapping[str, Any]) -> None:
        self.rounds, self.elapsed = record["round"], float(record["time"])
        self.asked += len(record["asked"])
        self._steps += record["steps"] * len(record["asked"])
        for phase, spent in record["seconds"].items():
            self._seconds[phase] += spent
        if record["missed"]:
            self.missed.update(record["missed"].values())
        if "train_loss" in record:
            self._points["train_loss"].extend((self.rounds, self._steps, self.elapsed, record["train_loss"]))
        for name, value in record.get("metrics", {}).items():
            self._points[name].extend((self.rounds, self._steps, self.elapsed, value))
        for id, count in record.get("examples", {}).items():
            self._examples[self.run.position[id]] = count
        if "window" in record and self.rounds > self.run.experiment.warmup.rounds:
            self.windows, self.last_window_end = self.windows + 1, self.rounds
        if "probe" in record:
            self.probes.append(record["probe"])
        self.basis = record.get("probabilities", self.basis)
