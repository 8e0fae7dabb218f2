"""Writing files so that a crash or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from fedtide_proto.errors import FedtideError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise FedtideError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "The last checkpoint is intact: make room on the disk, then run again with --resume."
        ) from error


@contextmanager
def replacing(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """A scratch path, which becomes `path` once it is safely on disk. The old file moves to `backup`."""
    scratch = path.with_name(f".{path.name}.part")
    with writing(path):
        try:
            yield scratch
            _sync(scratch)
            if backup and path.exists():
                path.replace(backup)
            scratch.replace(path)
            _sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
