"""The starting files that `fedtide init` writes."""

from importlib.resources import files
from pathlib import Path

from fedtide_proto.errors import InputError


def scaffold(directory: Path) -> tuple[Path, Path]:
    """Write experiment.toml and task.py, or neither if one exists."""
    paths = directory / "experiment.toml", directory / "task.py"
    try:
        if taken := [path for path in paths if path.exists() or path.is_symlink()]:
            raise InputError(f"{taken[0]} exists, so nothing was written. Choose another directory.")
        directory.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("xb") as file:
                file.write((files("fedtide") / "templates" / "init" / path.name).read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot write into {directory}: {error.strerror}. Choose another directory."
        ) from None
    return paths
