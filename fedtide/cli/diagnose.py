"""`fedtide diagnose`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def diagnose(
    source: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's directory, or an availability trace.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print every measurement as JSON.")] = False,
    round_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long a round lasts in a trace.")
    ] = None,
    export_trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write who was online in the run, to replay it.")
    ] = None,
) -> None:
    """Show which clients the model learnt from, what limits it, and what to change."""
    from fedtide.analysis.diagnosis import diagnose_run, diagnose_trace
    from fedtide.analysis.diagnosis.terminal import as_text, set_options
    from fedtide.analysis.run_log import RunLog
    from fedtide.analysis.stored_run import StoredRun
    from fedtide_proto.errors import InputError
    from fedtide_server.storage.file_names import EXPERIMENT, LEDGER, METADATA

    if source.name in (EXPERIMENT, METADATA, LEDGER):
        source = source.parent
    trace = source if source.is_file() else export_trace
    if source.is_file():
        if export_trace or round_seconds is None:
            raise InputError(
                f"{source} is a file, so it is read as an availability trace. That needs --round-seconds, "
                "the length of a round, and no --export-trace. For a run, give its directory."
            )
        diagnosis = diagnose_trace(source, round_seconds)
    else:
        log = RunLog(StoredRun.open(source))
        diagnosis = diagnose_run(log)
        if export_trace:
            from fedtide.analysis.diagnosis import replay

            round_seconds = replay.export_trace(log, export_trace, round_seconds)
    typer.echo(json.dumps(diagnosis.to_json(), indent=2) if as_json else as_text(diagnosis, str(source)))
    if trace:
        keys = "kind=trace", f"file={trace}", f"round_seconds={round_seconds:.15g}"
        command = "fedtide compare EXP --strategies fedavg,auto"
        options = set_options(f"availability.{key}" for key in keys)
        typer.echo(f"\nTo compare strategies on {trace}:\n  {command} {options}", err=as_json)
        if diagnosis.log and diagnosis.log.run.roster.changed:
            typer.echo(
                "The roster changed during the run. In the trace, a client is offline while it is not on the "
                "roster. To replay all of them, list them under clients.names in EXP.",
                err=as_json,
            )
