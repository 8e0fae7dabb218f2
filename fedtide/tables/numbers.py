"""Numbers and yes-or-no cells, however they are spelled."""

import re
import unicodedata
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedtide.tables.sheet import NO_QUANTITY, Column, DecimalMark, Sheet

YES = frozenset({"true", "yes", "wahr", "vrai", "verdadero"})
NO = frozenset({"false", "no", "falsch", "faux", "falso"})
SHORT_YES, SHORT_NO = frozenset({"y", "ja", "oui"}), frozenset({"n", "nein", "non"})
"""These can be other things (N for north), so they count only in a column that holds nothing else."""
_LARGEST = 1e100  # Squares of anything larger would overflow in a variance.
_SHEET_MARKS: WeakKeyDictionary[Sheet, set[DecimalMark]] = WeakKeyDictionary()
_RESPELL = "Save numbers without thousands separators, and not with exactly three decimals."
_CURRENCY = re.compile(r"^([+\-(]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")


def _spelling(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}(?![,\d])"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|inf(?:inity)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def numbers(column: Column, decimal: DecimalMark | None = None, cure: str = _RESPELL) -> NDArray[np.float64]:
    """Each distinct text's number, or NaN where it is none.

    Whether 1.234 and 1,234 hold a decimal mark follows from the column's other cells, else from `decimal`,
    else from the rest of the file.
    """
    point, comma = _readings(column)
    values = np.where(np.isnan(point), comma, point)
    unsure = (point != comma) & ~np.isnan(point) & ~np.isnan(comma)
    if unsure.any():
        mark = _evident_mark(column, point, comma) or decimal or _sheet_mark(column)
        if mark is None:
            column.refuse(unsure, f"may have a decimal mark or a thousands separator. {cure}")
        values[unsure] = (point if mark == "." else comma)[unsure]
    return values


def require_numbers(column: Column, values: NDArray[np.float64], cure: str) -> None:
    """Refuse any text that is neither a finite number nor a way to write that the value is missing."""
    column.refuse(np.isnan(values) & ~column.among(NO_QUANTITY), f"is not a number. {cure}")
    column.refuse(np.abs(values) > _LARGEST, "is infinite or too large. Correct it or empty the cell.")


def flags(column: Column) -> NDArray[np.float64]:
    """For each distinct text 1 for yes, 0 for no, or NaN."""
    yes, no = YES | SHORT_YES, NO | SHORT_NO
    if not column.among(yes | no | NO_QUANTITY | {"0", "1"}).all():
        yes, no = YES, NO
    return np.select([column.among(yes), column.among(no)], [1.0, 0.0], np.nan)


def decimal_mark(sheet: Sheet) -> DecimalMark:
    """The mark for numbers that are added to a sheet: its own, or the usual one for its separator."""
    marks = _marks(sheet)
    return next(iter(marks)) if len(marks) == 1 else "," if sheet.separator == ";" else "."


def _evident_mark(column: Column, *readings: NDArray[np.float64]) -> DecimalMark | None:
    """The one decimal mark under which all of the column is numbers."""
    present = ~column.among(NO_QUANTITY)
    point, comma = (not np.isnan(reading[present]).any() for reading in readings)
    return None if point == comma else "." if point else ","


def _marks(sheet: Sheet) -> set[DecimalMark]:
    if sheet not in _SHEET_MARKS:
        columns = map(sheet.column_at, range(len(sheet.names)) if sheet.separator else ())
        _SHEET_MARKS[sheet] = {mark for each in columns if (mark := _evident_mark(each, *_readings(each)))}
    return _SHEET_MARKS[sheet]


def _sheet_mark(column: Column) -> DecimalMark | None:
    """The mark that the other columns agree on. With no sign of a decimal comma anywhere, the point."""
    sheet = column.sheet
    if marks := _marks(sheet):
        return next(iter(marks)) if len(marks) == 1 else None
    return None if sheet.separator == ";" or any("," in text for text in column.texts) else "."


def _readings(column: Column) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each distinct text's value if the decimal mark is a point, and if it is a comma."""
    texts = column.distinct
    point, comma = np.full((2, len(texts)), np.nan)
    # Arrow converts the plain spellings, which are nearly all, many times faster than Python.
    rest = np.ones(len(texts), bool)
    for mark, reading in (",", comma), (".", point):
        plain = np.asarray(pc.match_substring_regex(texts, rf"^-?[0-9]+([{mark}][0-9]+)?([eE][+-]?[0-9]+)?$"))
        reading[plain] = pc.replace_substring(texts.filter(plain), ",", ".").cast(pa.float64())
        rest &= ~plain
    rest |= np.asarray(pc.match_substring_regex(texts, r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"))
    for at, text in zip(np.flatnonzero(rest), texts.filter(rest).to_pylist(), strict=True):
        point[at], comma[at] = _read(text)
    return point, comma


def _read(text: str) -> tuple[float, float]:
    text = _CURRENCY.sub(r"\1", unicodedata.normalize("NFKC", text[:400]).lower().replace("−", "-"))
    divisor = 1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1], -divisor
    elif text.startswith("-") or text.endswith("-"):
        text, divisor = (text[1:] if text.startswith("-") else text[:-1]), -divisor
    else:
        text = text.removeprefix("+")
    point, comma = (
        float(re.sub(rf"[^\w{mark}+-]", "", text).replace(mark, ".")) / divisor
        if spelling.fullmatch(text)
        else np.nan
        for mark, spelling in _SPELLINGS.items()
    )
    return point, comma
