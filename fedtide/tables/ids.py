"""Client ids as files and people spell them. This module imports only the standard library."""

import unicodedata


def normal_id(text: str) -> str:
    """The id in Unicode's composed form (NFC), so that an accent is the same however it was typed.

    Raises ValueError if it holds a control character or an invisible one.
    """
    if not text.isprintable():
        for character in text:
            if unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp"):
                raise ValueError(f"has the control character U+{ord(character):04X}, which no id may hold")
    return unicodedata.normalize("NFC", text)
