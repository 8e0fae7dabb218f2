"""Writes that outlast a power cut, on every platform. Server and client both keep files in these ways."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Put a file's contents on disk, or the names in a folder."""
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return  # It cannot open a folder, and journals the names by itself.
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_lines(path: Path, entries: Iterable[Mapping[str, Any]], mode: int = 0o600) -> None:
    """Add lines of JSON, in place of a last line that a crash cut short. The caller holds any lock."""
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if size := file.tell():
            file.seek(size - 1)
            if file.read() != b"\n":
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
        file.flush()
        os.fsync(file.fileno())
    if not size:
        sync(path.parent)
