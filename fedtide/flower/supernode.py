"""The ClientApp that takes part in an experiment under `flwr run`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from pydantic import ValidationError

from fedtide.experiment.loading import flatten, load_experiment, parse_settings
from fedtide.experiment.privacy import own_site_policy
from fedtide.experiment.schema import Experiment, Privacy
from fedtide.experiment.task import load_task
from fedtide.experiment.validation_errors import explain
from fedtide.flower.logs import show_logs
from fedtide.flower.nodes import PARTITION_ID, roster_id
from fedtide.flower.run_config import RunConfig
from fedtide_client.failures import Failures
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.site.policy import SitePolicy
from fedtide_proto.errors import MismatchError
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.setup import CLIENT_ID, SETUP, SURVEY

DEFAULT_DELTA = 1e-5
"""The largest δ at which a node's ε holds, unless it gives its own."""


def experiment_client(app: str | Path, mods: list[Mod] | None = None) -> ClientApp:
    """The ClientApp for the experiment in the Flower app's folder `app`."""
    return _ExperimentClient(Path(app), mods)


class _ExperimentClient(ClientApp):
    """Flower loads an app before it tells which node it is on, so the task is loaded with each message."""

    def __init__(self, app: Path, mods: list[Mod] | None) -> None:
        super().__init__()
        self._own_mods = mods
        self._folder = app

    def __call__(self, message: Message, context: Context) -> Message:
        show_logs()
        joining = message.metadata.message_type in (SURVEY, SETUP)
        if not (joining or "json" in context.state):
            # An authenticated SuperNode keeps its id over a restart, but not the setup.
            return Message(Error(ErrorCode.NODE_UNAVAILABLE, "it has restarted"), reply_to=message)
        try:
            experiment = self._experiment(context)
            client = roster_id(context.node_config, experiment.clients.ids)
            policy = _policy(experiment, context.node_config)
            task = load_task(experiment)
        except Exception as error:
            # Flower would send the server the exception's text, which can quote the data.
            return Message(Failures().report(f"on node {context.node_id}", error), reply_to=message)
        handlers = Handlers(task.source, task.shared, str(context.node_config.get("device", "auto")), policy)
        given, context.node_config = context.node_config, {**context.node_config, CLIENT_ID: client}
        try:
            return client_app(handlers, self._own_mods)(message, context)
        finally:
            context.node_config = given  # An id from the app's roster must not pass for the operator's.

    def _experiment(self, context: Context) -> Experiment:
        """A site with a file of its own takes nothing from the run config."""
        own = {key: value for key, value in context.node_config.items() if key.startswith("task.")}
        floor = {key: value for key, value in context.node_config.items() if key.startswith("privacy.")}
        if file := context.node_config.get("experiment"):
            return load_experiment(Path(str(file)).expanduser(), own | _with_lists(floor))
        config = RunConfig.read(context.run_config)
        changes = {
            key: value
            for key, value in flatten(parse_settings(config.settings)).items()
            if key.partition(".")[0] in ("seed", "task", "clients", "availability", "privacy")
        }
        return load_experiment(config.file_in(self._folder), changes | own)


def _policy(experiment: Experiment, node_config: Mapping[str, Any]) -> SitePolicy:
    """Whoever runs the app chooses its experiment, so nothing of the site's may depend on that."""
    site = str(node_config.get("site", ""))
    if "experiment" in node_config:
        return own_site_policy(experiment, site)
    own = {
        key.removeprefix("privacy."): value
        for key, value in _with_lists(node_config).items()
        if key.startswith("privacy.")
    }
    policy = own_site_policy(experiment.model_copy(update={"privacy": _floor(experiment, own)}), site)
    return replace(
        policy,
        other_accounts=policy.other_accounts if "accounts" in own else (),
        account_name=None if CLIENT_ID in node_config else f"{PARTITION_ID}={int(node_config[PARTITION_ID])}",
    )


def _floor(experiment: Experiment, own: dict[str, Any]) -> Privacy:
    """The node's keys, with what they imply. The app fills in only what the node leaves open."""
    table = (experiment.privacy or Privacy()).model_dump(
        exclude_none=True, exclude={"accounts", "separation"}
    )
    if own.keys() - {"accounts"}:
        table.pop("disclose", None)
    if own.keys() & {"epsilon", "delta"}:
        # Only the budget for examples is in the node's own hands.
        table |= {"unit": "example", "delta": min(table.get("delta", 1.0), DEFAULT_DELTA)}
    if "min_cohort" in own:
        table["secure_aggregation"] = True
    if (table := table | own).get("unit"):
        table["clip"] = 1.0  # The server's applies.
    if "accounts" in own:
        table["accounts"] = str(Path(str(own["accounts"])).expanduser().absolute())
    try:
        return Privacy.model_validate(table)
    except ValidationError as error:
        raise MismatchError(f"The privacy keys of its node config: {explain(error, Privacy)}") from None


def _with_lists(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A node config has no lists."""
    return {
        key: str(value).replace(",", " ").split() if key == "privacy.disclose" else value
        for key, value in keys.items()
    }
