"""How the two ends of a stream tell each other which Fedtide they run."""

import re
from functools import cache
from importlib.metadata import version

PROTOCOL_1_METHOD = "Attend"
"""What protocol 1 calls `Connect`. Its Hello and Close are the same, so either end can be told to upgrade."""


@cache
def release() -> str:
    return version("fedtide")


def describe_release(claimed: str) -> str:
    """The other end's release, for a message."""
    return f"Fedtide {claimed}" if re.fullmatch(r"[\w.+!-]{1,40}", claimed) else "another release of Fedtide"
