"""Which counts a site may tell, so that no small one follows from the others by subtraction."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fedtide.tables.column import Rows
from fedtide.tasks.table.holdout import Hashes

Key = TypeVar("Key")
Cell = str | None
"""A category, or None for the missing values."""


@dataclass(frozen=True)
class Minimum:
    """The fewest rows that may stand behind a number."""

    least: int
    groups: Hashes | None = None
    """Each row's group. One person's many rows then count as one."""

    def size(self, rows: Rows) -> int:
        return len(rows if self.groups is None else np.unique(self.groups[rows]))

    def too_few(self, rows: Rows) -> bool:
        """A count of 0 is about nobody, so it may be told."""
        return 0 < self.size(rows) < self.least


class Cells(NamedTuple):
    shown: dict[Cell, Rows]
    others: Rows
    """The rows of all hidden cells. Their number follows from the total."""
    merged: dict[Cell, Rows]
    """The common cells among those, which may be named but not counted."""


def suppress(cells: Mapping[Cell, Rows], minimum: Minimum) -> Cells:
    """Hide the rare cells. If their total would give one away, hide the smallest common one with them."""
    least, sizes = minimum.least, {key: minimum.size(rows) for key, rows in cells.items()}
    rare = [key for key in cells if sizes[key] < least]
    common = [key for key in cells if sizes[key] >= least]
    few, cover = minimum.size(joined(cells[key] for key in rare)), []
    if rare and common and (few < least or all(sizes[key] == least - 1 for key in rare)):
        candidates = [key for key in common if key is not None] or common
        # Also those that are nearly as small, or the sizes of the shown ones would bound the hidden one's.
        bound = min(sizes[key] for key in candidates) + few
        cover = [key for key in candidates if sizes[key] < bound]
    others = joined(cells[key] for key in [*rare, *cover])
    # A name says that the cell is not rare, which must leave room for any small count beside it.
    named = minimum.size(others) >= len(cover) * least + least - 1
    shown = {key: cells[key] for key in common if key not in cover}
    return Cells(shown, others, {key: cells[key] for key in cover if named})


def safe_parts(parts: Mapping[Key, Rows], rest: Rows, is_safe: Callable[[Rows], bool]) -> set[Key]:
    """The parts that may be described, since that is safe for each and for all other rows taken together."""
    shown = sorted((key for key in parts if is_safe(parts[key])), key=lambda key: len(parts[key]))
    rest = joined([rest, *(parts[key] for key in parts.keys() - set(shown))])
    while shown and not is_safe(rest):
        rest = joined([rest, parts[shown.pop(0)]])
    return set(shown)


def joined(parts: Iterable[Rows]) -> Rows:
    return np.concatenate([np.zeros(0, np.int64), *parts])
