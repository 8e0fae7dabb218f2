"""One self-contained HTML page about one or more runs."""

from collections.abc import Sequence
from pathlib import Path

from fedtide.report.groups import gather
from fedtide.report.page import SIGNATURE, render
from fedtide_proto.errors import InputError

__all__ = ["write_report"]

NAME = "report.html"


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Each of `runs` is a run's directory or a folder of them. By default the page goes into the first."""
    if not runs:
        raise InputError("A report needs at least one run. Give a run's directory.")
    groups = gather([Path(run) for run in runs])
    out = Path(out or runs[0])
    out = out / NAME if out.is_dir() else out
    try:
        if out.exists() and not _is_report(out):
            raise InputError(f"{out} exists and is not a Fedtide report. Choose another --out.")
        page = render(groups)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return out


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(256)
