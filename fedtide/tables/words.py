"""The words for yes, no and a missing value, and the keys by which names and labels are compared."""

import re
import unicodedata

BLANK = {"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"}
MISSING = BLANK | {"?", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
# These can be real labels ("none", "-"), so they count as missing only among numbers and dates.
NO_QUANTITY = MISSING | {"none", "missing", "unknown", "-", "--", "–", "—", "."}
YES = {"true", "yes", "wahr", "vrai", "verdadero"}
NO = {"false", "no", "falsch", "faux", "falso"}
SHORT_ANSWERS = {"y": "1", "ja": "1", "oui": "1", "n": "0", "nein": "0", "non": "0"}
"""These can be other things (N for north), so they mean yes and no only in a column with nothing else."""
_INVISIBLE = re.compile("[\0\xad\u200b\u200e\u200f\ufeff]")  # Left by fixed-width exports and web pages.


def name_key(name: str) -> str:
    """What two spellings of one name share: "Blood Pressure" is "blood_pressure"."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", name))
    key = re.sub(r"[\s_]+", " ", visible.casefold()).strip()
    return key.removesuffix(".") or key


def label_text(text: str) -> str:
    """The text, but a whole number in its plainest form: spreadsheets turn 01 into 1, pandas into 1.0."""
    whole = re.fullmatch(r"([+-]?\d{1,30})(?:[.,]0{1,2})?", text)
    return str(int(whole[1])) if whole else text


def label_key(text: str) -> str:
    """What two spellings of one label or category share."""
    key = name_key(label_text(text))
    return "1" if key in YES else "0" if key in NO else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", key)


def code_key(text: str) -> str:
    """The `label_key`, with Y and N as yes and no wherever they stand. It only lines categories up."""
    key = label_key(text)
    return SHORT_ANSWERS.get(key, key)
