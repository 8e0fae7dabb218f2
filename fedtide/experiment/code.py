"""Finds the user's own code that an experiment names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fedtide_proto.errors import InputError, suggestion


def find(reference: str, key: str, folder: Path | None = None) -> Any:
    """A file is relative to `folder`, and a module may also be there or in the working directory."""
    where, _, name = reference.rpartition(":")
    folder = folder or Path()
    module = (
        _run_file(folder / Path(where).expanduser(), key)
        if where.endswith(".py")
        else _import(where, key, folder)
    )
    if not callable(found := getattr(module, name, None)):
        names = [other for other, value in vars(module).items() if callable(value)]
        raise InputError(f"{key}: {where} has no function or class {name!r}. {suggestion(name, names)}")
    return found


def short_name(reference: str) -> str:
    """`module:name`, which is the same wherever the file is kept, and whether or not it is in a package."""
    where, _, name = reference.rpartition(":")
    module = Path(where).stem if where.endswith(".py") else where.rpartition(".")[2]
    return f"{module}:{name}"


def _import(name: str, key: str, folder: Path) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{key}: {name!r} is neither a .py file nor a module.")
    places = dict.fromkeys(str(place.absolute()) for place in (folder, Path()))
    sys.path += [place for place in places if place not in sys.path]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # Something that the user's module imports is missing.
        raise InputError(
            f"{key}: there is no module {name!r}. Install it, or name a file: task.py:NAME."
        ) from None


def _run_file(path: Path, key: str) -> ModuleType:
    """The file is run afresh each time, so that a notebook sees its edits."""
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Paths are relative to the experiment file.")
    # As when Python runs a script, it can import the files beside it.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
