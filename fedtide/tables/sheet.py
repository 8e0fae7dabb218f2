"""A table of text cells that knows where in its file each one stood."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedtide_proto.errors import InputError, suggestion

DecimalMark = Literal[".", ","]

BLANK = frozenset({"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"})
MISSING = BLANK | {"?", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
# These can be real labels ("none", "-"), so they count as missing only among numbers and dates.
NO_QUANTITY = MISSING | {"none", "missing", "unknown", "-", "--", "–", "—", "."}


def name_key(name: str) -> str:
    """What two spellings of one name share: "Blood Pressure" is "blood_pressure"."""
    key = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return key.removesuffix(".") or key


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows below a header."""

    source: str
    names: tuple[str, ...]
    """A column without a name has "" here."""
    rows: NDArray[np.int64]
    """Each row's number as a spreadsheet shows it."""
    cells: Callable[[int], pa.Array]
    """A column's position to its text."""
    separator: str | None = None
    """None unless the source is CSV."""

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._positions

    def column(self, name: str) -> "Column":
        """The one column of that name, in any letter case."""
        positions = self._positions.get(name_key(name), [])
        if not positions:
            hint = suggestion(name, filter(None, self._positions))
            raise InputError(f"{self.source} has no column {name!r}. {hint}")
        if len(positions) > 1:
            raise InputError(
                f"{self.source}: columns {positions[0] + 1} and {positions[1] + 1} are both named {name!r}. "
                "Rename or delete one."
            )
        return self.column_at(positions[0])

    def column_at(self, position: int) -> "Column":
        encoded = pc.utf8_trim_whitespace(self.cells(position)).dictionary_encode()
        return Column(self, position, encoded.indices.to_numpy(), encoded.dictionary)


@dataclass(frozen=True, eq=False)
class Column:
    """A column as its distinct texts, so that each is interpreted once."""

    sheet: Sheet
    position: int
    codes: NDArray[np.int32]
    """Each row's place in `distinct`."""
    distinct: pa.Array
    """In order of first appearance."""

    @property
    def name(self) -> str:
        return self.sheet.names[self.position]

    @cached_property
    def texts(self) -> list[str]:
        return list(self.distinct.to_pylist())

    def among(self, words: frozenset[str]) -> NDArray[np.bool_]:
        """For each distinct text, whether it is one of these lower-case words."""
        found = pc.is_in(pc.utf8_lower(self.distinct), pa.array(words, self.distinct.type))
        return np.asarray(found)

    def fault(self, row: int, problem: str) -> InputError:
        """The error for one cell, by its index among the rows. `problem` goes on from the cell's text."""
        text = self.distinct[int(self.codes[row])].as_py()
        shown = repr(text if len(text) <= 40 else text[:40] + "...") if text else "an empty cell"
        column = repr(self.name) if self.name else self.position + 1
        return InputError(
            f"{self.sheet.source}, row {self.sheet.rows[row]}, column {column}: {shown} {problem}"
        )

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first row that holds a distinct text marked as wrong."""
        if wrong.any():
            raise self.fault(int(wrong[self.codes].argmax()), problem)
