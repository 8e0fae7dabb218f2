"""Reads a run directory without changing it. The run may have been moved, and may still be going."""

import tomllib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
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

RECORD_ERRORS = (AttributeError, KeyError, TypeError, ValueError)
"""What is raised by using a ledger line that is not a round of this run."""


@dataclass(frozen=True)
class StoredRun:
    path: Path
    experiment: Experiment
    metadata: dict[str, Any]
    """The contents of `run.json`."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the settings, without importing or opening anything that they name."""
        if (inside := find_runs(path)) and inside != [path]:
            raise InputError(f"{path} is a folder of runs. Give one of them, such as {inside[0]}.")
        if missing := [name for name in (LEDGER, EXPERIMENT, METADATA) if not (path / name).is_file()]:
            fault = f"has no {missing[0]}, so it is not a started run" if path.exists() else "does not exist"
            raise InputError(f"{path} {fault}. Give the directory of a run, as its --out named it.")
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
            with (self.path / LEDGER).open("rb") as lines:
                for line in lines:
                    try:
                        record = from_json(line)
                        found = record["round"]
                    except RECORD_ERRORS as error:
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
    """The folder if it is a run, and otherwise the runs up to three levels below it."""
    if (folder / LEDGER).is_file():
        return [folder]
    return sorted(file.parent for depth in (1, 2, 3) for file in folder.glob("*/" * depth + LEDGER))


class RunLog:
    """Totals, learning curves and the availability cycle, from one pass over the ledger."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.rounds = self.asked = self.steps = self.bytes = 0
        self.elapsed = 0.0
        self.missed: Counter[str] = Counter()
        """The number of requests that gave no counted update, by reason."""
        self.windows = self.last_window_end = 0
        """How many windows have closed since the warm-up, and the round in which the last one closed."""
        self.probabilities: str | None = None
        """Where the inclusion probabilities last came from, for a strategy that uses them."""
        self.probes: list[Mapping[str, Any]] = []
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._examples = np.zeros(len(run.ids), np.int64)
        self.cycle = cycle_of(self._read())

    @property
    def target(self) -> Floats:
        """The target weights p at the end of the log, when the most example counts are known."""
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
    def late_metrics(self) -> dict[str, float]:
        """Means over the last tenth of the rounds, because under a cycle one round is not representative."""
        curves = {name: self.curves[name] for name in self.metrics}
        end = max((points[-1, 0] for points in curves.values()), default=0)
        late = {name: points[points[:, 0] > 0.9 * end, 3] for name, points in curves.items()}
        return {name: fmean(values) for name, values in late.items() if len(values)}

    @property
    def seconds(self) -> dict[str, float]:
        """The time of each phase. Evaluation counts only as far as it held up the rounds."""
        seconds = {phase: spent for phase, spent in self._seconds.items() if phase != "evaluate"}
        rest = max(0.0, self.elapsed - sum(seconds.values()))
        seconds["evaluate"] = min(rest, self._seconds.get("evaluate", 0.0))
        return seconds | {"other": rest - seconds["evaluate"]}

    def _read(self) -> Iterator[Mask]:
        """Add each round to the totals, and yield who was online in it."""
        online, position = np.zeros(len(self.run.ids), bool), self.run.position.__getitem__
        for record in self.run.records():
            try:
                self._add(record)
                for change in "online", "offline":
                    if record[change]:
                        online[np.fromiter(map(position, record[change]), np.intp)] = change == "online"
            except RECORD_ERRORS as error:
                raise self.run.damaged(record["round"], error) from None
            yield online.copy()

    def _add(self, record: Mapping[str, Any]) -> None:
        self.rounds, self.elapsed = record["round"], float(record["time"])
        self.asked += len(record["asked"])
        self.steps += record["steps"] * len(record["asked"])
        self.bytes += sum(record.get("bytes", {}).values())
        for phase, spent in record["seconds"].items():
            self._seconds[phase] += spent
        for reason in record["missed"].values():
            self.missed[reason] += 1
        if "train_loss" in record:
            self._points["train_loss"].extend((self.rounds, self.steps, self.elapsed, record["train_loss"]))
        for name, value in record.get("metrics", {}).items():
            self._points[name].extend((self.rounds, self.steps, self.elapsed, value))
        for id, count in record.get("examples", {}).items():
            self._examples[self.run.position[id]] = count
        if "window" in record and self.rounds > self.run.experiment.warmup.rounds:
            self.windows, self.last_window_end = self.windows + 1, self.rounds
        if "probe" in record:
            self.probes.append(record["probe"])
        self.probabilities = record.get("probabilities", self.probabilities)
