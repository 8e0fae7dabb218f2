"""`fedtide init`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from fedtide_proto.errors import InputError


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write. Made if it is missing.")],
) -> None:
    """Write a small experiment.toml and task.py to start from."""
    experiment, task = write_templates(directory)
    typer.echo(f"Wrote {experiment} and {task}. Try them with:\n")
    typer.echo(f"  fedtide simulate {shlex.quote(str(experiment))}")


def write_templates(directory: Path) -> tuple[Path, Path]:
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
