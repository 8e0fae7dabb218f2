"""From a file, a preset or a dict, with overrides, to a checked Experiment."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedtide.experiment.options import strategy_keys
from fedtide.experiment.schema import AVAILABILITY_KEYS, DEFAULT_STRATEGY, KEYS_OF_EVERY_KIND, Experiment
from fedtide.experiment.section import plain_word
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError, suggestion
from fedtide_server.storage.file_names import METADATA

Source = str | Path | Mapping[str, Any]

PRESETS = Path(__file__).parent.parent / "presets"
MOST_BYTES = 64 * 2**20
PATH_KEYS = ("start_from", "availability.file", "privacy.accounts")
CODE_KEYS = ("task.name", "strategy.name", "strategy.selection", "strategy.weighting")


def load_experiment(
    source: Source, overrides: Mapping[str, Any] | None = None, variant: Mapping[str, Any] | None = None
) -> Experiment:
    """Paths in the file or a `variant` of it are relative to it, and those in `overrides` to the caller."""
    overrides = flatten(overrides or {})
    changes = {**(variant or {}), **overrides}
    if isinstance(source, Mapping):
        tables, folder, where = copy.deepcopy(dict(source)), Path.cwd(), "The experiment"
    else:
        path = locate(source)
        tables, where = _read(path), str(source)
        folder = Path.cwd() if path.parent == PRESETS else path.parent

    def folder_of(key: str) -> Path:
        return (Path() if key in overrides else folder).absolute()

    filled_in = (folder / METADATA).exists() and not isinstance(source, Mapping)
    _drop_superseded(tables, changes, folder_of("strategy.name"), filled_in)
    for key, value in changes.items():
        table, name = _table_of(tables, key, create=True)
        table[name] = value

    for key in (*PATH_KEYS, *CODE_KEYS):
        table, name = _table_of(tables, key)
        value = table.get(name)
        if isinstance(value, str | Path) and (key in PATH_KEYS or ".py:" in str(value)):
            table[name] = str(folder_of(key) / Path(value).expanduser())
    _take_roster_from_trace(tables)
    try:
        experiment = Experiment.model_validate(tables)
    except ValidationError as error:
        raise InputError(f"{where}: {explain(error, Experiment)}") from None
    experiment._option_folders = {
        key: folder_of(f"task.{key}") for key in ("", *(experiment.task.model_extra or ()))
    }
    return experiment


def locate(source: str | Path) -> Path:
    """An experiment file, a folder that holds one, or a preset."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    for path in Path(source), Path(source) / "experiment.toml":
        if path.is_file():
            return path
    if preset := presets.get(plain_word(str(source))):
        return preset
    hint = "" if str(source).endswith(".toml") else f" {suggestion(str(source), presets)}"
    raise InputError(f"There is no experiment file or preset {str(source)!r}.{hint}")


def name_of(source: Source) -> str:
    """What to call an experiment's runs: its file, or the folder of one that is just `experiment.toml`."""
    if isinstance(source, Mapping):
        return "experiment"
    path = locate(source).resolve()
    return path.parent.name if path.stem == "experiment" else path.stem


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Each `table.key=value` of --set."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set {setting!r} is not table.key=value, as in --set local.lr=0.01.")
        overrides[key.strip()] = parse_value(text)
    return overrides


def parse_value(text: str) -> Any:
    """A TOML value, or else the text itself, so that words and paths need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        # TOML wants a digit before the point, and people often leave it out.
        return float(text) if text.startswith(".") and text[1:].isdecimal() else text.strip()


def flatten(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`{"local": {"lr": 1}}` as `{"local.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and key in Experiment.model_fields:
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over {MOST_BYTES // 2**20} MB, too large for an experiment file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and decimals a point."
        ) from None


def _table_of(tables: dict[str, Any], key: str, create: bool = False) -> tuple[dict[str, Any], str]:
    *path, name = key.split(".")
    table = tables
    for part in path:
        table = table.setdefault(part, {}) if create else table.get(part, {})
        if not isinstance(table, dict):
            raise InputError(f"{part} must be a table to hold {key}: put its keys under [{part}].")
    return table, name


def _drop_superseded(
    tables: dict[str, Any], overrides: Mapping[str, Any], folder: Path, filled_in: bool
) -> None:
    """Drop the file's keys for a strategy or a kind of availability that `overrides` replaces."""
    for key, default, keys_of in (
        ("strategy.name", DEFAULT_STRATEGY, lambda name: strategy_keys(name, folder)),
        ("availability.kind", "always", _availability_keys),
    ):
        table, name = _table_of(tables, key)
        chosen = plain_word(overrides.get(key))
        if not isinstance(chosen, str) or chosen == plain_word(table.get(name, default)):
            continue
        for old in table.keys() - keys_of(chosen):
            del table[old]
        if filled_in:  # In a run's own file, these two may be just the old choice's defaults.
            for old in ("selection", "period") if key == "strategy.name" else ("period",):
                _table_of(tables, f"strategy.{old}")[0].pop(old, None)


def _availability_keys(kind: str) -> set[str]:
    required, optional = AVAILABILITY_KEYS.get(kind, ((), ()))
    return {*required, *optional, *KEYS_OF_EVERY_KIND}


def _take_roster_from_trace(tables: dict[str, Any]) -> None:
    file = _table_of(tables, "availability.file")[0].get("file")
    if isinstance(file, str):
        clients, _ = _table_of(tables, "clients.names", create=True)
        if not {"count", "names"} & clients.keys():
            from fedtide.trace import trace_clients  # pandas takes half a second to import

            clients["names"] = list(trace_clients(Path(file)))
