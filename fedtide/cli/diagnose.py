"""`fedtide diagnose`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def diagnose(
    source: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's directory, or an availability trace.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    round_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long a round lasts in a trace.")
    ] = None,
    export_trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write who was online in the run, to replay it.")
    ] = None,
) -> None:
    """Show whom the model learnt from, what limits it, and what to change."""
    from fedtide.analysis.diagnosis import diagnose_run, diagnose_trace
    from fedtide.analysis.diagnosis.terminal import as_text, set_words
    from fedtide.analysis.run_log import RunLog, StoredRun
    from fedtide_proto.errors import InputError
    from fedtide_server.storage.file_names import EXPERIMENT, LEDGER, METADATA

    if source.name in (EXPERIMENT, METADATA, LEDGER):
        source = source.parent
    replay = None
    if source.is_file():
        if export_trace or round_seconds is None:
            raise InputError(
                f"{source} is a file, so it is taken for an availability trace. That needs --round-seconds, "
                "the length of a round, and no --export-trace. For a run, give its directory."
            )
        from fedtide.analysis.diagnosis import replay as export

        diagnosis, replay = (
            diagnose_trace(source, round_seconds),
            export.replay_settings(source, round_seconds),
        )
    else:
        history = RunLog(StoredRun.open(source))
        diagnosis = diagnose_run(history)
        if export_trace:
            from fedtide.analysis.diagnosis import replay as export

            replay = export.export_trace(history, export_trace, round_seconds)
    typer.echo(json.dumps(diagnosis.to_json(), indent=2) if as_json else as_text(diagnosis, str(source)))
    if replay:
        typer.echo(
            f"\nTo compare strategies on {export_trace or source}:\n"
            f"  fedtide compare EXP --strategies fedavg,auto {set_words(replay)}",
            err=as_json,
        )
