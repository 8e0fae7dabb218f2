"""The ServerApp that runs an experiment under `flwr run`."""

import logging
import signal
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedtide.experiment.loading import load_experiment, parse_settings
from fedtide.flower.logs import show_logs
from fedtide.flower.run_config import RunConfig
from fedtide.runtime.backends import RemoteBackend
from fedtide.runtime.console import watched
from fedtide.runtime.progress import Progress
from fedtide_proto.errors import FedtideError
from fedtide_server.loop import InterruptedRunError
from fedtide_server.transport.superlink import PollingGrid

log = logging.getLogger("fedtide")

SERVER_DEFAULTS = {"deadline": 300, "patience": 300, "checkpoint_every": 1}
"""A node starts Python for every message, and Flower may end a stopped run without warning."""


def experiment_server(app: str | Path) -> ServerApp:
    """The ServerApp for the experiment in the Flower app's folder `app`."""
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        show_logs()
        try:
            _run(Path(app), RunConfig.read(context.run_config), grid)
        except InterruptedRunError as stop:
            # The checkpoint is written, and Flower's own handler now reports the run as stopped.
            signal.raise_signal(stop.signal)
        except FedtideError as error:
            hint = " Under `flwr run`, an option such as --out DIR is --run-config 'out=\"DIR\"'."
            raise type(error)(f"{error}{hint if ' --' in str(error) else ''}") from None

    return server


def _run(app: Path, config: RunConfig, grid: Grid) -> None:
    file = config.file_in(app)
    given = load_experiment(file, parse_settings(config.settings)).server.model_fields_set
    defaults = [f"server.{key}={value}" for key, value in SERVER_DEFAULTS.items() if key not in given]
    with watched(
        str(file),
        [*config.settings, *defaults],
        Path(config.out).expanduser().absolute() if config.out else None,
        "resume" if config.resume else "new",
        config.device,
        str(config.metrics),
        config.linger,
    ) as (runner, show):
        # The SuperLink's terminal is not where the user looks, so there is no live bar.
        runner.progress = Progress()
        log.info("The run's directory is %s on the SuperLink's machine.", runner.directory.path.absolute())
        polled = PollingGrid(grid, runner.prepared.experiment.server.deadline)
        with runner.directory:
            show(runner.on(RemoteBackend(runner.prepared, polled, transport="flower")))
