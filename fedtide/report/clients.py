"""The data of the table of all clients, and of the charts of the sites' results."""

import json
from typing import Any

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.site_results import SiteResults
from fedtide.report.abbreviation import TICK_LENGTH, short_names
from fedtide.report.curves import rounded_or_none

CLIENTS_IN_ALL = 100_000
"""Over all runs of a report. Each takes about 50 bytes."""
LISTED = "target", "realised", "lowered", "online", "counted", "missed", "staleness", "delay", "norm", "loss"


def client_table(diagnosis: Diagnosis, log: RunLog, groups: int) -> dict[str, Any]:
    """If the roster is too long, it has those that a problem names, and then those furthest off target."""
    run, columns, notes = log.run, diagnosis.columns, dict.fromkeys(log.run.gone, "removed")
    for problem in diagnosis.problems:
        for id in problem.clients:
            notes.setdefault(id, run.left_out.get(id) or diagnosis.shares.starved.get(id) or problem.label)
    off = np.nan_to_num(np.abs(columns["realised"] - columns["target"])) + run.roster.mask(notes)
    listed = np.sort(np.argsort(-off, kind="stable")[: CLIENTS_IN_ALL // groups])
    ids = [run.ids[client] for client in listed.tolist()]
    values: dict[str, list[Any]] = {}
    for name in LISTED if log.rounds else ():
        if name in columns and not np.isnan(own := columns[name][listed]).all():
            values[name] = own.tolist() if own.dtype.kind == "i" else rounded_or_none(own, 3)
    if run.description:
        values["rows"] = [run.description.get(id, {}).get("rows") for id in ids]
    return {"ids": ids, "all": len(run.ids), "notes": [notes.get(id, "") for id in ids], "columns": values}


def site_charts(sites: SiteResults) -> dict[str, Any]:
    outcomes, ticks = sites.outcomes(), short_names(list(sites.by_id), TICK_LENGTH)
    each = [
        own | {"id": id, "tick": tick, "outcome": outcomes.get(id)}
        for (id, own), tick in zip(sites.by_id.items(), ticks, strict=True)
    ]
    data = {"each": each, "pooled": sites.pooled, "metrics": sites.metrics}
    return dict(json.loads(json.dumps(data), parse_float=lambda text: float(f"{float(text):.4g}")))
