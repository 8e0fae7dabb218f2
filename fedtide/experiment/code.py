"""Finds the user's own code that an experiment names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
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
    # The hash keeps it apart from installed modules, and from another folder's task.py.
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if not any(isinstance(entry, _CodeFolder) and entry.module == name for entry in sys.path):
        # As when Python runs a script, it can import the files beside it.
        folder = _code_folder(name, path.absolute())
        sys.path.insert(len(sys.path) if folder in sys.path else 0, folder)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _CodeFolder(str):
    """An entry of `sys.path` that also lets a child process import one of its files as `module`.

    Under spawn and forkserver, as for a DataLoader's workers, a child gets the user's classes by their
    module's name. It gets `sys.path` first, by pickle, which is when this entry becomes a finder there.
    """

    module: str
    file: Path

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.file) if name == self.module else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _code_folder, (self.module, self.file)


def _code_folder(module: str, file: Path) -> _CodeFolder:
    folder = _CodeFolder(file.parent)
    folder.module, folder.file = module, file
    sys.meta_path.append(folder)
    return folder
