"""The runs of a report, in groups that differ only in seed."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedtide.analysis.redaction import is_hidden_in_label
from fedtide.analysis.stored_run import StoredRun, find_runs


@dataclass
class SeedGroup:
    label: str
    runs: list[StoredRun]


def group_runs(paths: Sequence[Path]) -> list[SeedGroup]:
    """Group the runs in the order given. A path is a run or a folder of runs."""
    found = {run.resolve(): run for path in paths for run in find_runs(path) or [path]}
    alike: dict[tuple[str, Path | None, int], list[StoredRun]] = {}
    seen: Counter[tuple[str, Path | None, int]] = Counter()
    folders = []
    for path, given in found.items():
        run = StoredRun.open(given)
        history = run.metadata.get("carrier"), list(run.roster.changes.items())
        settings = json.dumps(run.settings | {"seed": history}, sort_keys=True, default=str)
        parent = path.parent if re.fullmatch(r"seed-\d+", path.name) else None
        # A second run with the same seed starts another group, or it would look like agreement between seeds.
        seen[settings, parent, run.experiment.seed] += 1
        key = settings, parent, seen[settings, parent, run.experiment.seed]
        if key not in alike:
            folders.append(_without_secrets(parent or path, run))
        alike.setdefault(key, []).append(run)
    return [
        SeedGroup(_label(place, folders), sorted(runs, key=lambda run: run.experiment.seed))
        for place, runs in enumerate(alike.values())
    ]


def _without_secrets(folder: Path, run: StoredRun) -> Path:
    """A folder of a comparison may be named after a value of the grid that must stay hidden."""
    keys = [re.escape(key) for key in run.settings if is_hidden_in_label(key, run.settings)]
    pattern = f"({'|'.join(keys)})=(?!hidden-).*"
    return Path(*(re.sub(pattern, r"\1=hidden", part) for part in folder.parts)) if keys else folder


def _label(place: int, folders: Sequence[Path]) -> str:
    """The folder's name, with as much of its path as is needed to differ from the others."""
    folder = folders[place]
    others = [other.parts for other in folders if other != folder]
    depth = 1
    while any(parts[-depth:] == folder.parts[-depth:] for parts in others):
        depth += 1
    earlier = folders[:place].count(folder)
    return "/".join(folder.parts[-depth:]) + (f" ({earlier + 1})" if earlier else "")
