"""What a column holds. Each is interpreted once, however many clients share its file."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedtide.sheets import Column, Sheet, name_key
from fedtide.sheets.numbers import NO, YES, flags, numbers, require_numbers
from fedtide.sheets.sheet import MISSING, NO_QUANTITY
from fedtide.sheets.times import DAY, moment, seconds
from fedtide.tasks.table.schema import Content, Spelling

Rows = NDArray[np.int64]

_WHOLE = re.compile(r"([+-]?\d{1,30})(?:[.,]0{1,2})?")
_DATE_CURE = "Write dates as 2024-01-31, set task.day_first, or list the column in task.ignore."


def label_text(text: str) -> str:
    """The text, but a whole number in its plainest form: spreadsheets turn 01 into 1, pandas into 1.0."""
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(text)) else text


def label_key(text: str) -> str:
    """What two spellings of one label or category share."""
    key = name_key(label_text(text))
    return "1" if key in YES else "0" if key in NO else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", key)


class Reading:
    """Arrays have one entry for each distinct text of the column, and `codes` leads from rows to them."""

    def __init__(self, column: Column, spelling: Spelling) -> None:
        self.column, self.codes, self._spelling = column, column.codes, spelling
        self._places: dict[tuple[str, ...], NDArray[np.int64]] = {}

    @cached_property
    def missing(self) -> NDArray[np.bool_]:
        return self.column.among(MISSING)

    @cached_property
    def no_quantity(self) -> NDArray[np.bool_]:
        return self.column.among(NO_QUANTITY)

    @cached_property
    def _numbers(self) -> NDArray[np.float64]:
        return numbers(self.column, self._spelling.decimal, 'Set task.decimal to "." or ",".')

    @cached_property
    def content(self) -> Content:
        """Half is enough for numbers or dates, so that one stray word is reported and changes nothing."""
        present = ~self.no_quantity
        if not present.any():
            return "nothing"
        if not np.isnan(flags(self.column)[present]).any():
            return "yes or no"
        if np.mean(~np.isnan(self._numbers[self.codes[present[self.codes]]])) >= 0.5:
            return "numbers"
        sample = self.column.distinct.take(np.flatnonzero(present)[:50]).to_pylist()
        return "dates" if np.mean([bool(moment(text)) for text in sample]) >= 0.5 else "text"

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN where the value is missing. Yes counts as 1 and no as 0."""
        values = np.where(np.isnan(self._numbers), flags(self.column), self._numbers)
        require_numbers(
            self.column,
            values,
            "Correct or empty the cell. If the column holds codes, list it in task.categorical, or for the "
            'target set task.kind = "classification".',
        )
        return values

    @cached_property
    def days(self) -> NDArray[np.float64]:
        (values,) = seconds([self.column], NO_QUANTITY, _DATE_CURE, day_first=self._spelling.day_first)
        return values / DAY

    def quantities(self, content: Content) -> NDArray[np.float64]:
        return self.days if content == "dates" else self.numbers

    @cached_property
    def keys(self) -> list[str]:
        return [label_key(text) for text in self.column.texts]

    def places(self, labels: Sequence[str]) -> NDArray[np.int64]:
        """Each distinct text's place among the labels, or -1."""
        if (known := tuple(labels)) not in self._places:
            place = {label_key(label): at for at, label in enumerate(labels)}
            self._places[known] = np.array([place.get(key, -1) for key in self.keys], np.int64)
        return self._places[known]


class Table:
    """A sheet whose columns are read when first asked for."""

    def __init__(self, sheet: Sheet, spelling: Spelling) -> None:
        self.sheet, self._spelling = sheet, spelling
        self._readings: dict[str, Reading] = {}

    def __getitem__(self, name: str) -> Reading:
        if name not in self._readings:
            self._readings[name] = Reading(self.sheet.column(name), self._spelling)
        return self._readings[name]
