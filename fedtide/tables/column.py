"""What a column of text cells holds. Each error names the file, the row and the column."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedtide.tables.ids import normal_id
from fedtide.tables.numbers import DecimalMark, is_number, parse_numbers
from fedtide.tables.times import Time, parse_time
from fedtide.tables.words import MISSING, NO, NO_QUANTITY, SHORT_ANSWERS, YES, label_key
from fedtide_proto.errors import InputError

Content = Literal["numbers", "dates", "text", "yes or no", "nothing"]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.int64]

_LARGEST = 1e100  # Squares of anything larger would overflow in a variance.
_FEW_VALUES = 10
# PC 17599, V45.1, 4B and ab12 are codes. "about 3", "<5" and "73 kg" are measurements that need correcting.
_CODE = re.compile(
    r"(?=.*\d)(?:[A-Z][^a-z]*|[^\W\d]+[-_/]?\d\S*|\d[\d./-]*[A-Z][^a-z]*|[A-Z]\S*[./]\S*[A-Za-z] \d+)"
)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*([^\d\s.,:+-][^\s]{0,7})")


@dataclass(frozen=True)
class Spelling:
    """How to read what a file itself leaves open."""

    decimal: DecimalMark | None = None
    day_first: bool | None = None
    column_names: tuple[str, ...] | None = None
    """For CSV files that have no header."""


@dataclass(frozen=True, eq=False)
class Cells:
    """The text below a header, and where in its file each cell stood."""

    source: str
    names: tuple[str, ...]
    """A column without a name has "" here."""
    rows: Rows
    """Each row's number as a spreadsheet shows it."""
    cells: Callable[[int], pa.Array]
    """The text of the column at a position."""
    spelling: Spelling
    separator: str | None = None
    """None unless the source is CSV."""
    in_header: bool = False
    """Whether the cells are those of a file's header. `rows` then holds the numbers of their columns."""


