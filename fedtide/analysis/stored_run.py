"""Reads a run directory without changing it. The run may have been moved, and may still be going."""

import tomllib
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from safetensors import SafetensorError, safe_open

from fedtide.experiment.schema import Experiment
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError
from fedtide_server.ledger.reader import Ledger
from fedtide_server.ledger.roster_history import RosterHistory
from fedtide_server.storage.control import members_after, read_roster_changes
from fedtide_server.storage.file_names import (
    AVERAGED,
    BEST,
    DESCRIPTION,
    EXPERIMENT,
    LEDGER,
    METADATA,
    MODEL,
    WARNINGS,
)
from fedtide_server.storage.migrations import migrate_metadata
from fedtide_server.target import TOLERATED_SHARE


@dataclass(frozen=True)
class StoredRun:
    path: Path
    experiment: Experiment
    """The latest settings, with the first roster."""
    settings: dict[str, Any]
    """The same by `table.key`, together with any keys that this version does not know."""
    metadata: dict[str, Any]
    """The contents of `run.json`."""
    ledger: Ledger

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the settings, without importing or opening anything that they name."""
        file = path
        try:
            _check_is_run(path)
            file = path / EXPERIMENT
            tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            experiment = _without_unknown_keys(tables)
            file = path / METADATA
            metadata = dict(from_json(file.read_bytes()))
            settings = by_key(experiment.to_dict()) | by_key(tables)
            ledger = Ledger(path)
            return cls(
                path, experiment, settings, migrate_metadata(metadata, settings, ledger.metrics_in), ledger
            )
        except ValidationError as error:
            raise InputError(f"{file}: {explain(error, Experiment)}") from None
        except PermissionError:
            private = file.name == EXPERIMENT
            why = " Only its owner may, since a task's option could be a password." if private else ""
            raise InputError(
                f"You may not read {file}.{why} Run this command as the user who started the run."
            ) from None
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read {file} ({error}). Restore it.") from None

    def read(self, name: str, shape: Any) -> Any:
        """A JSON file that only some runs have, or None."""
        try:
            return TypeAdapter(shape).validate_json((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error.strerror
            raise InputError(f"Cannot read {self.path / name} ({cause}). Restore it.") from None

    @cached_property
    def description(self) -> dict[str, dict[str, Any]]:
        """Each site's statistics, if a table's sites were asked for them."""
        return self.read(DESCRIPTION, dict[str, dict[str, Any]]) or {}

    @cached_property
    def warnings(self) -> list[dict[str, Any]]:
        """Where a table's sites disagree."""
        return self.read(WARNINGS, list[dict[str, Any]]) or []

    @cached_property
    def roster(self) -> RosterHistory:
        return RosterHistory(self.experiment.clients.ids, self.experiment.clients.target, self.ledger)

    @cached_property
    def to_remove(self) -> set[str]:
        """Who is off the roster once the run has applied all of `roster.jsonl`."""
        return {id for id, stays in members_after((), read_roster_changes(self.path)).items() if not stays}

    @property
    def gone(self) -> set[str]:
        """Who has been removed, or will be."""
        return self.to_remove | self.roster.removed.keys()

    @property
    def cohort(self) -> int:
        """The number of clients asked in a round, at the end of the run."""
        return max(1, min(self.experiment.clients.per_round or self.roster.size, self.roster.size))

    @property
    def ids(self) -> list[str]:
        """Every client that was ever on the roster."""
        return self.roster.ids

    @property
    def verdict(self) -> str | None:
        """None until the run ends, and for a run that was stored before verdicts were recorded."""
        return self.metadata.get("verdict")

    @property
    def left_out(self) -> dict[str, str]:
        return dict(self.metadata.get("left_out", {}))

    @property
    def shortfall(self) -> float | None:
        """The share of the objective that the verdict found not made up for. Up to 0.2.0 it had none."""
        return self.metadata.get("shortfall") if self.verdict else None

    @property
    def falls_short(self) -> bool:
        """Whether the verdict found the run incomplete, or its method biased."""
        return self.verdict == "incomplete" or (self.shortfall or 0) > TOLERATED_SHARE

    @property
    def method(self) -> dict[str, Any]:
        """The traits of the method's stages."""
        memory = {"memory": 1.0 if self.metadata.get("remembers_clients") else 0.0}
        return memory | dict(self.metadata["method"])

    @property
    def privacy(self) -> dict[str, Any] | None:
        """Under differential privacy: the `unit`, the `epsilon` spent so far, `delta` and `disclose`."""
        spent = self.metadata.get("privacy") or {}
        return spent if spent.get("epsilon") is not None else None

    @property
    def secure_aggregation(self) -> bool:
        return self.settings.get("privacy.secure_aggregation") is True

    @property
    def is_private(self) -> bool:
        return self.secure_aggregation or "privacy.unit" in self.settings

    @property
    def screens(self) -> bool:
        """Whether the server screened the updates. By default only a method with stand-ins does."""
        by_default = "stand_ins" in self.method and "privacy.unit" not in self.settings
        return by_default if (screen := self.experiment.strategy.screen) is None else bool(screen)

    @property
    def simulated(self) -> bool:
        return self.metadata.get("carrier") == "simulation"

    @property
    def simulated_clock(self) -> bool:
        """Whether the ledger's times are simulated ones."""
        return self.simulated and has_simulated_clock(self.experiment)

    @property
    def keeps_best(self) -> bool:
        return bool(self.experiment.evaluation.keep_best) or (self.path / BEST).exists()

    @property
    def stopped_as_diverged(self) -> bool:
        """Only a run that diverges before its first checkpoint saves the last model without its average."""
        only_last = (self.path / MODEL).exists() and not (self.path / AVERAGED).exists()
        return bool(self.metadata.get("diverged")) or (only_last and not self.verdict)

    @property
    def culprit(self) -> str | None:
        """The clients that the server blamed when it stopped the run, in a round that the ledger lacks."""
        blamed: str | None = (self.metadata.get("diverged") or {}).get("culprit")
        return blamed

    @cached_property
    def has_running_statistics(self) -> bool:
        """Whether the saved model has BatchNorm statistics that training changes."""
        last, averaged = (_running_means(self.path / name) for name in (MODEL, AVERAGED))
        return any(values is None or values != averaged.get(name) for name, values in last.items())


