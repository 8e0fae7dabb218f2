"""Users' text in a CSV file that a spreadsheet may open."""

import re

# Text that already begins with apostrophes takes one more, or reading it back would be ambiguous.
_FORMULA = re.compile(r"'*[=+\-@\s]")


def escape_cell(text: str) -> str:
    """The text with an apostrophe in front where a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    """The inverse of `escape_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
