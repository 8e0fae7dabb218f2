"""Brings the checkpoints of earlier releases up to today's format."""

from collections.abc import Callable
from typing import Any

import numpy as np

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
    state["history"]["added_after"] = np.zeros_like(state["history"]["last_counted"])
    slots = {"calendar": "window schedule", "memory": "aggregation"}
    names = "calendar", "selection", "weighting", "memory", "correction", "window"
    state["stages"] = {slots.get(name, name): own for name in names if (own := state.pop(name))}
    if "position" in state["stages"].get("aggregation", {}):  # The memory of `auto`.
        memory = state["stages"].pop("aggregation")
        if memory["table"]["rows"]:
            state["stages"]["aggregation"] = _stand_ins(memory, state, tree["settings"])
    tree["snapshot"]["settings"] = tree.pop("settings")
    tree["snapshot"]["examples"] = tree["snapshot"]["examples"].astype(float)
    for old, new in _ROLES.items():
        tree["layout"] = [line.replace(f"] ({old})", f"] ({new})") for line in tree["layout"]]
    return tree


def _stand_ins(memory: Tree, state: Tree, settings: Tree) -> Tree:
    """From each client's last update. On a large roster, clients heard at about one time share their mean."""
    rows, clients = {int(n): row for n, row in memory["table"]["rows"].items()}, len(memory["along"])
    heard = np.array(sorted(rows, key=lambda n: (state["history"]["last_counted"][n], n)))
    groups = np.array_split(heard, len(heard) if clients <= 32 else min(len(heard), 24))
    # Format 1 measured the model from where the run began.
    origin = state["model"]["parameters"] - memory["position"]
    vectors, anchors, shares = [], [], np.zeros((len(groups), clients), np.float32)
    for k, group in enumerate(groups):
        weights = memory["table"]["target"][group] + 1e-300
        weights /= weights.sum()
        vector = sum(weight * rows[n] for n, weight in zip(group.tolist(), weights.tolist(), strict=True))
        vectors.append(vector)
        anchors.append((weights * memory["along"][group]).sum() + (vector * origin).numpy().sum())
        shares[k, group] = 1
    return {
        "stored": {
            "vectors": {str(k): vector for k, vector in enumerate(vectors)},
            "gains": np.ones(len(groups)),
            "anchors": np.array(anchors),
            "known_products": np.full((len(groups), len(groups)), np.nan),
            "owners": heard if clients <= 32 else np.full(len(groups), -1),
            "senders": {str(k): np.sort(group) for k, group in enumerate(groups)},
            "shares": shares,
        },
        "mass": shares.sum(0, dtype=np.float64),
        "present": np.zeros(clients, bool),
        "barred": np.zeros(clients, bool),
        "steps": state["round"],
        "fit": np.pad(memory["fit"], (0, 2)),
        "lr": settings["local.lr"] if settings["local.lr_decay"] == 1 else 0.0,
    }


def _from_format_2(tree: Tree) -> Tree:
    state = tree["snapshot"]["state"]
    stages, clients = state["stages"], len(state["history"]["last_counted"])
    if "stored" in (memory := stages.get("aggregation", {})):  # The memory of `auto`.
        senders, zeros = memory["stored"]["senders"], np.zeros(clients, np.int64)
        memory["stored"]["parts"] = {k: np.full(len(own), 1 / len(own)) for k, own in senders.items()}
        memory |= {"table": {}, "response": {}, "longest_absence": zeros, "presence": zeros}
    if "latest" in (screening := stages.get("screening", {})):
        # Sizes for each example were not kept, and are taken to be the plain ones.
        sizes = np.where(np.isfinite(screening["peak"]), screening["peak"], screening.pop("latest"))
        sizes = np.where(np.isfinite(sizes).any(1, keepdims=True), sizes[:, [0, 1, 0, 2, 3, 3]], np.nan)
        screening |= dict.fromkeys(("first", "peak"), sizes.astype(np.float32))
        screening |= {"measured": np.zeros(clients, bool), "start": {}}
    if state["round"] and tree["snapshot"]["settings"].get("strategy.name") == "auto":
        # Its clients go on taking whole epochs, as in the updates that it remembers.
        stages["steps"] = {"reported": np.zeros(clients), "active": False, "counts_steps": False}
    return tree


_STEPS: list[Callable[[Tree], Tree]] = [_from_format_1, _from_format_2]
FORMAT = 1 + len(_STEPS)
