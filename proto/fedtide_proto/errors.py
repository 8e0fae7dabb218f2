"""The failures that are reported as a sentence, without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class FedtideError(Exception):
    """A run cannot go on, for a reason that the message gives in full. Exit status 1."""


class InputError(FedtideError):
    """Something that the user gave is wrong. Exit status 2."""


class MismatchError(InputError):
    """A client was set up differently from its server. The message holds no data, so both may see it."""


class MalformedError(FedtideError):
    """The other end sent something that breaks the protocol."""


class IncompleteError(FedtideError):
    """The run ended and wrote its files, but left clients out. Exit status 3."""


class UnresumableError(FedtideError):
    """A run has failed in a way that no resume can mend, so its clients need not wait for it."""


class DivergenceError(UnresumableError):
    """The model, the loss or most updates became huge or not finite."""


def missing_package(error: BaseException | None) -> str | None:
    """The package for whose lack this error, or one behind it, was raised. Its name holds no data."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return error.name[:100]
    return missing_package(error.__cause__) if error else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else the choices."""
    choices = list(known)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listing(choices, 20)}."


def listing(names: Sequence[str], most: int = 8) -> str:
    """Names for a message, cut short so that a large roster does not flood it."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