class Column:
    """One column. Its arrays have an entry for each row, though each distinct text is parsed only once."""

    def __init__(self, table: Cells, position: int, marks: Callable[[], set[DecimalMark]] = set) -> None:
        """`marks` gives the decimal marks that all the table's columns prove."""
        self.table, self.position, self.name, self._marks = table, position, table.names[position], marks
        self._indices: dict[tuple[str, ...], Rows] = {}

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return pc.utf8_trim_whitespace(self.table.cells(self.position)).dictionary_encode()

    @cached_property
    def texts(self) -> list[str]:
        """The distinct texts, in order of first appearance."""
        return list(self._encoded.dictionary.to_pylist())

    @cached_property
    def codes(self) -> NDArray[np.int32]:
        """Each row's index into `texts`."""
        return np.asarray(self._encoded.indices)

    def with_cells(self, texts: NDArray[np.object_]) -> "Column":
        """A column with the same name and place, and these texts in its rows."""
        cells = pa.array(texts, pa.large_string())
        return Column(replace(self.table, cells=lambda _: cells), self.position)

    def among(self, words: Collection[str]) -> Mask:
        """Whether the cell is one of these lower-case words."""
        lower = pc.utf8_lower(self._encoded.dictionary)
        return np.asarray(pc.is_in(lower, pa.array(words, lower.type)))[self.codes]

    @cached_property
    def missing(self) -> Mask:
        return self.among(MISSING)

    @cached_property
    def no_quantity(self) -> Mask:
        return self.among(NO_QUANTITY)

    def could_hold(self, text: str, start: int = 0) -> bool:
        """Whether the text looks like one of the values from row `start` on, and not like a name."""
        if text.lower() in NO_QUANTITY or is_number(text) or parse_time(text):
            return bool(text)
        return text in self.texts and self.texts.index(text) in self.codes[start:]

    def ids(self) -> list[str]:
        """Each of `texts` as a client's id."""
        self.refuse(self.among({""}), "names no client. Fill it in or delete the row.")
        ids = []
        for code, text in enumerate(self.texts):
            try:
                ids.append(normal_id(text))
            except ValueError as error:
                raise self.error(int(np.argmax(self.codes == code)), f"{error}. Remove it.") from None
        return ids

    @cached_property
    def content(self) -> Content:
        """What the column holds. Half its cells make it numbers or dates, so a stray word gets an error."""
        present = ~self.no_quantity
        if not present.any():
            return "nothing"
        if self.yes_or_no:
            return "yes or no"
        if np.mean(self.is_number[present]) >= 0.5:
            return "text" if self.mixes_codes else "numbers"
        sample = self._encoded.dictionary.take(np.unique(self.codes[present])[:50]).to_pylist()
        times = [parse_time(text) for text in sample]
        # Without a date, 1:20 is a time only if all the values are: among 1:160 it is a dilution.
        if all(times) or np.mean([bool(time and time.dated) for time in times]) >= 0.5:
            return "dates"
        # "73.5 kg" is no category. As a number, it gets an error that says what to correct.
        units = Counter(match[1] for match in map(_WITH_UNIT.fullmatch, sample) if match)
        return "numbers" if max(units.values(), default=0) > max(_FEW_VALUES, 0.8 * len(sample)) else "text"

    @cached_property
    def mixes_codes(self) -> bool:
        """Whether the column has numbers, and so many codes among them that they cannot be typing errors."""
        present = ~self.no_quantity
        others = self.codes[present & ~self.is_number & np.isnan(self._answers)]
        if len(others) < 2 or not self.is_number.any():
            return False
        share = len(others) / present.sum()
        if len(np.unique(self.codes[present])) <= _FEW_VALUES and len(others) >= 5 and share >= 0.05:
            return True  # Categories such as 1, 2 and "3 or more".
        codes = [bool(_CODE.fullmatch(self.texts[code][:100])) for code in np.unique(others)[:1000]]
        return bool(np.mean(codes) >= 0.5) and (sum(codes) >= 5 or (sum(codes) >= 2 and share >= 0.05))

    @property
    def _answers(self) -> Floats:
        """1 for yes, 0 for no, and otherwise NaN."""
        short = SHORT_ANSWERS if self.among({*YES, *NO, *SHORT_ANSWERS, *NO_QUANTITY, "0", "1"}).all() else {}
        yes = self.among({*YES, *(word for word in short if short[word] == "1")})
        return np.where(self.among({*YES, *NO, *short}), yes, np.nan)

    @cached_property
    def yes_or_no(self) -> bool:
        return bool(
            self.among({*YES, *NO, *SHORT_ANSWERS, *NO_QUANTITY}).all() and not self.no_quantity.all()
        )

    @cached_property
    def _readings(self) -> tuple[Floats, Floats]:
        """Each distinct text's number if the decimal mark is a point, and if it is a comma."""
        return parse_numbers(self._encoded.dictionary, "."), parse_numbers(self._encoded.dictionary, ",")

    @cached_property
    def is_number(self) -> Mask:
        return np.asarray(~np.isnan(self._readings).all(axis=0))[self.codes]

    @property
    def either_mark(self) -> tuple[Floats, Floats]:
        """The numbers if an ambiguous cell has a decimal point, and if it has a decimal comma."""
        point, comma = self._readings
        point, comma = np.where(np.isnan(point), comma, point), np.where(np.isnan(comma), point, comma)
        return point[self.codes], comma[self.codes]

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        """The one mark under which the whole column is numbers."""
        point, comma = (not np.isnan(each[self.codes[~self.no_quantity]]).any() for each in self._readings)
        return None if point == comma else "." if point else ","

    @cached_property
    def numbers(self) -> Floats:
        """NaN where the cell is no number."""
        point, comma = self.either_mark
        ambiguous = self.is_number & (point != comma)
        return comma if ambiguous.any() and self._settle_mark(ambiguous) == "," else point

    def _settle_mark(self, ambiguous: Mask) -> DecimalMark:
        """What 1.234 means: by the column, else by the option, else by the other columns."""
        if mark := self.decimal_mark or self.table.spelling.decimal:
            return mark
        marks = self._marks()
        if marks or self.table.separator == ";" or any("," in text for text in self.texts):
            self.refuse(
                ambiguous & (len(marks) != 1),
                "may have a decimal mark or a thousands separator. Save numbers without thousands separators "
                'and not with exactly three decimals, or in the table task set task.decimal to "." or ",".',
            )
        return next(iter(marks), ".")

    @cached_property
    def percent(self) -> bool | None:
        """Whether the numbers are written as percentages. None if there is no number but 0."""
        given = np.nan_to_num(self.numbers) != 0
        signed = given & np.asarray(pc.ends_with(self._encoded.dictionary, "%"))[self.codes]
        if signed.any():
            self.refuse(given & ~signed, "has no % sign, though other cells do. Add it.")
        return bool(signed.any()) if given.any() else None

    @cached_property
    def quantities(self) -> Floats:
        """The numbers, with yes as 1, no as 0 and NaN for a missing value. Any other text is an error."""
        values = self.numbers
        if (np.isnan(values) & ~self.no_quantity).any():
            values = np.where(np.isnan(values), self._answers, values)
        self.refuse(
            np.isnan(values) & ~self.no_quantity,
            "is not a number. Correct or empty the cell, and put any unit in the column's name. If the "
            "column holds codes, list it in task.categorical or task.ignore, or for the target set "
            'task.kind = "classification".',
        )
        self.refuse(np.abs(values) > _LARGEST, "is infinite or too large. Correct it or empty the cell.")
        return values

    @cached_property
    def serial(self) -> bool:
        return are_serial(self.quantities)

    @cached_property
    def timestamps(self) -> Floats:
        """Seconds since 1970, or NaN for a missing value. Any other text is an error."""
        advice = "Write dates as 2024-01-31, set task.day_first, or list the column in task.ignore."
        return timestamps([self], NO_QUANTITY, advice).ravel()

    @cached_property
    def label_keys(self) -> list[str]:
        """The `label_key` of each of `texts`."""
        return [label_key(text) for text in self.texts]

    def indices(self, labels: Sequence[str]) -> Rows:
        """Each cell's index among the labels, or -1."""
        known = tuple(labels)
        if known not in self._indices:
            index = {label_key(label): at for at, label in enumerate(labels)}
            if index.keys() <= {*SHORT_ANSWERS, "0", "1"}:
                index = {SHORT_ANSWERS.get(key, key): at for key, at in index.items()} | index
            if not np.isnan(self._answers[self.among(SHORT_ANSWERS.keys())]).any():
                index = {short: index[key] for short, key in SHORT_ANSWERS.items() if key in index} | index
            self._indices[known] = np.array([index.get(key, -1) for key in self.label_keys], int)[self.codes]
        return self._indices[known]

    def error(self, row: int, problem: str) -> InputError:
        """The error for one cell, by its index among the rows. `problem` follows the cell's text."""
        text = self.texts[self.codes[row]]
        shown = repr(text if len(text) <= 40 else text[:40] + "...") if text else "an empty cell"
        column = "" if self.table.in_header else f", column {self.name or self.position + 1!r}"
        return InputError(f"{self.table.source}, {self.place(row)}{column}: {shown} {problem}")

    def place(self, row: int) -> str:
        return f"{'the header of column' if self.table.in_header else 'row'} {self.table.rows[row]}"

    def refuse(self, wrong: Mask, problem: str) -> None:
        """Raise the error for the first row that is marked, if any is."""
        if wrong.any():
            raise self.error(int(wrong.argmax()), problem)


