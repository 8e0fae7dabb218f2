"""The ClientApp that takes part in an experiment under `flwr run`."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedtide.experiment.loading import flatten, load_experiment, parse_settings
from fedtide.experiment.privacy import site_policy
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import load_task
from fedtide.flower.logs import show_logs
from fedtide.flower.nodes import roster_id
from fedtide.flower.run_config import RunConfig
from fedtide_client.app import CLIENT_ID, Handlers, client_app
from fedtide_client.failures import Failures
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.setup import SETUP, SURVEY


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
            task = load_task(experiment)
        except Exception as error:
            # Flower would send the server the exception's text, which can quote the data.
            return Message(Failures().report(f"on node {context.node_id}", error), reply_to=message)
        context.node_config[CLIENT_ID] = client
        # The app's folder is no place for an account, since whoever runs the app can replace it.
        site_folder = experiment.option_folder("") if "experiment" in context.node_config else None
        policy = site_policy(experiment, site_folder)
        if not (site_folder or "privacy.accounts" in context.node_config):
            policy = replace(policy, accounts=None)
        handlers = Handlers(task.source, task.shared, str(context.node_config.get("device", "auto")), policy)
        return client_app(handlers, self._own_mods)(message, context)

    def _experiment(self, context: Context) -> Experiment:
        """A site with a file of its own takes nothing from the run config."""
        own = {
            key: value for key, value in context.node_config.items() if key.startswith(("task.", "privacy."))
        }
        if file := context.node_config.get("experiment"):
            return load_experiment(Path(str(file)).expanduser(), own)
        config = RunConfig.read(context.run_config)
        changes = {
            key: value
            for key, value in flatten(parse_settings(config.settings)).items()
            if key.partition(".")[0] in ("seed", "task", "clients", "availability", "privacy")
        }
        return load_experiment(config.file_in(self._folder), changes | own)
