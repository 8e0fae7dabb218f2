"""Writing files so that a crash or a full disk leaves the old one whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from fedtide_proto.durable import sync
from fedtide_proto.errors import FedtideError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if not path.parent.is_dir():
            raise FedtideError(
                f"Cannot write {path}, because {path.parent} was deleted or moved during the run. Put it "
                "back and run again with --resume, or start a new run."
            ) from error
        remedy = "allow writing to it" if isinstance(error, PermissionError) else "make room on the disk"
        raise FedtideError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            f"The last checkpoint is intact: {remedy}, then run again with --resume."
        ) from error


@contextmanager
def replacing(path: Path, backup: Path | None = None, *, private: bool = False) -> Iterator[Path]:
    """A scratch path, which becomes `path` once it is safely on disk. The old file moves to `backup`.

    A `private` file can be read by its owner only.
    """
    # A folder, because safetensors makes a temporary file of its own, which a kill would leave behind.
    folder = path.with_name(f".{path.name}.part")
    scratch = folder / path.name
    with writing(path):
        try:
            folder.mkdir(0o700, exist_ok=True)
            scratch.touch()
            mode = 0o600 if private else scratch.stat().st_mode
            yield scratch
            scratch.chmod(mode)
            sync(scratch)
            if backup and path.exists():
                path.chmod(mode)
                path.replace(backup)
            scratch.replace(path)
            sync(path.parent)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
