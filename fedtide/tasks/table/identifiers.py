"""Columns that are named like an identifier."""

import re

from fedtide.tables.words import name_key

# Such columns can name a person on many rows, which `min_rows` would let through, and a serial number
# predicts nothing but the order of the file.
_IDENTIFYING = re.compile(
    r"(^|[ .-])(id|uuid|mrn|ssn|(first|last|sur|user|full)?name|e-?mail|phone|address)$"
    r"|^(id |unnamed: \d+$|index$)|^(patient|person|customer|subject|user|row|no|nr|#)$"
    # Only after these words, since a copy number or a Mach number is a measurement.
    r"|(^| )(pat(ient)?|person|customer|subject|user|participant|member|client|employee|student|case|record"
    r"|row|serial|ref(erence)?|nhs|hospital|chart|admission|sample|study|account|order|invoice|policy|claim"
    r"|ticket|phone|insurance|security|registration|id|lfd|fall)[ .-]*(id|no|nr|num|number|#)$"
)


def is_identifier(name: str) -> bool:
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    # NO is nitric oxide.
    return bool(_IDENTIFYING.search(words)) and not words.startswith(("has ", "is ")) and name != "NO"
