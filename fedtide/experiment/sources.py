"""The Python files of a user's task: its module, and those that it imports from its folder."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self


@dataclass(frozen=True)
class Sources:
    folder: Path
    reference: str
    """`task.name`, relative to the folder."""
    files: dict[str, bytes]
    """By their paths in the folder, and with plain line ends."""

    @classmethod
    def of(cls, reference: str, folder: Path) -> Self | None:
        """Read the files of a task that has been loaded. One that was typed into a notebook has none."""
        where, _, function = reference.rpartition(":")
        if where.endswith(".py"):
            path = folder / Path(where).expanduser()
            return cls(path.parent, f"{path.name}:{function}", _read(path.parent, [path.name]))
        if not (file := getattr(sys.modules.get(where), "__file__", None)):
            return None
        root = Path(file).parents[where.count(".") + (Path(file).stem == "__init__")]
        # The neighbours of an installed package are other people's libraries.
        only = where.partition(".")[0] if _is_installed(root) else None
        return cls(root, reference, _read(root, list(_files_of(where)), only))

    @property
    def is_installed(self) -> bool:
        return _is_installed(self.folder) and ".py:" not in self.reference

    @property
    def digest(self) -> str:
        """It leaves out the files' names, so that a module is the same in a package and outside one."""
        texts = sorted(filter(None, (text.rstrip(b"\n") for text in self.files.values())))
        return hashlib.sha256(b"\0".join(texts)).hexdigest()


def imports(name: str, source: bytes) -> Iterator[str]:
    """The dotted names that a file imports anywhere in it. `from a import b` gives `a.b`."""
    package = PurePosixPath(name).parent.parts
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # Python says so when it is run.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                for alias in node.names:
                    yield ".".join(filter(None, (*base, node.module, alias.name)))


def _read(folder: Path, names: list[str], only: str | None = None) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    while names:
        if (name := names.pop()) not in files and (folder / name).is_file():
            text = (folder / name).read_bytes().removeprefix(b"\xef\xbb\xbf")
            files[name] = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            for module in imports(name, files[name]):
                top = module.partition(".")[0]
                if top != "fedtide" and only in (None, top):  # An experiment may lie in Fedtide's own clone.
                    names += (own for own in _files_of(module) if _is_spelt_so(folder, own))
    return dict(sorted(files.items()))


def _files_of(module: str) -> Iterator[str]:
    """The files that importing this name could run."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        yield from ("/".join(parts[:depth]) + ending for ending in (".py", "/__init__.py"))


def _is_spelt_so(folder: Path, name: str) -> bool:
    """Windows and macOS would find `models/net.py` for `from models import Net`, and Linux would not."""
    path = PurePosixPath(name)
    with suppress(OSError):
        return all(own.name in os.listdir(folder / own.parent) for own in (path, *path.parents[:-1]))  # noqa: PTH208
    return False


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")
