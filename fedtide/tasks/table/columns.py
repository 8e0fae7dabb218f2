"""What a column holds. Each is interpreted once, however many clients share its file."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedtide.tables import Column, Sheet, name_key
from fedtide.tables.numbers import NO, SHORT_NO, SHORT_YES, YES, flags, numbers, require_numbers
from fedtide.tables.sheet import MISSING, NO_QUANTITY
from fedtide.tables.times import DAY, moment, seconds
from fedtide.tasks.table.schema import Content, Spelling

Rows = NDArray[np.int64]

SHORT_KEYS = dict.fromkeys(SHORT_YES, "1") | dict.fromkeys(SHORT_NO, "0")
"""The keys that Y, N and their like take where they mean yes and no."""
_YES_OR_NO = {*SHORT_KEYS, *SHORT_KEYS.values()}
_WHOLE = re.compile(r"([+-]?\d{1,30})(?:[.,]0{1,2})?")
_DATE_CURE = "Write dates as 2024-01-31, set task.day_first, or list the column in task.ignore."


def label_text(text: str) -> str:
    """The text, but a whole number in its plainest form: spreadsheets turn 01 into 1, pandas into 1.0."""
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(text)) else text


def label_key(text: str) -> str:
    """What two spellings of one label or category share."""
    key = name_key(label_text(text))
    return "1" if key in YES else "0" if key in NO else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", key)


def are_serial(values: NDArray[np.float64]) -> bool:
    """Whether they are whole, all different and nearly consecutive, and too many for that to be chance."""
    values = values[~np.isnan(values)]
    if len(values) < 8 or (values % 1).any():
        return False
    if len(values) < 20:
        return bool((np.diff(values) == 1).all())
    return bool(np.ptp(values) < 1.5 * len(values)) and len(np.unique(values)) == len(values)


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
    def any_numbers(self) -> NDArray[np.float64]:
        """NaN where the text is no number, which `numbers` would refuse."""
        return numbers(self.column, self._spelling.decimal, 'Set task.decimal to "." or ",".')

    @cached_property
    def yes_or_no(self) -> bool:
        answers = flags(self.column)[~self.no_quantity]
        return len(answers) > 0 and not np.isnan(answers).any()

    @cached_property
    def content(self) -> Content:
        """Half is enough for numbers or dates, so that one stray word is reported and changes nothing."""
        present = ~self.no_quantity
        if not present.any():
            return "nothing"
        if self.yes_or_no:
            return "yes or no"
        if np.mean(~np.isnan(self.any_numbers[self.codes[present[self.codes]]])) >= 0.5:
            return "numbers"
        sample = self.column.distinct.take(np.flatnonzero(present)[:50]).to_pylist()
        return "dates" if np.mean([bool(moment(text)) for text in sample]) >= 0.5 else "text"

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN where the value is missing. Yes counts as 1 and no as 0."""
        values = np.where(np.isnan(self.any_numbers), flags(self.column), self.any_numbers)
        require_numbers(
            self.column,
            values,
            "Correct or empty the cell. If the column holds codes, list it in task.categorical, or for the "
            'target set task.kind = "classification".',
        )
        return values

    @cached_property
    def percent(self) -> bool | None:
        """Whether the numbers are written as percentages. None if there is none but 0."""
        given = np.nan_to_num(self.any_numbers) != 0
        signed = given & np.asarray(pc.ends_with(self.column.distinct, "%"))
        if signed.any():
            self.column.refuse(given & ~signed, "has no % sign, though other cells do. Add it.")
        return bool(signed.any()) if given.any() else None

    @cached_property
    def serial(self) -> bool:
        return are_serial(self.numbers[self.codes])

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
            if place.keys() <= _YES_OR_NO:
                place = {SHORT_KEYS.get(key, key): at for key, at in place.items()} | place
            if not np.isnan(flags(self.column)[self.column.among(SHORT_YES | SHORT_NO)]).any():
                place = {short: place[key] for short, key in SHORT_KEYS.items() if key in place} | place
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
