"""The result of every trial."""

import logging
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from fedtide_proto.errors import InputError

log = logging.getLogger("fedtide")

_T = TypeVar("_T")


class Finding(NamedTuple, Generic[_T]):
    """What a trial has shown. It has passed only if `refusal` and `untried` are both None."""

    value: _T
    """What to go on with."""
    refusal: InputError | None = None
    """Why the task would not give the right result."""
    untried: str | None = None
    """Why the trial could not run, and what may follow. It can quote the data, so it stays at the site."""

    def accept(self) -> _T:
        """Raise the refusal, or warn of a trial that could not run, and return the value."""
        if self.refusal:
            raise self.refusal
        if self.untried:
            warn_once(self.untried)
        return self.value


@cache
def warn_once(text: str) -> None:
    log.warning("%s", text)
