"""`fedtide evaluate`."""

import json
from typing import Annotated

import typer

from fedtide.cli.arguments import Device, RunPath, Settings


def evaluate(
    run: RunPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    ids: Annotated[
        str | None, typer.Option("--id", metavar="IDS", help="Use the held-out data of these clients.")
    ] = None,
    settings: Settings = None,
    device: Device = "auto",
) -> None:
    """Evaluate a run's saved models on the task's test data, or else on its clients' held-out data."""
    from fedtide.experiment.ids import parse_ids
    from fedtide.experiment.loading import load_experiment, parse_settings
    from fedtide.experiment.task import load_task
    from fedtide.runtime.progress import describe_metrics
    from fedtide.runtime.run_status import read_run
    from fedtide.runtime.saved_model import evaluate_models, task_of
    from fedtide_server.storage.control import members_after, read_roster_changes

    read_run(run)
    experiment = load_experiment(run, parse_settings(settings or ()))
    task, clients = task_of(run, load_task(experiment).source), experiment.clients
    changes = read_roster_changes(run)
    members = [id for id, stays in members_after(clients.ids, changes).items() if stays]
    default = [] if task.test_data and not (experiment.local.personal and task.client_test_data) else members
    chosen = parse_ids(ids, members, "--id") if ids else default
    weights: dict[str, float | None] = dict.fromkeys(chosen, None if clients.target == "examples" else 1.0)
    if isinstance(clients.target, list):
        listed = dict(zip(clients.ids, clients.target, strict=True))
        listed |= {id: change["weight"] for change in changes if "weight" in change for id in change["add"]}
        weights = {id: listed.get(id, sum(listed.values()) / len(listed)) for id in chosen}
    metrics = evaluate_models(run, experiment, task, weights, device)
    if as_json:
        typer.echo(json.dumps(metrics, indent=2))
        return
    shown = {name: value for name, value in metrics.items() if not name.startswith("best_")}
    best = {name.removeprefix("best_"): value for name, value in metrics.items() if name not in shown}
    typer.echo(
        f"Last model      {describe_metrics(shown)}\nAveraged model  {describe_metrics(shown, 'averaged_')}"
    )
    if best:
        typer.echo(f"Best model      {describe_metrics(best)}")
