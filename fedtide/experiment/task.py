"""The task that an experiment names."""

import hashlib
import importlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from fedtide.experiment import code
from fedtide.experiment.options import as_written, bind, named_parameters
from fedtide.experiment.paths import is_path
from fedtide.experiment.schema import FROM_PYTHON, Experiment, TaskSection
from fedtide.experiment.section import plain_word
from fedtide.experiment.sources import Sources
from fedtide_client.seeding import seeded
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError, suggestion
from fedtide_proto.messages.setup import CODE, OPTION
from fedtide_proto.randomness import derive_seed

BUILT_IN = {"digits": "digits", "fashion-mnist": "fashion_mnist", "cifar10": "cifar10", "table": "table"}
PARTITION_KEYS = ("partition", "alpha", "examples_per_client", "holdout")


@dataclass(frozen=True)
class LoadedTask:
    source: Task | SurveyedTask
    table: TaskSection
    """With the task's defaults filled in and its paths made absolute."""
    shared: dict[str, Any]
    """The settings that decide which data a client has, and so must be the same on server and client."""
    own_options: Collection[str] = ()
    sources: Sources | None = None
    """The files of a task of one's own."""

    @property
    def for_clients(self) -> dict[str, Any]:
        """What a server asks its clients to agree on."""
        free = [OPTION + key for key in self.own_options]
        return self.shared | dict.fromkeys([*free, CODE] if {"code", "name"} & {*self.own_options} else free)


def load_task(experiment: Experiment) -> LoadedTask:
    # Whatever a task draws at random while it is made must come out the same in every process.
    with seeded(derive_seed(experiment.seed, "task")):
        return _load(experiment)


def _load(experiment: Experiment) -> LoadedTask:
    name, sources = plain_word(experiment.task.name), None
    if name in BUILT_IN:
        make = importlib.import_module(f"fedtide.tasks.{BUILT_IN[name]}").make_task
    elif ":" in name:
        make = code.find(name, "task.name", experiment.option_folder(""))
        sources = Sources.of(name, experiment.option_folder(""))
    elif experiment.task.name == FROM_PYTHON:
        raise InputError("This experiment's task was given in Python. Pass it again, or set task.name.")
    else:
        raise InputError(
            f"Unknown task {experiment.task.name!r}. {suggestion(name, BUILT_IN)} "
            'For your own, write name = "task.py:make_task".'
        )
    ids = experiment.clients.ids
    supplied = {
        key: v for key, v in (("clients", ids), ("seed", experiment.seed)) if key in named_parameters(make)
    }
    given = experiment.task.model_extra or {}
    # A task of one's own may have an option that happens to be called `clients` or `seed`.
    supplied = {key: value for key, value in supplied.items() if name in BUILT_IN or key not in given}
    owner = f"the task {name if name in BUILT_IN else Path(name).name}"
    options = bind(make, given, "task", owner, supplied=tuple(supplied), folder_of=experiment.option_folder)
    source = make(**options, **supplied)
    if not isinstance(source, Task | SurveyedTask):
        raise InputError(f"{name} returned {type(source).__name__}. It must return a fedtide.Task.")

    shared: dict[str, Any] = {"seed": experiment.seed}
    if "clients" in supplied:
        shared["clients"] = f"{len(ids)} ids #{hashlib.sha256(','.join(ids).encode()).hexdigest()[:8]}"
    if name in BUILT_IN:
        shared |= {"task.name": name} | {
            f"task.{key}": options[key] for key in PARTITION_KEYS if experiment.task.is_partitioned
        }
    else:
        shared |= {
            OPTION + key: None if is_path(key, value) else _as_text(value) for key, value in options.items()
        }
        shared[OPTION + "name"] = code.short_name(name)
        shared[CODE] = sources and sources.digest
    own = experiment.clients.own_options or ()
    unknown = [key for key in own if key not in options and key != "code"]
    if unknown and "name" not in own:  # A site's own task may have other options.
        raise InputError(
            f"clients.own_options: {owner} has no option {unknown[0]!r}. {suggestion(unknown[0], options)}"
        )
    written = {key: plain for key, value in options.items() if (plain := as_written(value)) is not None}
    return LoadedTask(source, TaskSection(**written | {"name": name}), shared, own, sources)


def _as_text(value: object) -> str:
    """The same for equal values, such as 1 and 1.0."""
    return json.dumps(
        json.loads(json.dumps(as_written(value)), parse_int=Decimal, parse_float=Decimal),
        sort_keys=True,
        default=lambda number: str(number.normalize()),
    )
