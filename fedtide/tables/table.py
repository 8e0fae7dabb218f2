"""A table's columns, found by name."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from fedtide.tables.column import Cells, Column
from fedtide.tables.numbers import DecimalMark, is_number
from fedtide.tables.words import name_key
from fedtide_proto.errors import InputError, listing, suggestion


class Table(Cells):
    """Cells as columns."""

    @cached_property
    def columns(self) -> list[Column]:
        return [Column(self, position, lambda: self.decimal_marks) for position in range(len(self.names))]

    @cached_property
    def keys(self) -> list[str]:
        return [name_key(name) for name in self.names]

    def __getitem__(self, name: str) -> Column:
        """The one column of that name, in any letter case."""
        key = name_key(name)
        if key not in self.keys:
            raise InputError(
                f"{self.source} has no column {name!r}. {suggestion(name, filter(None, self.keys))}"
            )
        first = self.keys.index(key)
        if self.keys.count(key) > 1:
            raise InputError(
                f"{self.source}: columns {first + 1} and {self.keys.index(key, first + 1) + 1} are both "
                f"named {name!r}. Rename or delete one."
            )
        return self.columns[first]

    def require_header(self, expected: Collection[str]) -> None:
        """Refuse a CSV file whose first row is data. `expected` are names that its header should have."""
        found = set(map(name_key, expected)).intersection(self.keys)
        if not self.separator or not all(map(is_number, found)):
            return
        numbered = [float(key) for key in self.keys if key.isdecimal()]
        if found and len(numbered) > 1 and (np.diff(numbered) > 0).all():  # Years, or pandas' 0, 1, 2.
            return
        if 2 * sum(column.could_hold(column.name) for column in self.columns) > len(self.columns):
            raise InputError(
                f"{self.source} seems to have no header: its first row looks like data, and does not name "
                f"{listing(list(map(repr, expected)), 3)}. Add a header row, or list the names of all "
                f"{len(self.names)} columns in task.column_names."
            )

    @cached_property
    def decimal_marks(self) -> set[DecimalMark]:
        """The marks that the columns of a CSV file prove."""
        return {column.decimal_mark for column in self.columns if self.separator and column.decimal_mark}
