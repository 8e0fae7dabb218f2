"""`fedtide roster`, which changes who takes part in a live or a stopped run."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedtide.cli.arguments import RunPath
from fedtide_proto.errors import InputError, listing
from fedtide_server.storage.control import (
    changing_roster,
    is_live,
    members_after,
    read_roster_changes,
    write_changes,
)

if TYPE_CHECKING:
    from fedtide.experiment.schema import Clients

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Add clients to a run, or remove them.")

Ids = Annotated[str, typer.Option("--id", metavar="IDS", help="The clients: 3, 0-49 or oslo,lyon.")]


@app.command()
def add(
    run: RunPath,
    ids: Ids,
    weight: Annotated[
        float | None,
        typer.Option(help="Each one's entry in a clients.target list. [default: the list's mean]"),
    ] = None,
) -> None:
    """Add clients. The method keeps what it remembers of the others."""
    _change(run, "add", ids, weight)


@app.command()
def remove(run: RunPath, ids: Ids) -> None:
    """Remove clients from the objective, and forget their remembered updates."""
    _change(run, "remove", ids, None)


def _change(run: Path, kind: str, text: str, weight: float | None) -> None:
    from fedtide.experiment.ids import split_ids
    from fedtide.experiment.schema import Clients, TaskSection
    from fedtide.runtime.run_status import read_run

    metadata, experiment = read_run(run)
    if not experiment:
        raise InputError(f"The run in {run} has not begun. Change [clients] in its experiment file instead.")
    if refusal := metadata.get("fixed_roster"):
        raise InputError(refusal)
    clients, task = Clients(**experiment["clients"]), TaskSection(**experiment["task"])
    if weight is not None and not (isinstance(clients.target, list) and 0 <= weight < float("inf")):
        raise InputError(
            "--weight must be a number from 0, and is only for a run whose clients.target is a list."
        )
    try:
        with changing_roster(run) as file:
            changes = read_roster_changes(run)
            members = members_after(clients.ids, changes)
            ids = split_ids(text, "--id", members)
            if kind == "add":
                _check_addition(ids, members, task.name if task.is_partitioned else None)
            else:
                _check_removal(ids, members, experiment["server"]["min_replies"])
                staying = {id for id in members if members[id]} - set(ids)
                _check_weight_remains(
                    staying, clients, changes, metadata.get("privacy", {}).get("min_cohort", 0)
                )
            change: dict[str, Any] = {kind: ids} | ({} if weight is None else {"weight": weight})
            write_changes(file, [change | {"time": datetime.now(UTC).isoformat()}])
    except OSError as error:
        raise InputError(f"Cannot change the roster in {run}: {error.strerror}.") from None
    when = "before the next round" if is_live(run) else "when the run is resumed"
    typer.echo(f"Client {listing(ids)} will be {'added' if kind == 'add' else 'removed'} {when}.")


def _check_addition(ids: list[str], members: dict[str, bool], partitioned_task: str | None) -> None:
    from fedtide.experiment.schema import MOST_CLIENTS, valid_id

    if present := [id for id in ids if members.get(id)]:
        raise InputError(f"Client {listing(present)} is on the roster already.")
    new = [id for id in ids if id not in members]
    if len(members) + len(new) > MOST_CLIENTS:
        raise InputError(
            f"A roster holds at most {MOST_CLIENTS:,} ids, counting removed ones. This one has "
            f"{len(members):,}, and --id names {len(new):,} more."
        )
    for id in new:
        if partitioned_task:
            raise InputError(
                f"The task {partitioned_task} has split all its data among the first clients, and has none "
                f"for a new client {id}. Start a new run with more clients."
            )
        try:
            valid_id(id)
        except ValueError as error:
            raise InputError(f"--id {id!r:.140}: {error}.") from None


def _check_removal(ids: list[str], members: dict[str, bool], min_replies: int) -> None:
    if unknown := [id for id in ids if not members.get(id)]:
        raise InputError(f"Client {listing(unknown)} is not on the roster.")
    if sum(members.values()) - len(ids) < min_replies:
        raise InputError(f"The run needs at least {min_replies} of its clients (server.min_replies).")


def _check_weight_remains(
    staying: set[str], clients: "Clients", changes: Sequence[Mapping[str, Any]], min_cohort: int
) -> None:
    if isinstance(clients.target, list):
        added = {id: change.get("weight", 1) for change in reversed(changes) for id in change.get("add", ())}
        weights = added | dict(zip(clients.ids, clients.target, strict=True))
        if not (staying := {id for id in staying if weights[id]}):
            raise InputError("Every client that would remain has the weight 0 in clients.target.")
    if len(staying) < min_cohort:
        raise InputError(
            f"A secure sum needs {min_cohort} clients that have a weight (privacy.min_cohort), and "
            f"{len(staying)} would remain. Add another client first."
        )