def find_runs(folder: Path) -> list[Path]:
    """The folder if it is a run, and otherwise the runs up to three levels below it."""
    if (folder / LEDGER).is_file():
        return [folder]
    return sorted(file.parent for depth in (1, 2, 3) for file in folder.glob("*/" * depth + LEDGER))


def has_simulated_clock(experiment: Experiment) -> bool:
    """Whether a simulation of this experiment keeps a time of its own."""
    return experiment.availability.seconds is not None or bool(experiment.server.buffer)


def by_key(tables: dict[str, Any]) -> dict[str, Any]:
    """`{"local": {"lr": 1}}` as `{"local.lr": 1}`."""
    flat: dict[str, Any] = {}
    for name, table in tables.items():
        flat |= {f"{name}.{key}": own for key, own in table.items()} if type(table) is dict else {name: table}
    return flat


def _check_is_run(path: Path) -> None:
    if (inside := find_runs(path)) and inside != [path]:
        raise InputError(f"{path} is a folder of runs. Give one of them, such as {inside[0]}.")
    if missing := [name for name in (LEDGER, EXPERIMENT, METADATA) if not (path / name).is_file()]:
        fault = f"has no {missing[0]}, so it is not a started run" if path.exists() else "does not exist"
        raise InputError(f"{path} {fault}. Give the directory of a run, as its --out named it.")


def _without_unknown_keys(tables: dict[str, Any]) -> Experiment:
    """Validate the settings, without any keys that a later version of Fedtide has added."""
    try:
        return Experiment.model_validate(tables)
    except ValidationError as error:
        tables = deepcopy(tables)
        for *table, key in (found["loc"] for found in error.errors() if found["type"] == "extra_forbidden"):
            owner: Any = reduce(getitem, map(str, table), tables)
            del owner[key]
        return Experiment.model_validate(tables)


def _running_means(path: Path) -> dict[str, bytes | None]:
    """The bytes of each BatchNorm mean in a saved model, or None for bfloat16, which NumPy lacks."""
    try:
        with safe_open(path, "numpy") as file:
            return {
                name: None if file.get_slice(name).get_dtype() == "BF16" else file.get_tensor(name).tobytes()
                for name in file.keys()  # noqa: SIM118
                if name.endswith("running_mean")
            }
    except (OSError, SafetensorError):
        return {}
