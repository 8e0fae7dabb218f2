"""Brings the checkpoints of earlier releases up to today's format."""

from collections.abc import Callable
from typing import Any

Tree = dict[str, Any]

_ROLES = {"statistics": "float_buffers", "counters": "int_buffers"}


def migrate(tree: Tree, format: int) -> Tree:
    for step in _STEPS[format - 1 :]:
        tree = step(tree)
    return tree


def _from_format_1(tree: Tree) -> Tree:
    state = tree["snapshot"]["state"]
    for name in "model", "average":
        state[name] = {_ROLES.get(role, role): vector for role, vector in state[name].items()}
    slots = {"calendar": "window schedule", "memory": "aggregation"}
    names = "calendar", "selection", "weighting", "memory", "correction", "window"
    state["stages"] = {slots.get(name, name): own for name in names if (own := state.pop(name))}
    if "position" in (memory := state["stages"].get("aggregation", {})) and not memory["table"]["rows"]:
        del state["stages"]["aggregation"]  # Nothing was remembered yet.
    tree["snapshot"]["settings"] = tree.pop("settings")
    tree["snapshot"]["examples"] = tree["snapshot"]["examples"].astype(float)
    for old, new in _ROLES.items():
        tree["layout"] = [line.replace(f"] ({old})", f"] ({new})") for line in tree["layout"]]
    return tree


_STEPS: list[Callable[[Tree], Tree]] = [_from_format_1]
FORMAT = 1 + len(_STEPS)
