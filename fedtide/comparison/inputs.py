"""A fingerprint of the code and files behind a run, so that a comparison never reuses a stale one."""

import glob
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedtide.experiment.loading import CODE_KEYS, flatten
from fedtide_server.storage.file_names import MODEL

_READ_BYTES = 64 * 2**20


def fingerprint(experiment: dict[str, Any]) -> str:
    """Hash the files that the experiment names. For a very large one, hash only its size and date."""
    digest = hashlib.sha256()
    for path in _files(experiment):
        status = path.stat()
        small = status.st_size <= _READ_BYTES
        digest.update(path.read_bytes() if small else f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _files(experiment: dict[str, Any]) -> Iterator[Path]:
    for key, value in sorted(flatten(experiment).items()):
        if key in CODE_KEYS:
            where = value.rpartition(":")[0]
            value = getattr(sys.modules.get(where), "__file__", None) or where
        if isinstance(value, str) and Path(value).is_absolute():
            pattern = glob.escape(value).replace("{client}", "*")
            found = [*glob.glob(pattern), *glob.glob(f"{pattern}/{MODEL}")]  # noqa: PTH207
            yield from (path for path in map(Path, sorted(found)) if path.is_file())
