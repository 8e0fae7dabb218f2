"""The task that an experiment names."""

import hashlib
import importlib
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

from fedtide.experiment import code
from fedtide.experiment.options import as_written, bind, named_parameters
from fedtide.experiment.paths import is_path
from fedtide.experiment.schema import FROM_PYTHON, Experiment, TaskSection
from fedtide.experiment.section import plain_word
from fedtide.experiment.sources import Sources
from fedtide.tables.words import name_key
from fedtide_client.seeding import seeded
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError, MismatchError, listing, suggestion
from fedtide_proto.messages.setup import CODE, OPTION
from fedtide_proto.randomness import derive_seed

log = logging.getLogger("fedtide")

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


@dataclass(frozen=True)
class SiteOptions:
    """A site's own values, which serve every task that has such an option."""

    values: Mapping[str, Any]
    folder: Path
    """What its paths are relative to."""
    clients: Sequence[str]
    expected: Collection[str]
    """The options that the study leaves to each site."""

    def chosen_for(self, make: Callable[..., object]) -> dict[str, Any]:
        parameters = named_parameters(make)
        for key in (key for key in self.expected if key in parameters and key not in self.values):
            if parameters[key].default is parameters[key].empty:
                raise MismatchError(
                    f"The study needs task.{key}, which is missing from the site's site.toml."
                )
            log.info("site.toml gives no task.%s, so the task's default applies.", key)
        chosen = {
            key: value for key, value in self.values.items() if key in parameters or key in self.expected
        }
        if unused := [key for key in self.values if key not in chosen]:
            log.warning(
                "The task has no option %s, so that key of site.toml has no effect on it.", listing(unused)
            )
        return chosen


def load_task(experiment: Experiment, site: SiteOptions | None = None) -> LoadedTask:
    # Whatever a task draws at random while it is made must come out the same in every process.
    with seeded(derive_seed(experiment.seed, "task")):
        return _load(experiment, site)


def _find(experiment: Experiment, name: str) -> Any:
    if name in BUILT_IN:
        return importlib.import_module(f"fedtide.tasks.{BUILT_IN[name]}").make_task
    if ":" in name:
        return code.find(name, "task.name", experiment.option_folder(""))
    if experiment.task.name == FROM_PYTHON:
        raise InputError("This experiment's task was given in Python. Pass it again, or set task.name.")
    raise InputError(
        f"Unknown task {experiment.task.name!r}. {suggestion(name, BUILT_IN)} "
        'For your own, write name = "task.py:make_task".'
    )


def _stricter(study: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, Any]:
    """A site's own options for a table never let more out than the study that it has approved."""
    merged, ignored = {**study, **site}, _columns(site.get("ignore"))
    for key in sorted(study.keys() - site.keys()):
        if key in ("target", "group_column", "client_column") and _columns(study[key]) & ignored:
            raise MismatchError(
                f"The study's task.{key} is a column that this site's task.ignore leaves out. To allow that, "
                f"set task.{key} in site.toml."
            )
        if key == "column_names" and (ignored or "features" in site):
            raise MismatchError(
                "The study's task.column_names could rename a column that this site leaves out. To allow "
                "that, set task.column_names in site.toml."
            )
    with suppress(KeyError, TypeError):  # A wrong type is reported with the other options.
        merged["min_rows"] = max(study["min_rows"], site["min_rows"])
    with suppress(KeyError, TypeError):
        both = ([names] if isinstance(names, str) else names for names in (study["ignore"], site["ignore"]))
        merged["ignore"] = list(chain(*both))
    return merged


def _columns(names: object) -> set[str]:
    return {name_key(str(name)) for name in (names if isinstance(names, list) else [names]) if name}


def _load(experiment: Experiment, site: SiteOptions | None) -> LoadedTask:
    name = plain_word(experiment.task.name)
    make = _find(experiment, name)
    sources = None if name in BUILT_IN else Sources.of(name, experiment.option_folder(""))
    ids = experiment.clients.ids
    supplied: dict[str, Any] = {
        key: v for key, v in (("clients", ids), ("seed", experiment.seed)) if key in named_parameters(make)
    }
    given, sites = experiment.task.model_extra or {}, site.chosen_for(make) if site else {}
    if site and name == "table":
        given, supplied["clients"] = _stricter(given, sites), site.clients  # So one file can be all its own.
    else:
        given = given | sites

    def folder_of(key: str) -> Path:
        return site.folder if site and key in sites else experiment.option_folder(key)

    # A task of one's own may have an option that happens to be called `clients` or `seed`.
    supplied = {key: value for key, value in supplied.items() if name in BUILT_IN or key not in given}
    owner = f"the task {name if name in BUILT_IN else Path(name).name}"
    options = bind(make, given, "task", owner, supplied=tuple(supplied), folder_of=folder_of)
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
