"""How the two ends of a stream tell each other which Fedtide they run."""

import re
from functools import cache
from importlib.metadata import version


@cache
def release() -> str:
    return version("fedtide")


def describe_release(claimed: str) -> str:
    """The other end's release, for a message."""
    return f"Fedtide {claimed}" if re.fullmatch(r"[\w.+!-]{1,40}", claimed) else "another release of Fedtide"
