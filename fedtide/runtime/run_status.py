"""A run's status and roster, read from its directory without importing torch."""

import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedtide_proto.errors import InputError
from fedtide_server.ledger.reader import Ledger
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.storage.control import is_live
from fedtide_server.storage.file_names import ANSWERS, BEST, EXPERIMENT, METADATA, PAUSE, STATUS


def read_run(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its run.json, and its experiment's tables, which are empty until the run has begun."""
    try:
        metadata = dict(json.loads((run / METADATA).read_bytes()))
        begun = (run / EXPERIMENT).exists()
        return metadata, tomllib.loads((run / EXPERIMENT).read_text("utf-8")) if begun else {}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{run} is not a run's directory: it has no {METADATA}.") from None
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the run in {run}: {error}.") from None


def read_status(run: Path) -> dict[str, Any]:
    metadata, experiment = read_run(run)
    last, evaluated = (Ledger(run).last(having) or RoundRecord(0) for having in (None, "metrics"))
    live = is_live(run)
    status: dict[str, Any] = {
        "state": "starting" if live else "finished" if "verdict" in metadata else "stopped",
        "round": last.round,
        "rounds": experiment.get("rounds"),
        "seconds_per_round": last.time / last.round if last.round else None,
        "set_aside": last.set_aside or [],
        **{
            key: metadata[key]
            for key in ("verdict", "left_out", "shortfall", "privacy", "study")
            if key in metadata
        },
    }
    if (metadata.get("best") or {}).get("metrics") and (run / BEST).exists():
        status["best"] = metadata["best"]
    status |= {"stale": evaluated.stale} if evaluated.stale else {}
    with suppress(FileNotFoundError):
        status |= json.loads((run / ANSWERS).read_bytes())
    if not live:
        status |= {"paused": True} if (run / PAUSE).exists() else {}
        return status | {"metrics": evaluated.metrics or {}}
    with suppress(FileNotFoundError):
        status |= json.loads((run / STATUS).read_bytes())
    return status | {"round": max(status["round"], last.round)}
