"""Brings the checkpoints and the run.json of earlier releases up to today's format."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedtide_server.best import of_one_model
from fedtide_server.storage.control import read_roster_changes
from fedtide_server.target import digest_of, target_weights, with_added
from fedtide_strategies.round import Floats

FORMAT = 3
"""Of checkpoints."""

Tree = dict[str, Any]

_ROLES = {"statistics": "float_buffers", "counters": "int_buffers"}


def migrate(tree: Tree, format: int, run: Path) -> Tree:
    """A checkpoint of the directory `run`."""
    if format < 2:
        tree = _from_format_1(tree)
    if format < 3:
        _auto_from_format_2(tree)
        _server_from_format_2(tree, run)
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


def _auto_from_format_2(tree: Tree) -> None:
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


def _server_from_format_2(tree: Tree, run: Path) -> None:
    snapshot, best = tree["snapshot"], tree.get("best")
    if "applied" in (membership := snapshot.get("membership", {})):
        membership["applied"] = _counted_changes(run, membership)
    if not best:
        return
    # Only the coverage of the best evaluation was kept. If that was whole, its clients are the roster's.
    best.pop("equal_coverage", None)
    best["sites"] = None
    if "coverage" in tree["metrics"] and math.isclose(best.get("coverage", 1), 1):
        target = _target_of(snapshot)
        best["sites"] = digest_of(target, np.flatnonzero(target).tolist())


def _target_of(snapshot: Tree) -> Floats:
    settings, membership = snapshot["settings"], snapshot.get("membership", {})
    added, target = membership.get("added", {}), settings["clients.target"]
    ids = [*(settings.get("clients.names") or map(str, range(settings["clients.count"]))), *added]
    for weight in added.values():
        target = with_added(target, weight)
    return target_weights(target, snapshot["examples"], np.isin(ids, membership.get("removed", [])))


def _counted_changes(run: Path, state: Tree) -> list[Tree]:
    """The changes that format 2 only counts, or others to the same effect if they are lost."""
    changes = [change for change in read_roster_changes(run) if "time" not in change][: state["applied"]]
    if len(changes) == state["applied"]:
        return changes
    added = [{"add": [id]} | ({} if w is None else {"weight": w}) for id, w in state["added"].items()]
    return [*added, {"remove": state["removed"]}]


def migrate_metadata(metadata: Tree, settings: Mapping[str, Any], metrics_in: Callable[[int], Tree]) -> Tree:
    """The contents of run.json. `metrics_in` gives the ledger's metrics of a round."""
    # Release 0.1 stored no traits. It had one method that holds the model, and one key that amplifies.
    factor, holds = settings.get("strategy.amplification"), settings.get("strategy.name") == "wait-for-all"
    traits = {"holds": holds, "amplification": factor if isinstance(factor, int | float) else 1.0}
    metadata = {"method": traits} | metadata
    # Up to 0.2.0, only the ledger had the other metrics of the best round.
    if (best := metadata.get("best")) and "metrics" not in best:
        metadata["best"] = {"metrics": of_one_model(metrics_in(best["round"]), best["metric"]), **best}
    return metadata
