"""One self-contained HTML page about one or more runs."""

from collections.abc import Sequence
from pathlib import Path

from fedtide.analysis.ranking import Ranking
from fedtide.report.groups import group_runs
from fedtide.report.page import SIGNATURE, render
from fedtide_proto.errors import InputError

__all__ = ["write_report"]


def write_report(
    runs: Sequence[str | Path], out: str | Path | None = None, *, rank_by: str | None = None
) -> Path:
    """Write one HTML page about the runs, and return its path.

    Args:
        runs: Run directories, or folders of them. Runs that differ only in seed are drawn as one curve.
        out: The file or folder to write to. The default is `report.html` in the first of `runs`.
            An existing file is replaced only if it is a Fedtide report.
        rank_by: The metric by which the best run is marked, as for `fedtide.compare`.

    >>> import fedtide
    >>> result = fedtide.simulate("demo", overrides={"rounds": 3}, out="run", workers=1)
    >>> write_report([result.directory]).name
    'report.html'
    """
    if not runs:
        raise InputError("A report needs at least one run. Give a run's directory.")
    groups = group_runs([Path(run) for run in runs])
    out = Path(out or runs[0])
    out = out / "report.html" if out.is_dir() else out
    try:
        if out.exists() and not (out.is_file() and _is_report(out)):
            raise InputError(f"{out} exists and is not a Fedtide report. Choose another --out.")
        page = render(groups, Ranking.parse(rank_by) if rank_by else None)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return out


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(256)
