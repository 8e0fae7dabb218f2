"""Tells which options of a task are paths, from their names and values."""

import os
import re
from pathlib import Path
from typing import Any

PATH_KEY = re.compile("(^|_)(data|dir|directory|file|folder|path|root)s?$")
_ONLY_A_PATH_KEY = re.compile("(^|_)(dir|directory|file|folder|path|root)s?$")
"""`data` may also be the name of a data set."""
_PATH_TEXT = re.compile(r"\w/|\w\.[A-Za-z]\w{0,7}$")
_ONLY_A_PATH = re.compile(r"^(~|\.{0,2})/|^[A-Za-z]:\\|/$|/[^/]*\.[A-Za-z]\w{0,7}$")
_FILE_NAME = re.compile(r"[{*]|\.[A-Za-z]\w{0,7}$")


def located(key: str, value: Any, folder: Path) -> Any:
    """A path made absolute. Plain text counts as one if it looks like one and something is there."""
    if isinstance(value, Path):
        return folder / value.expanduser()
    if isinstance(value, list):
        return [located(key, item, folder) for item in value]
    if isinstance(value, str) and (PATH_KEY.search(key) or _PATH_TEXT.search(value)):
        # Unlike Path.exists, this is false for text that is too long to be a name.
        return str(folder / value) if value and os.path.exists(folder / value) else value  # noqa: PTH110
    return value


def is_path(key: str, value: Any) -> bool:
    """Whether an option names a file, which every machine may keep somewhere else."""
    if isinstance(value, list | tuple):
        return bool(value) and all(is_path(key, item) for item in value)
    if not isinstance(value, str):
        return isinstance(value, Path)
    names_files = _ONLY_A_PATH_KEY.search(key) or (PATH_KEY.search(key) and _FILE_NAME.search(value))
    return "://" not in value and bool(names_files or _ONLY_A_PATH.search(value))
