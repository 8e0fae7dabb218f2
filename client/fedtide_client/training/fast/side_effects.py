"""Detects when a user's Python code does anything besides calling torch.

A trace repeats only the torch calls. It would drop a counter or a print, and would freeze a random choice.
"""

import dis
import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

_LIBRARIES = sys.stdlib_module_names | {"torch", "fedtide_client"}
_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR", "IMPORT_NAME"}
# NumPy's generators are compiled in a way that hides their calls, so they are known by name.
_RANDOM_METHODS = {
    name
    for kind in (np.random.Generator, np.random.RandomState)
    for name in dir(kind)
    if not name.startswith("_")
}


def find_side_effect(frame: FrameType, event: str, callee: Any) -> str | None:
    """Describe the side effect in one event of `sys.setprofile`, if it has one."""
    if event == "call" and _is_user_code(frame):
        return _find_in_bytecode(frame.f_code)
    if event == "call" and frame.f_back and _is_user_code(frame.f_back) and _package(frame) != "torch":
        return None if _package(frame) == "fedtide_client" else f"it calls {frame.f_code.co_qualname}"
    if event == "c_call" and _is_user_code(frame) and not _is_harmless(callee):
        return f"it calls {callee.__qualname__}"
    return None


def _find_in_bytecode(code: CodeType) -> str | None:
    for step in dis.get_instructions(code):
        if step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return f"{code.co_qualname} keeps state in Python"
    return f"{code.co_qualname} may draw random numbers" if _RANDOM_METHODS & {*code.co_names} else None


def _is_harmless(callee: Any) -> bool:
    return (
        callee in (len, isinstance, getattr, hasattr, min, max, sum)
        or isinstance(getattr(callee, "__self__", None), Tensor)
        or (callee.__module__ or "").partition(".")[0] in ("torch", "math")
    )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_user_code(frame: FrameType) -> bool:
    return _package(frame) not in _LIBRARIES
