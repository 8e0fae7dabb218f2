"""Notices when a user's Python code does anything besides calling torch.

A recording repeats the torch calls alone. It would drop a counter, a print or a wait, and would freeze a
choice made at random.
"""

import dis
import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR", "IMPORT_NAME"}
# NumPy's generators are compiled in a way that hides their calls, so they are known by name.
_DRAWS = {
    name
    for kind in (np.random.Generator, np.random.RandomState)
    for name in dir(kind)
    if not name.startswith("_")
}


def side_effect(frame: FrameType, event: str, callee: Any) -> str | None:
    """What is impure about one event of `sys.setprofile`, if anything."""
    if event == "call" and _is_users(frame):
        return _in_code(frame.f_code)
    if event == "call" and frame.f_back and _is_users(frame.f_back) and _package(frame) != "torch":
        return None if _package(frame) == "fedtide_client" else f"it calls {frame.f_code.co_qualname}"
    if event == "c_call" and _is_users(frame) and not _harmless(callee):
        return f"it calls {callee.__qualname__}"
    return None


def _in_code(code: CodeType) -> str | None:
    for step in dis.get_instructions(code):
        if step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return f"{code.co_qualname} keeps state in Python"
    return f"{code.co_qualname} may draw random numbers" if _DRAWS.intersection(code.co_names) else None


def _harmless(callee: Any) -> bool:
    return (
        callee in (len, isinstance, getattr, hasattr, min, max, sum)
        or isinstance(getattr(callee, "__self__", None), Tensor)
        or (callee.__module__ or "").partition(".")[0] in ("torch", "math")
    )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return (
        _package(frame) not in ("torch", "fedtide_client") and _package(frame) not in sys.stdlib_module_names
    )
