"""Numbers, as spreadsheets write them in any country."""

import re
import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

DecimalMark = Literal[".", ","]

_CURRENCY = re.compile(r"^([+\-(]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")
_ACCOUNTING_MINUS = re.compile(r"^\((.*)\)$|^(.*)-$")
# Digits in groups of three, or of two and then three as in India.
_GROUPED = re.compile(r"^[+-]?(?:[1-9]\d{0,2}(?:[, '’]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?=$|[.e])")
_SWAP_MARKS = str.maketrans(".,", ",.")


def parse_numbers(texts: pa.Array, decimal: DecimalMark) -> NDArray[np.float64]:
    """Each text's number under this decimal mark, or NaN where it is none."""
    values = np.full(len(texts), np.nan)
    # Arrow converts the plain spellings, which are nearly all, many times faster than Python.
    plain = np.asarray(pc.match_substring_regex(texts, rf"^-?[0-9]+([{decimal}][0-9]+)?([eE][+-]?[0-9]+)?$"))
    values[plain] = pc.replace_substring(texts.filter(plain), ",", ".").cast(pa.float64())
    # Skip decimals that have the other mark. Only before three digits can it separate thousands.
    other_mark = pc.match_substring_regex(texts, r"^-?[0-9]+[.,]([0-9]{1,2}|[0-9]{4,})$")
    rest = ~plain & ~np.asarray(other_mark)
    values[rest] = [_parse(text, decimal) for text in texts.filter(rest).to_pylist()]
    return values


def is_number(text: str) -> bool:
    return not (np.isnan(_parse(text, ".")) and np.isnan(_parse(text, ",")))


def _parse(text: str, decimal: DecimalMark) -> float:
    text = unicodedata.normalize("NFKC", text[:400]).lower().replace("−", "-")
    text = _CURRENCY.sub(r"\1", text)
    divisor = 100 if text.endswith("%") else 1
    text = _ACCOUNTING_MINUS.sub(r"-\1\2", text.removesuffix("%").rstrip())
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    text = _GROUPED.sub(lambda digits: re.sub("[, '’]", "", digits[0]), text)
    try:
        return np.nan if "_" in text else float(text) / divisor  # Python alone takes 1_000 for a number.
    except ValueError:
        return np.nan
