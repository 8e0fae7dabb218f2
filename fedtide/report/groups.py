"""The runs of a report, gathered into groups that differ only in seed."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedtide.analysis.run_log import StoredRun, find_runs


@dataclass
class SeedGroup:
    label: str
    runs: list[StoredRun]


def gather(paths: Sequence[Path]) -> list[SeedGroup]:
    """In the order given. A path is a run or a folder of runs."""
    found = {run.resolve(): run for path in paths for run in find_runs(path) or [path]}
    alike: dict[tuple[str, Path | None, int], list[StoredRun]] = {}
    seen: Counter[tuple[str, Path | None, int]] = Counter()
    for path, given in found.items():
        run = StoredRun.open(given)
        settings = json.dumps(run.experiment.to_dict() | {"seed": run.facts.get("carrier")}, sort_keys=True)
        folder = path.parent if _is_seed(path) else None
        # The same seed again is a repeat, which would pass for agreement between seeds.
        seen[settings, folder, run.experiment.seed] += 1
        alike.setdefault((settings, folder, seen[settings, folder, run.experiment.seed]), []).append(run)
    homes = [_home(runs[0].path.resolve()) for runs in alike.values()]
    return [
        SeedGroup(_label(place, homes), sorted(runs, key=lambda run: run.experiment.seed))
        for place, runs in enumerate(alike.values())
    ]


def _is_seed(path: Path) -> bool:
    return re.fullmatch(r"seed-\d+", path.name) is not None


def _home(path: Path) -> Path:
    return path.parent if _is_seed(path) else path


def _label(place: int, homes: Sequence[Path]) -> str:
    """The folder's name, with as much of its path as tells it from the others."""
    home = homes[place]
    others = [other.parts for other in homes if other != home]
    depth = 1
    while any(parts[-depth:] == home.parts[-depth:] for parts in others):
        depth += 1
    earlier = homes[:place].count(home)
    return "/".join(home.parts[-depth:]) + (f" ({earlier + 1})" if earlier else "")
