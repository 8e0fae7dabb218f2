"""`fedtide status`, and `pause`, `continue` and `stop`, which control a live run through its directory."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fedtide.analysis.formatting import format_metrics, format_spending
from fedtide.cli.arguments import RunPath
from fedtide.runtime.logs import printable
from fedtide_proto.errors import InputError, listing
from fedtide_server.storage.control import is_live
from fedtide_server.storage.file_names import PAUSE, STOP

_ANSWER_SECONDS = 5.0


def status(
    run: RunPath, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show a run's round, pace, clients and latest metrics, whether it is live or stopped."""
    from fedtide.runtime.run_status import read_status

    found = read_status(run)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    rows = {"Round": f"{found['round']:,} of {found['rounds']:,}" if found["rounds"] else "0"}
    if pace := found.get("seconds_per_round"):
        rows["Pace"] = f"{pace:.3g} s a round"
    if (left := found.get("seconds_left")) is not None:
        rows["Time left"] = str(timedelta(seconds=round(min(left, 1e12))))
    if found.get("study"):
        rows["Study"] = found["study"]
    answers = "approved", "refused", "failed", "unanswered"
    for name in *answers, "connected", "disconnected", "working", "late", "set_aside":
        if ids := found.get(name):
            count = found.get("counts", {}).get(name, len(ids))
            shown = ", ".join(ids[:8]) + (", …" if count > 8 else "")
            rows[name.replace("_", " ").capitalize()] = f"{count:,}: {shown}"
            for id in ids[:8] if name in answers else ():
                if reason := found["reasons"].get(id):
                    rows[name.capitalize()] += f"\n{'':18}{id}: {printable(' '.join(reason.split()))}"
    if found.get("paused"):
        rows["Paused"] = f"also after a resume, until: fedtide continue {run}"
    if best := found.get("best"):
        rows["Best model"] = f"{format_metrics(best['metrics'])} (round {best['round']:,})"
    if found.get("metrics"):
        rows["Metrics"] = ", ".join(f"{name} {value:.4g}" for name, value in found["metrics"].items())
    if stale := found.get("stale"):
        since = f"round {stale['since']:,} or later"
        rows["Stale"] = f"{stale['share']:.0%} of the objective counts by evaluations from {since}"
    if (privacy := found.get("privacy") or {}).get("unit"):
        rows["Privacy"] = format_spending(privacy)
    if privacy.get("secure_aggregation"):
        disclosed = " and ".join(privacy.get("disclose", ()))
        rows["Secure sums"] = "yes" + (f", apart from the disclosed {disclosed}" if disclosed else "")
    if found.get("verdict"):
        rows["Verdict"] = found["verdict"]
        if found["verdict"] == "incomplete" and found["left_out"]:
            rows["Verdict"] += f", without client {listing(list(found['left_out']))}"
    if round(found.get("shortfall", 0), 3):
        rows["Shortfall"] = f"{found['shortfall']:.1%} of the objective is not made up for"
    typer.echo(
        "\n".join([f"{run} is {found['state']}.", *(f"  {name:<14}{text}" for name, text in rows.items())])
    )


def pause(run: RunPath) -> None:
    """Start no more rounds until `fedtide continue`. Clients stay connected."""
    from fedtide.runtime.run_status import read_status

    _change_control_file(run, (run / PAUSE).touch)
    done = _wait_until(lambda: read_status(run)["state"] == "paused")
    typer.echo("Paused." if done else "The run will pause before its next round.")


def continue_(run: RunPath) -> None:
    """Go on with a paused run."""
    from fedtide.runtime.run_status import read_status

    _change_control_file(run, lambda: (run / PAUSE).unlink(missing_ok=True), live=not (run / PAUSE).exists())
    _wait_until(lambda: read_status(run)["state"] != "paused")
    typer.echo("Continuing." if is_live(run) else "The run will continue when it is resumed.")


def stop(run: RunPath) -> None:
    """Write a checkpoint and stop the server. --resume goes on from there."""
    _change_control_file(run, (run / STOP).touch)
    typer.echo(
        "Stopped." if _wait_until(lambda: not is_live(run)) else "The server is writing its checkpoint."
    )


def _change_control_file(run: Path, change: Callable[[], None], *, live: bool = True) -> None:
    try:
        if live and not is_live(run):
            raise InputError(f"No server is running in {run}. To start it again, use --out {run} --resume.")
        change()
    except OSError as error:
        raise InputError(f"Cannot write to {run}: {error.strerror}. Run this as its owner.") from None


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True
