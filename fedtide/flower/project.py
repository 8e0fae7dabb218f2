"""The components and the run config of a Flower app in a folder."""

import pkgutil
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedtide_proto.errors import InputError, suggestion

Value = bool | float | int | str
Config = Mapping[str, Value]

_App = TypeVar("_App", ServerApp, ClientApp)


def load(app: _App | str | Path, kind: type[_App], changes: Config) -> tuple[_App, dict[str, Value]]:
    """The component of this kind, and its run config."""
    config = _flat(changes)
    if isinstance(app, str | Path):
        file = Path(app).expanduser().absolute() / "pyproject.toml"
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"]["flwr"]["app"]
            reference = table["components"][kind.__name__.lower()]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"{file} does not name a {kind.__name__} under [tool.flwr.app.components] ({error}). "
                f"Give the folder of a Flower app, or the {kind.__name__} itself."
            ) from None
        defaults = _flat(table.get("config", {}))
        if unknown := [key for key in config if key not in defaults]:
            raise InputError(f"{file} has no run config {unknown[0]!r}. {suggestion(unknown[0], defaults)}")
        if str(file.parent) not in sys.path:
            sys.path.insert(0, str(file.parent))
        app, config = pkgutil.resolve_name(reference), defaults | config
    if not isinstance(app, kind):
        raise InputError(
            f"Expected a {kind.__name__} or the folder of a Flower app, not {type(app).__name__}."
        )
    return app, config


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Value]:
    """Flower joins the keys of nested tables with dots."""
    flat: dict[str, Value] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