def are_serial(values: Floats) -> bool:
    """Whether they are whole, all different and nearly consecutive, and too many for that to be chance."""
    values = values[~np.isnan(values)]
    if len(values) < 8 or (values % 1).any():
        return False
    if len(values) < 20:
        return bool((np.diff(values) == 1).all())
    return bool(np.ptp(values) < 1.5 * len(values)) and len(np.unique(values)) == len(values)


def timestamps(columns: Sequence[Column], blank: set[str], advice: str, elapsed: bool = False) -> Floats:
    """Seconds since 1970, by column and row, or NaN for `blank` words. All share one order of day and month.

    `elapsed` says that only differences between times are used. The order then does not matter within a
    single day, but a mix of times with and without a zone is an error.
    """
    present = np.array([~column.among(blank) for column in columns])
    parsed = [
        np.array([parse_time(text) or Time() for text in own.texts]).reshape(-1, 4)[own.codes]
        for own in columns
    ]
    by_day, by_month, dated, zoned = np.moveaxis(np.array(parsed), 2, 0)

    def refuse(wrong: Mask, problem: str) -> None:
        for column, own in zip(columns, wrong & present, strict=True):
            column.refuse(own, problem)

    refuse(np.isnan(by_day) & np.isnan(by_month), f"is not a date or time. {advice}")
    refuse(dated < dated.max(initial=0), "has no date, though other times do. Give it one.")
    if elapsed:
        refuse(zoned < zoned.max(), "has no zone, though other times do. Give it one, as in 08:00+01:00.")
    day_fits, month_fits = (not np.isnan(times[present]).any() for times in (by_day, by_month))
    if not (day_fits or month_fits):
        refuse(np.isnan(by_day), "has the month first, but other dates have the day first. Write 2024-01-31.")
    day_first = day_fits if day_fits != month_fits else columns[0].table.spelling.day_first
    if day_first is None and not (elapsed and np.ptp((by_day - by_month)[present]) < 1):
        dotted = np.array(
            [np.array(["." in text[:3] for text in own.texts], bool)[own.codes] for own in columns]
        )
        refuse((by_day != by_month) & ~dotted, f"may have the day or the month first. {advice}")
    return np.asarray(by_month if day_first is False else by_day)
